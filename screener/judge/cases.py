"""Runs a policy against made-up runs, written in YAML."""

from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from pydantic import Field, FiniteFloat

from screener.core.depth import Depth
from screener.core.errors import UsageError
from screener.core.location import Location
from screener.core.text import did_you_mean
from screener.core.userfiles.documents import read_yaml
from screener.core.userfiles.schema import Names, Section, validate
from screener.core.verdicts import Verdict
from screener.judge.baselines import Baselines
from screener.judge.entry import Entry
from screener.judge.judge import Judge, followed_metrics
from screener.judge.judgement import Result
from screener.judge.rules.names import measured_as, metric_mistake
from screener.judge.rules.policy import Policy, override
from screener.measure.measurement import Measurement
from screener.measure.readings import Reading, Readings

_Values = dict[str, FiniteFloat]


class Case(Section):
    name: str
    run: Annotated[list[_Values], Field(min_length=1, max_length=1000)]
    """Each checkpoint's metrics, and its step if that matters. The last one is judged."""
    base: _Values | None = None
    domain: str | None = None
    finished: bool = False
    params: _Values = Field(default_factory=dict)
    fires: Names = ()
    quiet: Names = ()


class _Cases(Section):
    cases: Annotated[list[Case], Field(min_length=1)]


def read_cases(path: Path) -> list[Case]:
    return validate(_Cases, read_yaml(path), str(path)).cases


def failures(case: Case, policy: Policy, where: str) -> list[str]:
    """How the policy's judgement differs from what the case expects."""
    _check(case, policy, where)
    result = _judge(case, replace(policy, params=override(policy.params, case.params, where)))
    fired = {finding.rule for finding in result.findings}
    return [f"{rule} fired" for rule in case.quiet if rule in fired] + [
        f"{rule} did not fire ({result.undecided.get(rule, 'false, or outranked')})"
        for rule in case.fires
        if rule not in fired
    ]


def _check(case: Case, policy: Policy, where: str) -> None:
    if not (case.fires or case.quiet):
        raise UsageError(f"{where}: it expects nothing. Add 'fires' or 'quiet'.")
    for rule in (*case.fires, *case.quiet):
        if rule not in policy.origins:
            raise UsageError(f"{where}: unknown rule {rule!r}.{did_you_mean(rule, policy.origins)}")
    for metric in {key for values in (*case.run, case.base or {}) for key in values} - {"step"}:
        if mistake := metric_mistake(metric, policy.domains):
            raise UsageError(f"{where}: {mistake}")


def _judge(case: Case, policy: Policy) -> Result:
    judge = Judge(policy, Baselines(followed_metrics(policy, [case.domain])))
    base = None if case.base is None else _result("base", None, case.base, case.domain)
    for number, values in enumerate(case.run, start=1):
        step = int(values.get("step", 100 * number))
        if 0 < policy.accept_step <= step and not judge.baselines.afresh:
            judge.baselines = judge.baselines.start_afresh()
        result = _result(f"checkpoint-{step}", step, values, case.domain)
        ended = case.finished and number == len(case.run)
        entry = judge.judge(Entry(result, str(number), domain=case.domain), base, finished=ended)
        judge.baselines.add([entry])
    return entry.result


def _result(name: str, step: int | None, values: _Values, domain: str | None) -> Result:
    metrics = {measured_as(k, domain): Reading(v) for k, v in values.items() if k != "step"}
    location = Location("dir", name, name, "case", "case", step=step)
    measurement = Measurement(location, name, "", Depth.PROBE, Readings(metrics))
    return Result(measurement, Verdict.OK, datetime.now(UTC))
