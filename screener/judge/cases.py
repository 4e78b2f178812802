"""Runs a policy against made-up runs, written in YAML."""

from dataclasses import replace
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
from screener.judge.fold import Criteria, judge_run
from screener.judge.judgement import Result
from screener.judge.rules.names import measured_as, metric_mistake
from screener.judge.rules.packs import CASES_SUFFIX, find_pack
from screener.judge.rules.policy import Policy, override
from screener.measure.measurement import Measurement
from screener.measure.metrics.catalog import STDERR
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
    verdict: Verdict | None = None


class _Cases(Section):
    cases: Annotated[list[Case], Field(min_length=1)]


def find_cases(source: str) -> tuple[Path, list[str]]:
    """Given either of NAME.yaml and NAME.tests.yaml, the cases and the policy that they test."""
    path = find_pack(source)
    document = read_yaml(path)
    if not (isinstance(document, dict) and "cases" in document):
        if not (cases := path.with_suffix(CASES_SUFFIX)).exists():
            raise UsageError(f"{path} has no cases. Write some in {cases}: see docs/policies.md.")
        return cases, [source]
    beside = path.with_name(path.name.replace(CASES_SUFFIX, ".yaml"))
    return path, [str(beside)] if beside != path and beside.exists() else []


def read_cases(path: Path) -> list[Case]:
    return validate(_Cases, read_yaml(path), str(path)).cases


def failures(case: Case, policy: Policy, where: str) -> list[str]:
    """How the policy's judgement differs from what the case expects."""
    _check(case, policy, where)
    result = _judge(case, replace(policy, params=override(policy.params, case.params, where)))
    fired = {finding.rule for finding in result.findings}
    found = [f"{rule} fired" for rule in case.quiet if rule in fired] + [
        f"{rule} did not fire ({result.undecided.get(rule, 'false, or outranked')})"
        for rule in case.fires
        if rule not in fired
    ]
    return found if case.verdict in (None, result.verdict) else [*found, f"it is {result.verdict}"]


def _check(case: Case, policy: Policy, where: str) -> None:
    if not (case.fires or case.quiet or case.verdict):
        raise UsageError(f"{where}: it expects nothing. Add 'fires', 'quiet' or 'verdict'.")
    for rule in (*case.fires, *case.quiet):
        if rule not in policy.origins:
            raise UsageError(f"{where}: unknown rule {rule!r}.{did_you_mean(rule, policy.origins)}")
    for metric in {key for values in (*case.run, case.base or {}) for key in values} - {"step"}:
        if mistake := metric_mistake(metric.removesuffix(STDERR), policy.domains):
            raise UsageError(f"{where}: {mistake}")


def _judge(case: Case, policy: Policy) -> Result:
    steps = [int(values.get("step", 100 * n)) for n, values in enumerate(case.run, start=1)]
    run = [
        _measurement(f"checkpoint-{step}", step, values, case.domain)
        for step, values in zip(steps, case.run, strict=True)
    ]
    base_step = int(case.base["step"]) if case.base and "step" in case.base else None
    base = None if case.base is None else _measurement("base", base_step, case.base, case.domain)
    return judge_run(run, Criteria(policy, case.domain), base, ended=case.finished)[-1]


def _measurement(name: str, step: int | None, values: _Values, domain: str | None) -> Measurement:
    metrics = {
        measured_as(key, domain): Reading(value, stderr=values.get(key + STDERR))
        for key, value in values.items()
        if key != "step" and not key.endswith(STDERR)
    }
    location = Location("dir", name, name, "case", "case", step=step)
    return Measurement(location, name, "", Depth.PROBE, Readings(metrics))
