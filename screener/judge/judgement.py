"""A judgement of one measurement: its verdict, and the findings behind it."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

from screener.core.depth import Depth
from screener.core.verdicts import Severity, Verdict
from screener.judge.pairing import STANDARD_ERRORS, kept_by_passage
from screener.judge.scorecard import Scorecard, scorecard
from screener.measure.geometry.capacity import epsilon_class
from screener.measure.measurement import Measurement
from screener.measure.metrics.catalog import STDERR

NOT_PROBED = "not_probed"
"""The rule that says how far a checkpoint was examined, and nothing of its health."""


@dataclass(frozen=True)
class Comparison:
    """One value that a rule looked at."""

    metric: str
    value: float | None
    baseline: str | None = None
    """Such as ``best`` or ``base``; None where the rule used a fixed threshold."""
    baseline_value: float | None = None
    baseline_checkpoint: str | None = None


@dataclass(frozen=True)
class Finding:
    rule: str
    severity: Severity
    message: str
    """What was measured, against what."""
    comparisons: tuple[Comparison, ...] = ()
    causes: str = ""
    advice: str = ""

    @property
    def headline(self) -> str:
        """What is wrong, in plain words: a message opens with that, and gives its figures after."""
        if self.rule == "unreadable":
            return "The checkpoint cannot be read"
        return re.split(r"[:.](?:\s|$)", self.message, maxsplit=1)[0] or self.rule


@dataclass(frozen=True)
class Result:
    """A measurement, judged against its run and its base."""

    measurement: Measurement
    verdict: Verdict
    screened_at: datetime
    findings: tuple[Finding, ...] = ()
    """The most severe first."""
    undecided: Mapping[str, str] = field(default_factory=dict)
    """Rule → why it could say neither yes nor no."""
    base: str | None = None
    last_good: str | None = None
    """The checkpoint to go back to."""
    id: int | None = None
    """Its row in the store."""
    owner: str | None = None
    """Whose verdict it is: a watch entry's, or that of a command with these options."""
    noise: Mapping[str, float] = field(default_factory=dict)
    """Metric → the smallest relative change from its baselines that could be told from noise."""
    baseline: Measurement | None = field(default=None, compare=False, repr=False)
    """What its exam is shown beside: its base, or else an earlier step."""

    @cached_property
    def exam(self) -> Scorecard:
        return scorecard(self.measurement, self.baseline)

    @property
    def probe(self) -> dict[str, Any] | None:
        """What the forward pass used and could see. With no baseline to pair with, the smallest
        change is against a figure from other text."""
        values = self.measurement.readings.values
        if (used := values.get("probe_tokens")) is None:
            return None
        device, _, precision = used.evidence.rpartition(", ")
        alone = {
            metric: STANDARD_ERRORS * stderr / values[metric].value
            for metric in kept_by_passage(self.measurement)
            if (stderr := values[metric].stderr) and values[metric].value
        }
        return {
            "device": device,
            "precision": precision,
            "tokens": int(used.value),
            "smallest_change": alone | dict(self.noise),
        }

    @property
    def checkpoint(self) -> str:
        return self.measurement.location.name

    @property
    def revision(self) -> str | None:
        return self.measurement.location.commit

    @property
    def run(self) -> str:
        return self.measurement.location.run

    @property
    def step(self) -> int | None:
        return self.measurement.location.step

    @property
    def depth(self) -> Depth:
        return self.measurement.depth

    @property
    def unchecked(self) -> dict[str, str]:
        """Metric → why it has no value."""
        return dict(self.measurement.readings.unchecked)

    @property
    def metrics(self) -> dict[str, float | None]:
        """Every metric, None where unchecked, with standard errors under ``<name>_stderr``."""
        metrics: dict[str, float | None] = {}
        for name, reading in self.measurement.readings.values.items():
            metrics[name] = reading.value
            if reading.stderr is not None:
                metrics[name + STDERR] = reading.stderr
        return metrics | dict.fromkeys(self.unchecked)

    def epsilon_class(self, matrix: str) -> str | None:
        """``low``, ``between`` or ``high``, for the ``input`` or the ``output`` matrix."""
        epsilon = self.measurement.readings.get(f"{matrix}_epsilon")
        return None if epsilon is None else epsilon_class(epsilon)

    def to_json(self) -> dict[str, Any]:
        """The object that ``--format json`` prints."""
        description = self.measurement.description
        return {
            "checkpoint": self.checkpoint,
            "revision": self.revision,
            "run": self.run,
            "step": self.step,
            "depth": self.depth.value,
            "verdict": self.verdict.value,
            "bytes_read": self.measurement.bytes_read,
            "metrics": self.metrics,
            "input_epsilon_class": self.epsilon_class("input"),
            "output_epsilon_class": self.epsilon_class("output"),
            "probe": self.probe,
            "exam": asdict(self.exam),
            "unchecked": self.unchecked,
            "findings": [asdict(finding) for finding in self.findings],
            "undecided": dict(self.undecided),
            "base": self.base,
            "last_good": self.last_good,
            "owner": self.owner,
            "layout": description.layout or None,
            "architecture": description.architecture,
            "parameters": description.parameters,
            "tokenizer_family": description.tokenizer_family,
            "hyperparameters": dict(description.hyperparameters),
            "screened_at": self.screened_at.isoformat(timespec="seconds"),
        }
