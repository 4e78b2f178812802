"""Measures one checkpoint, with no side effects: for check, rank, watch and remote workers."""

import logging
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Protocol, Self

from screener.checkpoints.checkpoint import Checkpoint
from screener.checkpoints.config import architecture
from screener.checkpoints.lazy_base import LazyBase
from screener.checkpoints.opening import open_checkpoint
from screener.checkpoints.provenance import declared_base, read_progress
from screener.core.depth import Depth
from screener.core.errors import (
    GoneError,
    ProbeFailedError,
    ScreenerError,
    SourceUnavailableError,
    TransientError,
    UnreadableError,
    UsageError,
)
from screener.core.location import Location
from screener.core.resources import Resources
from screener.measure.embeddings.metrics import measure_embeddings
from screener.measure.faults import check_faults
from screener.measure.geometry.blas import single_threaded_blas
from screener.measure.measurement import Description, Measurement, Signature
from screener.measure.probe.prober import Prober, why_not
from screener.measure.readings import Readings
from screener.measure.recipe import Recipe
from screener.measure.tensors.scan import scan_weights
from screener.sources.downloads import discard, keep_local
from screener.sources.files import File, Folder
from screener.sources.folders import open_folder, verify_unchanged
from screener.sources.identity import files_digest, files_of, fingerprint

log = logging.getLogger(__name__)


class Measures(Protocol):
    """A Measurer on this machine, or a cluster of them."""

    def measure(
        self, location: Location, recipe: Recipe, base: Location | None = None
    ) -> Measurement: ...


class Measurer:
    """Owns the probe's worker process, so close it. Threads may share one."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._prober = Prober(resources)
        self._kept: dict[str, File] = {}
        """Adapters' bases on the Hub, by stamp. The run's next save will need them too."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def warm_up(self) -> None:
        """Start the probe's worker ahead of need."""
        self._prober.warm_up()

    def close(self) -> None:
        self._prober.close()
        discard(list(self._kept.values()), self._resources)

    def measure(
        self, location: Location, recipe: Recipe, base: Location | None = None
    ) -> Measurement:
        """A checkpoint that cannot be read gives a measurement that says why.

        Raises TransientError if it is worth another try, and GoneError if it was deleted.
        """
        blank = Measurement(location, fingerprint="", recipe=recipe.digest, depth=recipe.depth)
        with single_threaded_blas, ExitStack() as stack:
            folder = None
            try:
                folder = stack.enter_context(open_folder(location))
                blank = replace(blank, fingerprint=fingerprint(folder, location.file))
                return self._measure(blank, folder, recipe, LazyBase(base, folder, stack), stack)
            except (TransientError, GoneError, UsageError):
                raise
            except ScreenerError as error:
                reason = str(error)
            except Exception as error:  # One strange checkpoint must not stop a batch.
                log.debug("Measuring %s failed.", location.name, exc_info=True)
                reason = str(ScreenerError(f"Unexpected {error!r}. Please report this as a bug."))
            # Files that changed under us explain the failure better than anything in them.
            if folder is not None:
                with suppress(UnreadableError):
                    verify_unchanged(files_of(folder, location.file))
        return unreadable(blank, recipe, reason)

    def _measure(
        self, blank: Measurement, folder: Folder, recipe: Recipe, base: LazyBase, stack: ExitStack
    ) -> Measurement:
        location = blank.location
        checkpoint = open_checkpoint(
            folder,
            location.file,
            base=base.open,
            input_tensor=recipe.input_tensor,
            output_tensor=recipe.output_tensor,
        )
        # Before anything else is read, so that a Hub model's bytes cross the network once.
        no_probe = self._fetch_for_probe(checkpoint, stack) if recipe.depth is Depth.PROBE else None
        if recipe.depth is Depth.WEIGHTS or no_probe:
            with suppress(UnreadableError, SourceUnavailableError):  # Then it is read by range.
                self._fetch([], checkpoint, stack)

        embeddings = measure_embeddings(
            checkpoint,
            recipe.token_domains,
            sampled=recipe.depth is Depth.SAMPLE,
            threads=self._resources.thread_count,
        )
        files = checkpoint.weights.files
        readings, signature = embeddings.readings, _published_hashes(files)
        if recipe.depth.reaches(Depth.WEIGHTS):
            signature = scan_weights(checkpoint, readings, self._resources.thread_count)
        check_faults(checkpoint, embeddings.input_sample, embeddings.output_sample, readings)
        if recipe.depth is Depth.PROBE and not no_probe:
            no_probe = self._probe(checkpoint, recipe, readings)

        verify_unchanged(files)
        for metric in recipe.metrics:
            readings.skip([metric.name], _why_missing(metric.depth, recipe.depth, no_probe))
        return replace(
            blank,
            location=location
            if location.step is not None
            else replace(location, step=checkpoint.step),
            recipe=recipe.digest_with(base.given) if base.wanted else recipe.digest,
            depth=Depth.WEIGHTS if no_probe else recipe.depth,
            readings=readings,
            description=_describe(checkpoint, embeddings.cosine_histogram),
            signature=replace(signature, files_digest=files_digest(files)),
            saved_at=max((file.modified_at for file in files if file.modified_at), default=None),
            bytes_read=folder.bytes_read + (base.folder.bytes_read if base.folder else 0),
        )

    def _fetch_for_probe(self, checkpoint: Checkpoint, stack: ExitStack) -> str | None:
        """Returns why there can be no probe, if so."""
        if reason := why_not(checkpoint):
            return reason
        try:
            self._fetch(checkpoint.weights.files, checkpoint, stack)
        except UnreadableError as error:
            return str(error)
        return None

    def _fetch(self, files: Iterable[File], checkpoint: Checkpoint, stack: ExitStack) -> None:
        """Has these files on disk until the stack closes, and an adapter's base for longer."""
        adapter = checkpoint.weights.adapter
        base = [f for f in adapter.base.files if not f.path] if adapter and adapter.base else []
        stack.enter_context(keep_local([*files, *base], self._resources, again=base))
        self._kept |= {file.stamp: file for file in base}

    def _probe(self, checkpoint: Checkpoint, recipe: Recipe, readings: Readings) -> str | None:
        """Returns why there was no probe, if so."""
        try:
            readings.merge(self._prober.run(checkpoint, recipe.reference))
        except ProbeFailedError as error:
            readings.record("probe_failed", 1, evidence=str(error))
            return str(error)
        except UnreadableError as error:
            return str(error)
        readings.record("probe_failed", 0)
        return None


