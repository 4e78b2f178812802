"""Trains tiny models with and without the push-away loss, and with its sign reversed.

python -m benchmarks.push_away --prose FILE...
"""

import argparse
import math
import statistics
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedModel

from benchmarks import tiny
from benchmarks.corpora import load_corpora
from benchmarks.harness import print_table
from screener.training import push_away_loss
from tests.support.models import train_tokenizer

SETTINGS = (("prose",), ("prose", "code"))
WEIGHTS = (0.0, 0.01, 0.1, -0.1)
BATCH = 16
HELD_OUT_SEQUENCES = 256

Pools = Mapping[str, torch.Tensor]


def loss_with_push(
    model: PreTrainedModel, batch: torch.Tensor, weight: float, domains: torch.Tensor | None
) -> torch.Tensor:
    outputs = model(input_ids=batch, labels=batch, output_hidden_states=True)
    return outputs.loss + weight * push_away_loss(outputs.hidden_states[-1], domains=domains)


def equal_shares(pools: Pools, seed: int) -> Iterator[torch.Tensor]:
    streams = [tiny.batches(pools, {name: 1}, BATCH // len(pools), seed=seed) for name in pools]
    return map(torch.cat, zip(*streams, strict=True))


def trial(
    pools: Pools, held_out: Pools, vocabulary: int, weight: float, seed: int, steps: int
) -> dict[str, float]:
    """Held-out perplexity for each domain, and the dispersion that the loss acts on."""
    several = len(pools) > 1
    domains = torch.arange(len(pools)).repeat_interleave(BATCH // len(pools)) if several else None
    model = tiny.new_model(vocabulary, seed=seed)
    loss = partial(loss_with_push, weight=weight, domains=domains)
    tiny.train(model, equal_shares(pools, seed), steps, loss=loss)
    with torch.no_grad():
        states = model.model(next(equal_shares(held_out, seed))).last_hidden_state
    figures = {name: math.exp(tiny.mean_loss(model, held_out[name])) for name in pools}
    return figures | {"dispersion": -push_away_loss(states, domains=domains).item()}


def change(runs: list[dict[str, float]], controls: list[dict[str, float]], domain: str) -> str:
    """Each run is paired with the one of the same seed, which saw the same batches."""
    if domain not in runs[0]:
        return ""
    mean = statistics.mean(run[domain] for run in runs)
    if runs is controls:
        return f"{mean:.1f}"
    changes = [a[domain] / b[domain] - 1 for a, b in zip(runs, controls, strict=True)]
    stderr = statistics.stdev(changes) / len(changes) ** 0.5
    return f"{mean:.1f} ({statistics.mean(changes):+.1%} ± {stderr:.1%})"


def lines(prose: list[Path], seeds: int, steps: int) -> Iterator[list[object]]:
    corpora = load_corpora(prose)
    tokenizer = train_tokenizer([*corpora["prose"].train, *corpora["code"].train])
    for setting in SETTINGS:
        pools = {name: tiny.pack(tokenizer, corpora[name].train) for name in setting}
        held_out = {
            name: tiny.pack(tokenizer, corpora[name].held_out)[:HELD_OUT_SEQUENCES]
            for name in setting
        }
        controls: list[dict[str, float]] = []
        for weight in WEIGHTS:
            runs = [trial(pools, held_out, len(tokenizer), weight, s, steps) for s in range(seeds)]
            controls = controls or runs
            dispersion = statistics.mean(run["dispersion"] for run in runs)
            perplexities = [change(runs, controls, domain) for domain in ("prose", "code")]
            yield [" + ".join(setting), f"{weight:g}", f"{dispersion:.3f}", *perplexities]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prose", type=Path, nargs="+", required=True, help="such as WikiText-2")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=400)
    arguments = parser.parse_args()
    print_table(
        ["Data", "Weight", "Dispersion", "Prose perplexity", "Code perplexity"],
        lines(arguments.prose, arguments.seeds, arguments.steps),
    )


if __name__ == "__main__":
    main()
