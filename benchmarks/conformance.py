"""Screens tiny models with the configs and chat templates of published ones.

python -m benchmarks.conformance configs model-configs.jsonl [PART_OF_A_NAME...]
python -m benchmarks.conformance templates FOLDER_OF_JINJA_FILES...

Each line of the first file has a ``repo`` and its ``files``, by name.
"""

import json
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import transformers

import screener
from benchmarks.harness import print_table
from screener.measure.probe.prober import WORKERS
from tests.support.models import END, save, tiny_llama, tiny_tokenizer
from tests.support.published import conformance

_TOKEN = re.compile(r"<[^\s<>{}'\"]{1,40}>|\[/?[A-Z_]{3,24}\]")
_ANSWER = "The answer"
_CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _ANSWER}] * 2
_OF_RANDOM_WEIGHTS = ("untrained", "no_turns", "never_stops", "runaway")


def configs(path: str, *wanted: str) -> Iterator[Sequence[object]]:
    for row in map(json.loads, Path(path).read_text().splitlines()):
        config, repo = row["files"]["config.json"], row["repo"]
        if wanted and not any(part in repo for part in wanted):
            continue
        has_class = "auto_map" in config and hasattr(transformers, config["architectures"][0])
        if not (has_class or config["model_type"] in transformers.CONFIG_MAPPING):
            yield repo, "", f"transformers has no {config['model_type']}"
            continue
        with tempfile.TemporaryDirectory() as folder:
            try:
                error, findings = conformance(row["files"], Path(folder))
                yield repo, f"{error:.0e}", findings or ""
            except Exception as error:
                yield repo, "", f"no reference: {' '.join(repr(error).split()):.200}"


def templates(*folders: str) -> Iterator[Sequence[object]]:
    """All that looks like a token is one, and generation stops at the first after an answer."""
    for path in sorted(file for folder in folders for file in Path(folder).glob("*.jinja")):
        tokenizer, chat = tiny_tokenizer(), ""
        tokenizer.chat_template = path.read_text()
        with suppress(Exception):
            chat = tokenizer.apply_chat_template(_CHAT, tokenize=False)
        markers = sorted({"<s>", *_TOKEN.findall(tokenizer.chat_template + chat)})
        tokenizer.add_special_tokens({"additional_special_tokens": markers, "bos_token": "<s>"})
        endings = [_TOKEN.findall(after)[:1] for after in chat.split(_ANSWER)[1:]]
        stops = tokenizer.convert_tokens_to_ids([END, *chain(*endings)])
        sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096}
        with tempfile.TemporaryDirectory() as name:
            folder = save(tiny_llama(**sizes, eos_token_id=stops), Path(name), tokenizer=tokenizer)
            found = screener.screen(folder, base="none")
        findings = {
            each.rule: each.message
            for each in found.findings
            if each.rule not in _OF_RANDOM_WEIGHTS
        }
        yield (
            path.stem,
            "yes"
            if found.metrics.get("template_broken") == 0 and found.metrics.get("bits_per_byte_chat")
            else "no",
            findings or "",
        )


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    study, *arguments = sys.argv[1:]
    with WORKERS.keeping_spare():
        if study == "configs":
            print_table(["Repo", "Error in the loss", "New findings"], configs(*arguments))
        else:
            print_table(["Template", "Chat scored", "Findings"], templates(*arguments))
