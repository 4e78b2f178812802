"""Measures one checkpoint, with no side effects: for check, rank, watch and remote workers."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from itertools import takewhile
from typing import Protocol, Self

from screener.checkpoints import ancestry
from screener.checkpoints.opening import Target
from screener.core.depth import Depth
from screener.core.errors import (
    GoneError,
    ScreenerError,
    SourceUnavailableError,
    StoreError,
    TransientError,
    UnreadableError,
    UnsupportedError,
    UsageError,
)
from screener.core.location import Location
from screener.core.resources import Resources
from screener.measure.assembly import assemble, unreadable, with_provenance
from screener.measure.fetching import copied_here
from screener.measure.geometry.blas import single_threaded_blas
from screener.measure.measurement import Measurement, Stage
from screener.measure.probe.contents import why_not
from screener.measure.probe.prober import Prober
from screener.measure.readings import Readings
from screener.measure.recipe import STAGES, Recipe
from screener.measure.stages import RUNNERS, StageInputs
from screener.sources.downloads import discard
from screener.sources.files import File
from screener.sources.identity import files_of, fingerprint
from screener.sources.registry import open_folder, verify_not_rewritten, verify_unchanged

log = logging.getLogger(__name__)

# Fewer bytes are scanned in about the time that it takes to store the stage before.
_LONG_SCAN_BYTES = 1 << 30

OnProgress = Callable[[Measurement], Sequence[Stage]]
"""Is given what has been measured so far, before each long stage. It returns any further stages
that are known in the light of that."""


class Measures(Protocol):
    """A Measurer on this machine, or a cluster of them."""

    def measure(
        self,
        location: Location,
        recipe: Recipe,
        base: Location | None = None,
        known: Sequence[Stage] = (),
        on_progress: OnProgress | None = None,
    ) -> Measurement: ...

    def nearest_cached(self, location: Location) -> str | None: ...


class Measurer:
    """Owns the probe's worker process, so close it. Threads may share one."""

    def __init__(self, resources: Resources, prober: Prober | None = None) -> None:
        self._resources = resources
        self.prober = prober or Prober(resources)
        self._kept: dict[str, File] = {}
        """Adapters' bases on the Hub, by stamp. The run's next save will need them too."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def warm_up(self) -> None:
        """Start the probe's worker ahead of need."""
        self.prober.warm_up()

    def close(self) -> None:
        self.prober.close()
        discard(list(self._kept.values()), self._resources)

    def measure(
        self,
        location: Location,
        recipe: Recipe,
        base: Location | None = None,
        known: Sequence[Stage] = (),
        on_progress: OnProgress | None = None,
    ) -> Measurement:
        """Run the stages that are not ``known``. An unreadable checkpoint's result says why.

        Raises TransientError if it is worth another try, and GoneError if it was deleted before
        its files could be opened. Local files are held open, so a later deletion does no harm.
        """
        with single_threaded_blas, ExitStack() as stack:
            target = Target(location, stack, base, recipe.input_tensor, recipe.output_tensor)
            folder, content = None, ""
            try:
                folder = target.folder
                content = target.fingerprint
                return self.measure_target(target, recipe, known, on_progress)
            except (TransientError, GoneError, StoreError, UsageError):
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
        return replace(unreadable(location, content, recipe, reason), borrowed=target.borrowed)

    def measure_target(
        self,
        target: Target,
        recipe: Recipe,
        known: Sequence[Stage] = (),
        on_progress: OnProgress | None = None,
    ) -> Measurement:
        """As ``measure``, but it raises if the checkpoint cannot be read."""
        blanks = {name: blank_stage(target, recipe, name) for name in recipe.stages}
        content = (target.fingerprint, target.borrowed)
        done = {s.recipe: s for s in known if (s.fingerprint, s.borrowed) == content}
        due = {name: blank for name, blank in blanks.items() if blank.recipe not in done}
        depths = {blank.depth for blank in due.values()}
        if depths - {Depth.PROBE}:  # It is a new checkpoint, so the last one has no follow-up.
            self.prober.move_on()
        no_probe = self._download(target, depths)
        inputs = StageInputs(target.checkpoint, recipe, self._resources, self.prober, no_probe)
        files, search_cache = target.checkpoint.weights.files, cache(ancestry.nearest_cached)
        is_large = sum(file.size for file in files) >= _LONG_SCAN_BYTES
        is_long = {"weights": is_large, "probe": not no_probe}

        def measured(part: Recipe) -> Measurement:
            stages = [done[digest] for digest in part.stages.values()]
            verify_not_rewritten(files)
            if any(stage.worth_retrying for stage in stages):  # A deletion may be the cause.
                verify_unchanged(files)
            whole = assemble(target.location, part, stages)
            return with_provenance(whole, target.folder, search_cache)

        def is_needed(name: str) -> bool:
            so_far = list(takewhile(lambda each: recipe.stages[each] in done, recipe.stages))
            if on_progress and so_far and is_long.get(name):
                done.update((s.recipe, s) for s in on_progress(measured(recipe.only(*so_far))))
            return recipe.stages[name] not in done

        for stage in _run_stages(target, inputs, due, is_needed):
            done[stage.recipe] = stage
        return measured(recipe)

    def nearest_cached(self, location: Location) -> str | None:
        """The model in this machine's Hub cache whose weights are closest to this checkpoint's."""
        with open_folder(location) as folder:
            return ancestry.nearest_cached(folder)

    def _download(self, target: Target, depths: Collection[Depth]) -> str | None:
        """Fetch what these depths need on disk, first, so that bytes cross the network once.

        Returns the reason that the probe cannot run, if there is one.
        """

        def fetch(own: bool) -> None:
            base = target.download(self._resources, own=own, keep_base=True)
            self._kept |= {file.stamp: file for file in base}

        no_probe = why_not(target.checkpoint) if Depth.PROBE in depths else None
        if Depth.PROBE in depths and not no_probe:
            with suppress(UnsupportedError):  # Past the download cap, it is read by range.
                fetch(own=True)
        elif Depth.WEIGHTS in depths:
            with suppress(UnreadableError, SourceUnavailableError):  # Or the base is read by range.
                fetch(own=False)
        return no_probe


