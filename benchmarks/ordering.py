"""Tunes two pretrained models at random settings, and holds rank's order to held-out loss.

python -m benchmarks.ordering --work FOLDER --prose WIKITEXT_FILE... [--seed N]

It can be stopped and started again.
"""

import argparse
import json
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import screener
from benchmarks.corpora import Corpus, load_corpora
from benchmarks.harness import print_table, public_model
from screener.measure.geometry.correlation import spearman

USUAL_RATES = {"EleutherAI/pythia-70m": 1e-5, "distilbert/distilgpt2": 5e-5}
USUAL_LORA_RATE = 5e-4
MIXES = ({"prose": 1.0}, {"code": 1.0}, {"prose": 0.5, "code": 0.5})
TUNES_OF_EACH, STEPS, BATCH = 6, 8, 2
PASSAGES, CHARACTERS = 12, 500

_HELD_OUT = "held-out.json"


@dataclass(frozen=True)
class Tune:
    name: str
    base: str
    mix: Mapping[str, float]
    lora: bool
    rate: float
    seed: int


def draw_tunes(seed: int) -> Iterator[Tune]:
    """A sweep as people run one: rates from a third of the usual to thirty times it."""
    rng = random.Random(seed)
    for number in range(TUNES_OF_EACH):
        for base, usual in USUAL_RATES.items():
            mix, lora = rng.choice(MIXES), rng.random() < 0.5
            rate = (USUAL_LORA_RATE if lora else usual) * 10 ** rng.uniform(-0.5, 1.5)
            name = f"{base.rpartition('/')[2]}-{number}"
            yield Tune(name, base, mix, lora, rate, rng.getrandbits(31))


def passages(corpus: Corpus, half: int) -> list[str]:
    """Never trained on. One half is the truth, and the other may be given to screener."""
    text = "\n".join(corpus.held_out[half::2])
    stride = len(text) // PASSAGES
    starts = (text.index("\n", number * stride) + 1 for number in range(PASSAGES))
    return [text[start : start + CHARACTERS] for start in starts]


def train(tune: Tune, corpora: Mapping[str, Corpus], folder: Path) -> None:
    """Saves the model, and its held-out bits per byte by transformers' own loss."""
    import peft
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from benchmarks import tiny

    torch.manual_seed(tune.seed)
    base = public_model(tune.base)
    tokenizer = AutoTokenizer.from_pretrained(base)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if tune.lora:
        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    draw = random.Random(tune.seed)
    pools = {d: tiny.pack(tokenizer, draw.sample(corpora[d].train, 32)) for d in tune.mix}
    data = tiny.batches(pools, tune.mix, BATCH, seed=tune.seed)
    tiny.train(model, data, STEPS, learning_rate=tune.rate)
    model = model.merge_and_unload() if tune.lora else model
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    def bits(text: str) -> float:
        ids = tokenizer(text, add_special_tokens=False)["input_ids"]
        loss = tiny.mean_loss(model, torch.tensor([[tokenizer.eos_token_id, *ids]]))
        return loss * len(ids) / math.log(2)

    texts = {domain: passages(corpora[domain], 0) for domain in ("prose", "code")}
    losses = {d: sum(map(bits, t)) / len("".join(t).encode()) for d, t in texts.items()}
    (folder / _HELD_OUT).write_text(json.dumps(losses))


def correlations(
    board: screener.Leaderboard, tunes: Sequence[Tune], truth: Mapping[str, float]
) -> Iterator[str]:
    """Over all, and within each base. Those that got no rank share the last place."""
    listed = {Path(standing.key).name: standing for standing in board.standings}
    places = {name: at if s.rank else len(listed) for at, (name, s) in enumerate(listed.items())}
    groups = [tunes, *([tune for tune in tunes if tune.base == base] for base in USUAL_RATES)]
    for names in ([tune.name for tune in group] for group in groups):
        rho = spearman([places[name] for name in names], [truth[name] for name in names])
        in_one_list = len({listed[name].group for name in names}) == 1
        yield f"{rho:+.2f}" if in_one_list and rho is not None else "–"
    yield str(sum(standing.rank is None for standing in board.standings))


def lines(work: Path, tunes: Sequence[Tune], own_text: Path) -> Iterator[list[object]]:
    trials = [
        ("none", "prose", {}),
        ("--by gap_math", "prose", {"by": "gap_math"}),
        ("--domain code", "code", {"domain": "code"}),
        ("--by gap_code", "code", {"by": "gap_code"}),
        (
            "--reference-text wiki=FILE --probe-tokens 4000",
            "prose",
            {"reference_text": {"wiki": own_text}, "probe_tokens": 4000},
        ),
    ]
    folders = {tune.name: work / tune.name for tune in tunes}
    losses = {name: json.loads((at / _HELD_OUT).read_text()) for name, at in folders.items()}
    for typed, domain, options in trials:
        board = screener.rank(list(folders.values()), db=work / "screener.duckdb", **options)
        truth = {name: each[domain] for name, each in losses.items()}
        yield [typed, domain, *correlations(board, tunes, truth)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.ordering", description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="folder for 5 GB of checkpoints")
    parser.add_argument("--prose", type=Path, nargs="+", required=True, help="WikiText-2 files")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    work = options.work.resolve() / f"seed-{options.seed}"
    corpora, tunes = load_corpora(options.prose), list(draw_tunes(options.seed))
    for tune in tunes:
        if not (work / tune.name / _HELD_OUT).exists():
            train(tune, corpora, work / tune.name)
    own_text = work / "wiki.txt"
    own_text.write_text("\n".join(passages(corpora["prose"], 1)), encoding="utf-8")
    headings = ["Options", "Held-out text", "All", *USUAL_RATES, "Not ranked"]
    print_table(headings, lines(work, tunes, own_text))


if __name__ == "__main__":
    main()
