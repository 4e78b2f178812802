"""Measures the study's checkpoints with screener's own pipeline, once each at each depth."""

import pickle
from functools import cache

from benchmarks.harness import public_model
from benchmarks.validation.plan import Lineage, Run
from benchmarks.validation.workspace import Workspace
from screener.core.depth import Depth
from screener.core.location import Location
from screener.measure.measurement import Measurement
from screener.measure.measurer import Measurer, current_fingerprint
from screener.measure.recipe import Recipe
from screener.sources.targets import resolve


class Measurements:
    """Kept on disk by content and recipe, so that another policy can be judged in seconds."""

    def __init__(self, workspace: Workspace, measurer: Measurer) -> None:
        self._workspace, self._measurer = workspace, measurer
        self._recipes = {depth: Recipe.load(depth) for depth in Depth}
        self._folder = workspace.root / "measurements"
        self._folder.mkdir(parents=True, exist_ok=True)

    def of_checkpoint(self, lineage: Lineage, run: Run, step: int, depth: Depth) -> Measurement:
        location = resolve(str(self._workspace.checkpoint(lineage, run, step)))
        return self._measure(location, depth, self._base(lineage) if run.lora else None)

    def of_base(self, lineage: Lineage, depth: Depth) -> Measurement:
        return self._measure(self._base(lineage), depth)

    def of_public(self, repo: str, depth: Depth) -> Measurement:
        return self._measure(_downloaded(repo), depth)

    def _base(self, lineage: Lineage) -> Location:
        base = self._workspace.base(lineage)
        return _downloaded(base) if lineage.hub_model else resolve(base)

    def _measure(
        self, location: Location, depth: Depth, base: Location | None = None
    ) -> Measurement:
        recipe = self._recipes[depth]
        name = f"{depth}-{recipe.digest}-{current_fingerprint(location)}"
        file = self._folder / f"{name}.pickle"
        if file.exists():
            return pickle.loads(file.read_bytes())
        measurement = self._measurer.measure(location, recipe, base)
        if measurement.worth_retrying:
            reason = measurement.unreadable or measurement.readings.values["probe_failed"].evidence
            raise SystemExit(f"{location.name} could not be measured: {reason}")
        file.write_bytes(pickle.dumps(measurement))
        return measurement


@cache
def _downloaded(repo: str) -> Location:
    return resolve(str(public_model(repo)))
