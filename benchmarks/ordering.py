"""Tunes models of two tokenizers at random settings, and holds rank's order to held-out loss.

python -m benchmarks.ordering {tiny,pretrained} --work FOLDER --prose WIKITEXT_FILE...

It can be stopped and started again.
"""

import argparse
import json
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import screener
from benchmarks import tiny
from benchmarks.corpora import Corpus, load_corpora
from benchmarks.harness import print_table, public_model
from screener.measure.geometry.correlation import spearman
from tests.support.models import train_tokenizer

MIXES = ({"prose": 1.0}, {"code": 1.0}, {"prose": 0.5, "code": 0.5})
PASSAGES, CHARACTERS = 12, 500

_HELD_OUT = "held-out.json"

Corpora = Mapping[str, Corpus]


@dataclass(frozen=True)
class Sweep:
    rates: Mapping[str, float]
    """Each base's usual learning rate. A tiny base is named for the size of its vocabulary."""
    lora_rate: float
    steps: int
    batch: int


SWEEPS = {
    "tiny": Sweep({"tiny-1024": 1e-3, "tiny-2048": 1e-3}, 3e-3, 40, 8),
    "pretrained": Sweep({"EleutherAI/pythia-70m": 1e-5, "distilbert/distilgpt2": 5e-5}, 5e-4, 8, 2),
}


@dataclass(frozen=True)
class Tune:
    folder: Path
    base: str
    mix: Mapping[str, float]
    lora: bool
    rate: float
    seed: int


def draw_tunes(sweep: Sweep, count: int, seed: int, work: Path) -> Iterator[Tune]:
    """Of each base, at rates from a third of the usual to thirty times it."""
    rng = random.Random(seed)
    for number in range(count):
        for base, usual in sweep.rates.items():
            mix, lora = rng.choice(MIXES), rng.random() < 0.5
            rate = (sweep.lora_rate if lora else usual) * 10 ** rng.uniform(-0.5, 1.5)
            folder = work / f"{base.rpartition('/')[2]}-{number}"
            yield Tune(folder, base, mix, lora, rate, rng.getrandbits(31))


def passages(corpus: Corpus, half: int) -> list[str]:
    """Never trained on. One half is the truth, and the other may be given to screener."""
    text = "\n".join(corpus.held_out[half::2])
    stride = len(text) // PASSAGES
    starts = (text.index("\n", number * stride) + 1 for number in range(PASSAGES))
    return [text[start : start + CHARACTERS] for start in starts]


def base_folder(name: str, corpora: Corpora, work: Path) -> Path:
    if "/" in name:
        return public_model(name)
    if not (folder := work / name).exists():
        documents = {"prose": corpora["prose"].train, "code": corpora["code"].train[::8]}
        size = int(name.removeprefix("tiny-"))
        tokenizer = train_tokenizer(documents["prose"] + documents["code"], size)
        pools = {domain: tiny.pack(tokenizer, each) for domain, each in documents.items()}
        model = tiny.new_model(size, seed=size)
        tiny.train(model, tiny.batches(pools, {"prose": 0.9, "code": 0.1}, 16, seed=size), 300)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return folder


def train(tune: Tune, sweep: Sweep, corpora: Corpora) -> None:
    """Saves the model, and its held-out bits per byte by transformers' own loss."""
    base = base_folder(tune.base, corpora, tune.folder.parent)
    torch.manual_seed(tune.seed)
    tokenizer = AutoTokenizer.from_pretrained(base)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if tune.lora:
        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    draw, pools = random.Random(tune.seed), {}
    for domain in tune.mix:
        documents = corpora[domain].train
        count = min(2 * sweep.steps * sweep.batch, len(documents) // 4)
        pools[domain] = tiny.pack(tokenizer, draw.sample(documents, count))
    data = tiny.batches(pools, tune.mix, sweep.batch, seed=tune.seed)
    tiny.train(model, data, sweep.steps, learning_rate=tune.rate)
    model = model.merge_and_unload() if tune.lora else model
    model.save_pretrained(tune.folder)
    tokenizer.save_pretrained(tune.folder)

    def bits(text: str) -> float:
        encoded = tokenizer(text, add_special_tokens=False)["input_ids"]
        ids = torch.tensor([[tokenizer.eos_token_id, *encoded]])
        room = model.config.max_position_embeddings - 1
        windows = (ids[:, at : at + room + 1] for at in range(0, len(encoded), room))
        return sum(tiny.mean_loss(model, w) * (w.numel() - 1) for w in windows) / math.log(2)

    texts = {domain: passages(corpora[domain], 0) for domain in ("prose", "code")}
    losses = {d: sum(map(bits, t)) / len("".join(t).encode()) for d, t in texts.items()}
    (tune.folder / _HELD_OUT).write_text(json.dumps(losses))


def correlations(board: screener.Leaderboard, tunes: Sequence[Tune], domain: str) -> Iterator[str]:
    """Over all, and within each base. Those that got no rank share the last place."""
    listed = {Path(standing.key): standing for standing in board.standings}
    places = {key: at if s.rank else len(listed) for at, (key, s) in enumerate(listed.items())}
    truth = {key: json.loads((key / _HELD_OUT).read_text())[domain] for key in listed}
    bases = dict.fromkeys(tune.base for tune in tunes)
    for group in (tunes, *([tune for tune in tunes if tune.base == base] for base in bases)):
        keys = [tune.folder for tune in group]
        rho = spearman([places[key] for key in keys], [truth[key] for key in keys])
        in_one_list = len({listed[key].group for key in keys}) == 1
        yield f"{rho:+.2f}" if in_one_list and rho is not None else "–"
    yield str(sum(standing.rank is None for standing in board.standings))


def lines(tunes: Sequence[Tune], corpora: Corpora, work: Path) -> Iterator[list[object]]:
    own_text = work / "wiki.txt"
    own_text.write_text("\n".join(passages(corpora["prose"], 1)), encoding="utf-8")
    trials = [
        ("none", "prose", {}),
        ("--by gap_math", "prose", {"by": "gap_math"}),
        ("--domain code", "code", {"domain": "code"}),
        ("--by gap_code", "code", {"by": "gap_code"}),
        ("--reference-text wiki=FILE", "prose", {"reference_text": {"wiki": own_text}}),
    ]
    for typed, domain, options in trials:
        board = screener.rank([tune.folder for tune in tunes], db=work / "store.duckdb", **options)
        yield [typed, domain, *correlations(board, tunes, domain)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.ordering", description=__doc__)
    parser.add_argument("sweep", choices=SWEEPS)
    parser.add_argument("--work", type=Path, required=True, help="a folder for the checkpoints")
    parser.add_argument("--prose", type=Path, nargs="+", required=True, help="WikiText-2 files")
    parser.add_argument("--tunes", type=int, default=12, help="of each base")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    sweep, corpora = SWEEPS[options.sweep], load_corpora(options.prose)
    work = options.work.resolve() / f"seed-{options.seed}"
    tunes = list(draw_tunes(sweep, options.tunes, options.seed, work))
    for tune in tunes:
        if not (tune.folder / _HELD_OUT).exists():
            train(tune, sweep, corpora)
    headings = ["Options", "Held-out text", "All", *sweep.rates, "Not ranked"]
    print_table(headings, lines(tunes, corpora, work))


if __name__ == "__main__":
    main()
