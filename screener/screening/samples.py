"""Says when a checkpoint should answer a few questions, to show what a finding means.

Like a closer look, its answers are one more stage of its row.
"""

from screener.judge.judgement import Result
from screener.judge.rules.names import Name
from screener.judge.rules.policy import Policy
from screener.measure.measurement import Measurement
from screener.measure.metrics.chat import SAMPLE_ANSWERS
from screener.measure.probe.budgets import generation_steps

_REQUEST = Name("evidence", SAMPLE_ANSWERS)


def are_possible(measurement: Measurement, policy: Policy) -> bool:
    readings, size = measurement.readings, measurement.description.parameters or 1
    return (
        _REQUEST in policy.names
        and bool(readings.get("has_chat_template") and readings.get("probe_tokens"))
        and not (readings.get("template_broken") or readings.get("nonfinite_outputs"))
        and generation_steps(size) > 0
    )


def are_wanted(result: Result, policy: Policy) -> bool:
    asking = {rule.name for rule in policy.rules if _REQUEST in rule.text_names}
    return (
        any(finding.rule in asking for finding in result.findings)
        and SAMPLE_ANSWERS not in result.measurement.readings.values
        and are_possible(result.measurement, policy)
    )