def current_fingerprint(location: Location) -> str:
    with open_folder(location) as folder:
        return fingerprint(folder, location.file)


def with_current_provenance(measurement: Measurement) -> Measurement:
    """The model card and the trainer's state may differ where the fingerprint does not."""
    with open_folder(measurement.location) as folder:
        base, finished = declared_base(folder), read_progress(folder).finished
    description = replace(measurement.description, declared_base=base, finished=finished)
    return replace(measurement, description=description)


def unreadable(blank: Measurement, recipe: Recipe, reason: str) -> Measurement:
    readings = Readings()
    readings.skip((metric.name for metric in recipe.metrics), "the checkpoint is unreadable")
    return replace(blank, readings=readings, unreadable=reason)


def _published_hashes(files: Iterable[File]) -> Signature:
    """Each file stands for its tensors, which shows a shard of another step with no download."""
    return Signature(
        tensor_digests={f.name: {f.name: int(f.sha256[:16], 16)} for f in files if f.sha256}
    )


def _why_missing(needs: Depth, asked: Depth, no_probe: str | None) -> str:
    if not asked.reaches(needs):
        return f"needs depth {needs}"
    return no_probe if no_probe and needs is Depth.PROBE else "does not apply to this checkpoint"


def _describe(checkpoint: Checkpoint, cosine_histogram: tuple[int, ...]) -> Description:
    return Description(
        layout=checkpoint.weights.layout,
        architecture=architecture(checkpoint.config),
        parameters=checkpoint.parameters,
        tokenizer_family=checkpoint.vocabulary.family if checkpoint.vocabulary else None,
        declared_base=checkpoint.declared_base,
        finished=checkpoint.finished,
        cosine_histogram=cosine_histogram,
    )
