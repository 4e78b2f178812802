"""Gates real llama.cpp files of a tuned public model: right ones, and ones with a fault.

python -m benchmarks.release MODEL --text wikitext.txt [--adapter FOLDER] [--quick-faults]

With no adapter, a random one of a small tune's size is used. The gate is given no options, so it
has to find the base in the Hub cache. tests/support/llama_cpp.py says where llama.cpp must be.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import screener
from benchmarks.harness import print_table, public_model
from screener.diffing.tune import Tune
from screener.measure.probe.prober import WORKERS
from tests.support import llama_cpp
from tests.support.layouts import open_path

TYPES = ("Q8_0", "Q5_K_M", "Q4_K_M")
_NORMAL, _UPDATE_SIZE = 1, 0.004


def merge(base: Path, adapter: Path | None, target: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    if adapter:
        tuned = peft.PeftModel.from_pretrained(model, adapter)
    else:
        torch.manual_seed(0)
        modules = ["q_proj", "k_proj", "v_proj", "o_proj"]
        config = peft.LoraConfig(r=16, target_modules=modules, init_lora_weights=False)
        tuned = peft.get_peft_model(model, config).requires_grad_(False)
        for layer in (
            each for each in tuned.modules() if isinstance(each, peft.tuners.lora.Linear)
        ):
            ratio = layer.weight.float().norm() / layer.get_delta_weight("default").float().norm()
            layer.lora_B["default"].weight *= _UPDATE_SIZE * ratio
    tuned.merge_and_unload().save_pretrained(target)
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(target)


def faults(file: Path) -> dict[str, dict[str, Any]]:
    """The change that makes each, under the words that must name it."""
    family = open_path(file).arguments["general.architecture"]
    return {
        "chat template is gone": {"tokenizer.chat_template": None},
        "rope_theta went from": {f"{family}.rope.freq_base": None},
        "from special to normal": {"tokenizer.ggml.token_type": lambda old: [_NORMAL] * len(old)},
    }


def study(options: argparse.Namespace, work: Path) -> Iterator[Sequence[object]]:
    base, source = public_model(options.model), work / "merged" / "model"
    merge(base, options.adapter, source)
    (files := work / "files").mkdir()
    llama_cpp.convert({source: files / "tuned.gguf", base: files / "base.gguf"}, "bf16")
    shallow = {"depth": "weights"} if options.quick_faults else {}

    def row(kind: str, file: Path, fault: str = "", **settings: Any) -> list[object]:
        [candidate] = screener.gate(source, file, db=work / "store.duckdb", **settings).candidates
        diff, named = candidate.diff, any(fault in each for each in candidate.objections)
        assert diff, candidate.objections
        tune = diff.tune.whole if isinstance(diff.tune, Tune) else None
        worst = max(t.relative_change / t.allowance for t in diff.tensors if t.allowance)
        return [
            *(
                kind,
                fault or "none",
                candidate.outcome,
                ("yes" if named else "NO") if fault else "",
            ),
            f"{tune.value:z.3f} ± {tune.stderr:.3f}" if tune else diff.tune,
            f"{worst:.0%}",
            "" if diff.kl is None else f"{diff.kl:.3f}, {diff.relative_loss('prose'):+.1%}",
            "; ".join(each[:150] for each in candidate.objections) if not (fault and named) else "",
        ]

    for kind in TYPES:
        right = llama_cpp.quantize(files / "tuned.gguf", files / f"{kind}.gguf", kind)
        ours, theirs = (
            loss(right, options.text, 256, 2) for loss in (llama_cpp.our_loss, llama_cpp.their_loss)
        )
        yield [*row(kind, right), f"{ours:.4f}, {theirs:.4f}"]
        wrong = llama_cpp.quantize(files / "base.gguf", files / f"base-{kind}.gguf", kind)
        yield row(kind, wrong, "the tune is lost", **shallow)
        for words, changes in faults(right).items():
            wrong.unlink()
            yield row(kind, llama_cpp.rewrite(right, wrong, changes), words, **shallow)
        for path in (right, wrong):
            path.unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--adapter", type=Path)
    parser.add_argument("--quick-faults", action="store_true", help="Run no faulty file.")
    headings = ["Type", "Fault", "Gate", "Named", "Tune", "Of the allowance", "KL, prose loss"]
    with tempfile.TemporaryDirectory() as folder, WORKERS.keeping_spare():
        rows = study(parser.parse_args(), Path(folder))
        print_table([*headings, "Objections", "Our loss, llama.cpp's"], rows)
