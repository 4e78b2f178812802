"""Judges each run in step order, and sets every verdict beside the truth."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from benchmarks.validation.measuring import Measurements
from benchmarks.validation.plan import Lineage, Run
from benchmarks.validation.scoring import Outcome, Screened
from benchmarks.validation.truth import label_run
from benchmarks.validation.workspace import Workspace
from screener.core.depth import Depth
from screener.core.verdicts import Verdict
from screener.judge.baselines import Baselines
from screener.judge.entry import Entry
from screener.judge.judge import Judge, followed_metrics
from screener.judge.judgement import Result
from screener.judge.rules.policy import Policy
from screener.measure.measurement import Measurement


@dataclass(frozen=True)
class Study:
    workspace: Workspace
    measurements: Measurements
    lineages: list[Lineage]

    def outcomes(self, policy: Policy, depth: Depth) -> list[Outcome]:
        return [o for lineage in self.lineages for o in self._of_lineage(lineage, policy, depth)]

    def _of_lineage(self, lineage: Lineage, policy: Policy, depth: Depth) -> Iterator[Outcome]:
        losses = {run.name: self.workspace.losses(lineage, run) for run in lineage.runs}
        (base,) = judge_run([self.measurements.of_base(lineage, depth)], policy)
        for run in lineage.runs:
            history = [
                self.measurements.of_checkpoint(lineage, owner, step, depth)
                for owner, step in _checkpoints(run)
            ]
            results = judge_run(history, policy, None if run.from_scratch else base, run.domain)
            # A trunk's checkpoints are a branch's history, but count only once: for the trunk.
            own = zip(label_run(run, losses), results[-len(run.saves) :], strict=True)
            screened = (Screened(t, {f.rule: f.severity for f in r.findings}) for t, r in own)
            yield Outcome(lineage, run, tuple(screened))


def judge_run(
    history: list[Measurement],
    policy: Policy,
    base: Result | None = None,
    domain: str | None = None,
) -> list[Result]:
    """As `screener policy replay` judges a stored run, but in memory, which is far faster."""
    judge = Judge(policy, Baselines(followed_metrics(policy, [domain])))
    results = []
    for position, measurement in enumerate(history, start=1):
        unjudged = Result(measurement, Verdict.OK, datetime.now(UTC), id=position)
        entry = Entry(unjudged, f"{position:04}", domain=domain)
        entry = judge.judge(entry, base, finished=position == len(history))
        judge.baselines.add([entry])
        results.append(entry.result)
    return results


def _checkpoints(run: Run) -> list[tuple[Run, int]]:
    shared = [(run.trunk, s) for s in run.trunk.saves if s <= run.start] if run.trunk else []
    return shared + [(run, step) for step in run.saves]
