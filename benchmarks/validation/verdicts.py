"""Judges each run in step order, and sets every verdict beside the truth."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from benchmarks.validation.measuring import Measurements
from benchmarks.validation.plan import INSTABILITIES, Lineage, Run
from benchmarks.validation.scoring import Outcome, Screened
from benchmarks.validation.truth import Truth, label_run, loss_shows_at
from benchmarks.validation.workspace import Workspace
from screener.core.depth import Depth
from screener.judge.fold import Criteria, judge_run
from screener.judge.judgement import Result
from screener.judge.rules.policy import Policy


@dataclass(frozen=True)
class Study:
    workspace: Workspace
    measurements: Measurements
    lineages: list[Lineage]
    declares_domains: bool = True
    keeps_logs: bool = True

    def outcomes(self, policy: Policy, depth: Depth) -> list[Outcome]:
        return [o for lineage in self.lineages for o in self._of_lineage(lineage, policy, depth)]

    def _of_lineage(self, lineage: Lineage, policy: Policy, depth: Depth) -> Iterator[Outcome]:
        losses = {run.name: self.workspace.losses(lineage, run) for run in lineage.runs}
        base = self.measurements.of_base(lineage, depth)
        for run in lineage.runs:
            history = [
                self.measurements.of_checkpoint(lineage, owner, step, depth)
                for owner, step in _checkpoints(run)
            ]
            if not self.keeps_logs:
                history = [m.described_as(replace(m.description, logged={})) for m in history]
            criteria = Criteria(policy, run.domain if self.declares_domains else None)
            if depth is Depth.PROBE and not run.from_scratch:
                history[-1] = self.measurements.with_line(history[-1], lineage, criteria.domain)
            results = judge_run(history, criteria, None if run.from_scratch else base, ended=True)
            # A trunk's checkpoints are a branch's history, but count only once: for the trunk.
            own = zip(label_run(run, losses), results[-len(run.saves) :], strict=True)
            screened = tuple(_screened(truth, result, policy) for truth, result in own)
            logged = self.workspace.training_losses(lineage, run) if run.trunk else {}
            shows = loss_shows_at(logged) if run.fault in INSTABILITIES else None
            yield Outcome(lineage, run, screened, shows)


def _screened(truth: Truth, result: Result, policy: Policy) -> Screened:
    [alone] = judge_run([result.measurement], Criteria(policy))
    return Screened(truth, {each.rule: each.severity for each in result.findings}, alone.verdict)


def _checkpoints(run: Run) -> list[tuple[Run, int]]:
    shared = [(run.trunk, s) for s in run.trunk.saves if s <= run.start] if run.trunk else []
    return shared + [(run, step) for step in run.saves]
