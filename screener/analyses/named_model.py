"""Loads the model that a user named, in this process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from screener.checkpoints.checkpoint import Checkpoint
from screener.checkpoints.lazy_base import LazyBase
from screener.checkpoints.opening import open_checkpoint
from screener.core.errors import ProbeFailedError, ScreenerError, UnsupportedError
from screener.core.resources import Resources
from screener.measure.geometry.blas import single_threaded_blas
from screener.measure.probe.eligibility import why_not
from screener.measure.probe.gpus import check_device
from screener.sources.downloads import keep_local
from screener.sources.folders import open_folder
from screener.sources.targets import NO_BASE, resolve

if TYPE_CHECKING:
    from screener.measure.probe.model import LanguageModel


@contextmanager
def open_target(
    target: str, *, base: str | None = None, device: str = "auto"
) -> Iterator["LanguageModel"]:
    """With no ``base``, it borrows from the one that the checkpoint names."""
    check_device(device)
    resources, location = Resources(device=device), resolve(target)
    with single_threaded_blas, ExitStack() as stack:
        folder = stack.enter_context(open_folder(location))
        if base == NO_BASE:
            checkpoint = open_checkpoint(folder, location.file)
        else:
            lazy = LazyBase(resolve(base) if base else None, folder, stack)
            checkpoint = open_checkpoint(folder, location.file, base=lazy.open)
        try:
            yield _load(checkpoint, resources, stack)
        except UnsupportedError as error:
            reason = str(error).rstrip(".")
            raise UnsupportedError(f"{location.name} cannot be analysed: {reason}.") from error
        except (RuntimeError, MemoryError) as error:
            raise _failure(location.name, error) from error


def _load(checkpoint: Checkpoint, resources: Resources, stack: ExitStack) -> "LanguageModel":
    adapter = checkpoint.weights.adapter
    if reason := why_not(checkpoint):
        baseless = adapter and not adapter.base and "--base" not in reason
        raise UnsupportedError(f"{reason}; name it with --base" if baseless else reason)
    base_files = adapter.base.files if adapter and adapter.base else ()
    stack.enter_context(keep_local([*checkpoint.weights.files, *base_files], resources))

    from screener.measure.probe.loading import (
        open_model,  # Seconds to import, so refusals come first.
    )

    try:
        return stack.enter_context(open_model(checkpoint, resources, exact=True, keep=True))
    except ScreenerError:
        raise
    except Exception as error:  # A config can make transformers fail in any way.
        raise _failure("The model", error) from error


def _failure(name: str, error: Exception) -> ProbeFailedError:
    from screener.measure.probe.batches import out_of_memory

    if out_of_memory(error):
        return ProbeFailedError(f"{name} ran out of memory. Choose another --device, or free some.")
    return ProbeFailedError(f"{name} failed with {type(error).__name__}: {error!s:.300}")