def _run_stages(
    target: Target, inputs: StageInputs, due: dict[str, Stage], is_needed: Callable[[str], bool]
) -> Iterator[Stage]:
    """Across a network, the embeddings are worked on while the other tensors arrive."""
    counted = 0

    def newly_read() -> int:
        nonlocal counted
        before = counted
        counted = sum(f.bytes_read for f in (target.folder, target.base_folder) if f)
        return counted - before

    embeddings, background = target.checkpoint.embeddings, None
    remote = [each for each in (embeddings.output, embeddings.input) if each and each.remote]
    with ExitStack() as stack:
        if remote and due.keys() >= {"embeddings", "weights"}:
            for matrix in remote:
                stack.enter_context(copied_here(matrix))
            stack.callback((pool := ThreadPoolExecutor(1, "embeddings")).shutdown, wait=False)
            first = replace(due.pop("embeddings"), bytes_read=newly_read())
            background = pool.submit(RUNNERS["embeddings"], inputs, first)
        for name, blank in due.items():
            if is_needed(name):
                yield replace(RUNNERS[name](inputs, blank), bytes_read=newly_read())
        if background:
            yield background.result()


def current_fingerprint(location: Location) -> str:
    with open_folder(location) as folder:
        return fingerprint(folder, location.file)


def blank_stage(target: Target, recipe: Recipe, name: str) -> Stage:
    """The named stage of this checkpoint, with no readings yet."""
    weights = target.checkpoint.weights
    return Stage(
        target.fingerprint,
        recipe.stages[name],
        STAGES[name].depth,
        Readings(),
        borrowed=target.borrowed,
        step=weights.step,
        saved_at=max((f.modified_at for f in weights.files if f.modified_at), default=None),
        place=target.location.key,
    )
