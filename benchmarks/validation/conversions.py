"""Damages copies of pretrained models, and judges each alone and against its source.

Measurements are kept, so a second run only judges.
"""

import argparse
import pickle
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import public_model
from benchmarks.validation.damage import FAULTS, HARMLESS, Copy
from benchmarks.validation.scoring import Count
from screener.core.depth import Depth
from screener.core.resources import Resources
from screener.core.verdicts import Verdict
from screener.judge.fold import Criteria, judge_run
from screener.judge.judgement import Result
from screener.judge.rules.policy import load_policy
from screener.measure.measurement import Measurement
from screener.measure.measurer import Measurer
from screener.measure.recipe import Recipe
from screener.sources.targets import resolve

MODELS = ("EleutherAI/pythia-70m", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M")
_PROBE_TOKENS = 600
_MUCH_WORSE = 1.25
_LOSS = "bits_per_byte_prose"


@dataclass(frozen=True)
class Trial:
    change: str
    loss_ratio: float | None
    alone: Result
    with_source: Result

    @property
    def named(self) -> bool:
        result = self.with_source
        cause = FAULTS[self.change].cause
        return flagged(result) and bool(re.search(cause, result.findings[0].message))


def flagged(result: Result) -> bool:
    return result.verdict is not Verdict.OK


def trials(
    repo: str, seed: int, work: Path, criteria: Criteria, measurer: Measurer
) -> Iterator[Trial]:
    source, recipe = public_model(repo), Recipe.load(Depth.PROBE, probe_tokens=_PROBE_TOKENS)

    def measure(name: str, change: Callable[[Copy], object]) -> Measurement:
        label = f"{repo.partition('/')[2]} {seed} {name}"
        kept, folder = work / f"{label} {recipe.digest}.pickle", work / "copy"
        if not kept.exists():
            change(copy := Copy(source, label))
            shutil.rmtree(folder, ignore_errors=True)
            kept.write_bytes(
                pickle.dumps(measurer.measure(resolve(str(copy.save(folder))), recipe))
            )
            shutil.rmtree(folder)
        return pickle.loads(kept.read_bytes())

    base = measure("source", lambda copy: None)
    for name, change in ({n: damage.apply for n, damage in FAULTS.items()} | HARMLESS).items():
        made = measure(name, change)
        loss = made.readings.get(_LOSS)
        [alone], [with_source] = judge_run([made], criteria), judge_run([made], criteria, base)
        yield Trial(name, loss and loss / base.readings.get(_LOSS), alone, with_source)


def report(found: list[Trial]) -> None:
    def row(*cells: object) -> None:
        print("|", " | ".join(map(str, cells)), "|")

    def count(results: Iterable[Result]) -> Count:
        return Count.of(map(flagged, results))

    faulty = [trial for trial in found if trial.change in FAULTS]
    sound = [trial for trial in found if trial.change in HARMLESS]
    worse = [trial for trial in faulty if (trial.loss_ratio or 0) > _MUCH_WORSE]
    row("25% worse than its source, with the source", count(t.with_source for t in worse))
    row("Shows by itself, alone", count(t.alone for t in faulty if FAULTS[t.change].shows_alone))
    row("Any fault, with the source", count(t.with_source for t in faulty))
    row("Cause named in the first finding", Count.of(t.named for t in faulty))
    row("Harmless copies flagged", count(r for t in sound for r in (t.alone, t.with_source)))
    print()
    row("change", "loss ratios", "alone", "with the source", "cause named")
    row(*["---"] * 5)
    for change in (*FAULTS, *HARMLESS):
        some = [trial for trial in found if trial.change == change]
        row(
            change,
            ", ".join(f"{t.loss_ratio:.2f}" if t.loss_ratio else "–" for t in some),
            count(t.alone for t in some),
            count(t.with_source for t in some),
            Count.of(t.named for t in some if change in FAULTS),
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.validation.conversions", description=__doc__
    )
    parser.add_argument("--work", type=Path, required=True, help="folder for one copy at a time")
    parser.add_argument("--seed", type=int, default=1, help="thresholds were chosen on seed 0")
    parser.add_argument("--model", action="append", choices=MODELS, help="default: all three")
    parser.add_argument("--policy", action="append", default=[], help="a pack or file to score")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    criteria = Criteria(load_policy(options.policy))
    with Measurer(Resources(threads=1)) as measurer:
        arguments = (options.seed, options.work, criteria, measurer)
        report([trial for repo in options.model or MODELS for trial in trials(repo, *arguments)])


if __name__ == "__main__":
    main()
