"""Measures one checkpoint, with no side effects: for check, rank, watch and remote workers."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Protocol, Self

from screener.checkpoints.checkpoint import Checkpoint
from screener.checkpoints.lazy_base import LazyBase
from screener.checkpoints.opening import open_checkpoint
from screener.core.depth import Depth
from screener.core.errors import (
    GoneError,
    ScreenerError,
    SourceUnavailableError,
    TransientError,
    UnreadableError,
    UsageError,
)
from screener.core.location import Location
from screener.core.resources import Resources
from screener.measure.assembly import assemble, unreadable, with_provenance
from screener.measure.fetching import copied_here
from screener.measure.geometry.blas import single_threaded_blas
from screener.measure.measurement import Measurement, Stage
from screener.measure.probe.prober import Pair, Prober, why_not
from screener.measure.readings import Readings
from screener.measure.recipe import Recipe
from screener.measure.stages import STAGES, Job
from screener.sources.downloads import discard, keep_local
from screener.sources.files import File
from screener.sources.folders import open_folder, verify_unchanged
from screener.sources.identity import files_of, fingerprint

log = logging.getLogger(__name__)


class Measures(Protocol):
    """A Measurer on this machine, or a cluster of them."""

    def measure(
        self,
        location: Location,
        recipe: Recipe,
        base: Location | None = None,
        known: Sequence[Stage] = (),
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
        self,
        location: Location,
        recipe: Recipe,
        base: Location | None = None,
        known: Sequence[Stage] = (),
    ) -> Measurement:
        """Takes the stages that are not ``known``. One that cannot be read says why.

        Raises TransientError if it is worth another try, and GoneError if it was deleted.
        """
        with single_threaded_blas, ExitStack() as stack:
            folder, lender, content = None, None, ""
            try:
                folder = stack.enter_context(open_folder(location))
                content, lender = fingerprint(folder, location.file), LazyBase(base, folder, stack)
                checkpoint = open_checkpoint(
                    folder,
                    location.file,
                    base=lender.open,
                    input_tensor=recipe.input_tensor,
                    output_tensor=recipe.output_tensor,
                )
                return self.measure_open(location, content, checkpoint, lender, recipe, known)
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
        borrowed = lender.fingerprint if lender else None
        return replace(unreadable(location, content, recipe, reason), borrowed=borrowed)

    def measure_open(
        self,
        location: Location,
        content: str,
        checkpoint: Checkpoint,
        lender: LazyBase,
        recipe: Recipe,
        known: Sequence[Stage],
    ) -> Measurement:
        """For one that the caller has opened, and whose fingerprint is ``content``."""
        blank = _blank_stage(location, content, checkpoint, lender)
        stages = self._stages(blank, checkpoint, recipe, known, lender)
        verify_unchanged(checkpoint.weights.files)
        return with_provenance(assemble(location, recipe, stages), checkpoint.folder)

    def probe_pair(self, both: Sequence[Checkpoint], recipe: Recipe) -> Pair:
        """Their files must be on this machine."""
        return self._prober.run_pair(both, recipe.reference, recipe.probe_tokens)

    def _stages(
        self,
        blank: Stage,
        checkpoint: Checkpoint,
        recipe: Recipe,
        known: Sequence[Stage],
        lender: LazyBase,
    ) -> list[Stage]:
        content = (blank.fingerprint, blank.borrowed)
        done = {s.recipe: s for s in known if (s.fingerprint, s.borrowed) == content}
        due = {depth: digest for depth, digest in recipe.stages.items() if digest not in done}
        with ExitStack() as downloads:
            # Before anything else is read, so that a Hub model's bytes cross the network once.
            no_probe = self._fetch_for_probe(checkpoint, downloads) if Depth.PROBE in due else None
            if Depth.WEIGHTS in due and (no_probe or Depth.PROBE not in due):
                with suppress(UnreadableError, SourceUnavailableError):  # Then it is read by range.
                    self._fetch([], checkpoint, downloads)
            job = Job(checkpoint, recipe, self._resources, self._prober, no_probe)
            blanks = {at: replace(blank, recipe=digest, depth=at) for at, digest in due.items()}
            done |= {stage.recipe: stage for stage in _take(job, blanks, lender, downloads)}
        return [done[digest] for digest in recipe.stages.values()]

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


def _take(job: Job, due: dict[Depth, Stage], lender: LazyBase, stack: ExitStack) -> Iterator[Stage]:
    """Across a network, the embeddings are worked on while the other tensors arrive."""
    counted = 0

    def newly_read() -> int:
        nonlocal counted
        before = counted
        counted = sum(f.bytes_read for f in (job.checkpoint.folder, lender.folder) if f)
        return counted - before

    embeddings, beside = job.checkpoint.embeddings, None
    remote = [each for each in (embeddings.output, embeddings.input) if each and each.remote]
    if remote and due.keys() >= {Depth.EMBEDDINGS, Depth.WEIGHTS}:
        for matrix in remote:
            stack.enter_context(copied_here(matrix))
        stack.callback((pool := ThreadPoolExecutor(1, "embeddings")).shutdown, wait=False)
        first = replace(due.pop(Depth.EMBEDDINGS), bytes_read=newly_read())
        beside = pool.submit(STAGES[Depth.EMBEDDINGS], job, first)
    for depth, blank in due.items():
        yield replace(STAGES[depth](job, blank), bytes_read=newly_read())
    if beside:
        yield beside.result()


def current_fingerprint(location: Location) -> str:
    with open_folder(location) as folder:
        return fingerprint(folder, location.file)


def _blank_stage(
    location: Location, content: str, checkpoint: Checkpoint, lender: LazyBase
) -> Stage:
    times = (file.modified_at for file in checkpoint.weights.files if file.modified_at)
    return Stage(
        content,
        "",
        Depth.SAMPLE,
        Readings(),
        borrowed=lender.fingerprint,
        step=checkpoint.weights.step,
        saved_at=max(times, default=None),
        place=location.key,
    )
