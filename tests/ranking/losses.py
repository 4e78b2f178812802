"""Results with a loss for each passage, as the probe gives them."""

from dataclasses import replace

import numpy as np

from screener.core.verdicts import Severity, Verdict
from screener.judge.judgement import Finding, Result
from screener.measure.measurement import Description
from screener.measure.metrics import catalog
from tests.support.measurements import START, measured

PROSE = catalog.lookup("bits_per_byte_prose")
DIFFICULTY = np.linspace(0.6, 1.4, 20)
"""Passages differ far more than checkpoints do."""


def probed(step, *, run="sft", verdict=Verdict.OK, passages=20, wobble=0, logged=(), **texts):
    """probed(10, prose=1.2). ``wobble`` is added to every other passage, and taken off the rest."""
    described = Description(tokenizer_family=run, parameters=texts.pop("parameters", 10**9))
    measurement = measured(step, run=run, description=described, probe_tokens=1000)
    for text, level in texts.items():
        losses = (level * DIFFICULTY + wobble * (-1) ** np.arange(20))[:passages]
        name, error = f"bits_per_byte_{text}", losses.std() / passages**0.5
        measurement.readings.record(name, losses.mean(), stderr=error, reference=str(passages))
        measurement.readings.record_vector(name, {str(i): x for i, x in enumerate(losses)})
    for name, value in dict(logged).items():
        measurement.readings.record(name, value)
    result = Result(measurement, verdict, START)
    if verdict is Verdict.OK:
        return result
    return replace(result, findings=(Finding("rule", Severity(verdict), "It is bad: 3 of 4."),))
