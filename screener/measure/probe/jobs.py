"""What passes between the prober and its worker."""

from dataclasses import dataclass

from screener.core.errors import ScreenerError
from screener.core.resources import Resources
from screener.measure.probe.reference import ReferenceText
from screener.measure.probe.staging import Staged
from screener.measure.readings import Readings


@dataclass(frozen=True)
class Job:
    staged: Staged
    reference: dict[str, ReferenceText]
    tokenizer_family: str
    resources: Resources


@dataclass(frozen=True)
class Reply:
    outcome: Readings | ScreenerError
    used_gpu: bool
