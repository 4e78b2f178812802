"""Puts a measurement together from its stages, whether they were just taken or were stored."""

from collections.abc import Sequence
from dataclasses import replace

from screener.checkpoints.ancestry import nearest_cached
from screener.checkpoints.hyperparameters import read_hyperparameters
from screener.checkpoints.provenance import CacheSearch, declared_base, read_progress
from screener.core.location import Location
from screener.measure.measurement import Measurement, Signature, Stage
from screener.measure.readings import Readings
from screener.measure.recipe import Recipe
from screener.sources.files import Folder


def assemble(location: Location, recipe: Recipe, stages: Sequence[Stage]) -> Measurement:
    """The stages come shallowest first. Each metric of the recipe gets a value or a reason."""
    readings, signature, first = Readings(), Signature(), stages[0]
    for stage in stages:
        readings.merge(stage.readings)
        signature |= stage.signature
    depth = stages[-1].depth
    for metric in recipe.measured_metrics:
        tried = depth.reaches(metric.depth)
        why = "does not apply to this checkpoint" if tried else f"needs depth {metric.depth}"
        readings.skip([metric.name], why)
    return Measurement(
        _with_step(location, first.step),
        first.fingerprint,
        recipe.digest,
        depth,
        readings,
        first.description,
        signature,
        first.saved_at,
        bytes_read=sum(stage.bytes_read for stage in stages if stage.place == location.key),
        borrowed=first.borrowed,
        stages=tuple(stages),
    )


def with_provenance(
    measurement: Measurement, folder: Folder, search_cache: CacheSearch = nearest_cached
) -> Measurement:
    """Adds what the model card and the trainer's state say, which is no part of the content."""
    progress = read_progress(folder)
    description = replace(
        measurement.description,
        declared_base=declared_base(folder, search_cache),
        finished=progress.finished,
        logged={name: logged._asdict() for name, logged in progress.logged.items()},
        hyperparameters=read_hyperparameters(folder),
    )
    location = _with_step(measurement.location, progress.step)
    return replace(measurement, location=location).described_as(description)


def unreadable(location: Location, fingerprint: str, recipe: Recipe, reason: str) -> Measurement:
    readings = Readings()
    readings.skip(
        (metric.name for metric in recipe.measured_metrics), "the checkpoint is unreadable"
    )
    return Measurement(
        location, fingerprint, recipe.digest, recipe.depth, readings, unreadable=reason
    )


def _with_step(location: Location, step: int | None) -> Location:
    return location if location.step is not None else replace(location, step=step)
