"""Trains SFT, DPO and GRPO runs with TRL, and screens each as a user would: by its folder alone.

It can be stopped and started again. Once everything is measured, it only judges.
"""

import argparse
import shutil
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import print_table, public_model
from benchmarks.validation.post_training.behaviour import Behaviour
from benchmarks.validation.post_training.plan import PUBLIC_MODELS, RUNS, Run
from benchmarks.validation.scoring import Count
from screener.core.verdicts import Severity, Verdict
from screener.judge.judgement import Result
from screener.screening.one_off import open_one_off

_PROBE_TOKENS = 600


def trained(run: Run, seed: int, work: Path) -> Behaviour:
    file = work / run.name / "behaviour.json"
    if not file.exists():
        from benchmarks.validation.post_training.training import train  # Judging needs no TRL.

        shutil.rmtree(file.parent, ignore_errors=True)
        train(run, seed, work).save(file)
    return Behaviour.load(file)


def flagged(results: Sequence[Result]) -> bool:
    return any(result.verdict is not Verdict.OK for result in results)


def _rules(results: Sequence[Result]) -> str:
    marks = {Severity.CRITICAL: "**", Severity.WARNING: "", Severity.NOTICE: "*"}
    found = {f.rule: marks[f.severity] for result in results for f in result.findings}
    return ", ".join(f"{mark}{rule}{mark}" for rule, mark in found.items()) or "–"


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.validation.post_training", description=__doc__
    )
    parser.add_argument("--work", type=Path, required=True, help="folder for 6 GB a seed")
    parser.add_argument("--seed", type=int, default=12, help="rules were set on seeds 0 and 11")
    parser.add_argument("--policy", action="append", default=[], help="a pack or file to score")
    options = parser.parse_args()
    work = options.work.resolve() / f"seed-{options.seed}"
    symptoms = {run: trained(run, options.seed, work).symptoms for run in RUNS}
    labels = {
        run: "broken" if symptoms[run] else "mild" if run.fault else "healthy" for run in RUNS
    }

    settings = {"db": work / "screener.duckdb", "policy": options.policy}
    with open_one_off({**settings, "probe_tokens": _PROBE_TOKENS}) as one_off:
        runs = {run: one_off.screen_targets([str(work / run.name)]) for run in RUNS}
        public = {m: one_off.screen_targets([str(public_model(m))]) for m in PUBLIC_MODELS}

    rows = [[r.name, labels[r], ", ".join(symptoms[r]) or "–", _rules(runs[r])] for r in RUNS]
    rows += [[model, "public", "–", _rules(results)] for model, results in public.items()]
    print_table(["run", "label", "symptoms", "findings"], rows)
    counts = {
        label: Count.of(flagged(runs[run]) for run in RUNS if labels[run] == label)
        for label in ("broken", "mild", "healthy")
    } | {"public": Count.of(map(flagged, public.values()))}
    print_table(["label", "warned or worse"], counts.items())


if __name__ == "__main__":
    main()
