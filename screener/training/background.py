"""Screens saves one after another, on a thread and in a process of its own."""

import logging
from contextlib import ExitStack, closing
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path

from screener.core.errors import ScreenerError
from screener.core.settings import Settings
from screener.daemon.isolation import IsolatedMeasurer
from screener.judge.judgement import Result
from screener.measure.probe.gpus import check_device
from screener.screening.one_off import open_one_off
from screener.screening.plan import resources_of

log = logging.getLogger(__name__)

_NICE = 10


class Background:
    """A mistake in the settings is raised at once. Later failures are only logged."""

    def __init__(self, settings: Settings, default_base: str | None) -> None:
        check_device((resources := resources_of(settings)).device)
        self._cleanup = ExitStack()
        # A reader that crashes, or runs out of memory, must not take the trainer with it.
        measurer = IsolatedMeasurer(resources, _NICE, "text", warm=False)
        self._cleanup.enter_context(closing(measurer))
        opened = open_one_off(settings, measurer=measurer, default_base=default_base)
        self._one_off = self._cleanup.enter_context(opened)
        self._pool = ThreadPool(1)  # Its thread is a daemon, so it never holds up an exit.

    def submit(self, folder: Path) -> AsyncResult[Result | None]:
        """The result is None if the save could not be screened."""
        return self._pool.apply_async(self._screen, [folder])

    def finish(self) -> None:
        """Close the store and the measuring process once the submitted saves are screened."""
        self._pool.apply_async(self._cleanup.close)
        self._pool.close()

    def _screen(self, folder: Path) -> Result | None:
        try:
            result = self._one_off.screen_targets([str(folder)])[-1] if folder.exists() else None
        except Exception as error:  # Not even a bug of ours may cost the user a run.
            unexpected = not isinstance(error, ScreenerError)
            log.warning("%s was not screened: %s", folder, error, exc_info=unexpected)
            return None
        if result is None or (result.measurement.unreadable and not folder.exists()):
            log.warning("%s was not screened: it was deleted first.", folder)
            return None
        return result
