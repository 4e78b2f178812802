"""A checkpoint's measurement, and the stages that it is made of."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from screener.core.depth import Depth
from screener.core.location import Location
from screener.measure.metrics import trainer
from screener.measure.readings import Readings


@dataclass(frozen=True)
class Signature:
    """Enough of the weights to compare two checkpoints after rotation has deleted one."""

    files_digest: str | None = None
    """A digest of the weights files' SHA-256s, which the Hub publishes. It needs no download."""
    tensors_digest: str | None = None
    """A digest of every tensor's content, from depth ``weights``."""
    tensor_digests: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """File name → tensor name → unsigned 64-bit content hash, from depth ``weights``."""
    sketches: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    """Linear projections, so ‖a − b‖ of two sketches estimates how far those weights moved.

    A key is ``part:layout digest``; only equal keys compare. The parts are ``body``,
    ``input_rows`` and ``added_input_rows``.
    """

    def __or__(self, deeper: "Signature") -> "Signature":
        return Signature(**{key: new or vars(self)[key] for key, new in vars(deeper).items()})


@dataclass(frozen=True)
class Description:
    """What a checkpoint says about itself."""

    layout: str = ""
    architecture: str | None = None
    parameters: int | None = None
    tokenizer_family: str | None = None
    declared_base: str | None = None
    """The target that its config, adapter config or model card names as its base."""
    finished: bool | None = None
    """Whether training had ended when it was saved; None if it does not say."""
    cosine_histogram: tuple[int, ...] = ()
    """Counts of cosines between sampled output rows, in equal bins from −1 to 1."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The config and tokenizer settings that change its behaviour."""
    side_files: str = ""
    """A digest that changes when its config or tokenizer is written anew, even to no effect."""
    logged: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Metric → the fields of a ``Logged``. Saves with equal weights may have different logs."""
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)
    """What its trainer and its adapter were set to."""


@dataclass(frozen=True)
class Stage:
    """What one pass over a checkpoint found. It holds wherever the same content turns up."""

    fingerprint: str
    recipe: str
    """A digest of the options that bear on this stage."""
    depth: Depth
    """The depth that a measurement reaches with this stage."""
    readings: Readings
    signature: Signature = Signature()
    description: Description = Description()
    borrowed: str | None = None
    """If it needed a base's weights, config or tokenizer: that base's fingerprint, or "" if
    there was none."""
    step: int | None = None
    """The step, if the weights file itself records one."""
    saved_at: datetime | None = None
    place: str = ""
    """The key of the location at which it was measured."""
    bytes_read: int = 0
    content: str | None = None
    """A digest of the tensors, the config and the tokenizer, by which copies share one probe."""

    @property
    def worth_retrying(self) -> bool:
        return bool(self.readings.get("probe_failed"))


@dataclass(frozen=True)
class Measurement:
    """Everything learned from one checkpoint alone."""

    location: Location
    fingerprint: str
    """Changes whenever a file that matters does. Equal on the Hub for equal content."""
    recipe: str
    """Digest of what was asked for: the depth, the domains and the reference text."""
    depth: Depth
    """The depth that was reached, which is less than was asked for if the probe could not run."""
    readings: Readings = field(default_factory=Readings)
    description: Description = Description()
    signature: Signature = Signature()
    saved_at: datetime | None = None
    bytes_read: int = 0
    unreadable: str | None = None
    """Why nothing could be measured."""
    borrowed: str | None = None
    stages: tuple[Stage, ...] = field(default=(), compare=False, repr=False)
    """The stages that it was assembled from. Empty once it has been read back from the store."""

    def described_as(self, description: Description) -> "Measurement":
        """A copy with this description, and with the trainer's logged values as readings."""
        if not (description.logged or self.description.logged):
            return replace(self, description=description)
        readings = self.readings.without(trainer.NAMES)
        for name, logged in description.logged.items():
            if (value := logged["value"]) is None:
                readings.skip([name], logged["evidence"])
            else:
                readings.record(
                    name, value, evidence=logged["evidence"], reference=logged["objective"]
                )
        return replace(self, description=description, readings=readings)

    @property
    def version(self) -> str:
        """Names the save. Unlike the fingerprint, it outlasts a chmod or a move to another disk."""
        return self.fingerprint.partition(".")[0]

    @property
    def maybe_unfinished(self) -> bool:
        """Whether this is also how a healthy checkpoint looks while it is being written."""
        signs = ("truncated_files", "missing_files", "tokenizer_damaged")
        return bool(self.unreadable) or any(map(self.readings.get, signs))

    @property
    def worth_retrying(self) -> bool:
        """Whether the same files might measure better on another try."""
        return bool(self.unreadable or self.readings.get("probe_failed"))
