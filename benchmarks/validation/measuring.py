"""Measures the study's checkpoints with screener's own pipeline, once each."""

import pickle
from dataclasses import replace
from functools import cache

from benchmarks.harness import public_model
from benchmarks.validation.plan import Lineage, Run
from benchmarks.validation.workspace import Workspace
from screener.core.depth import Depth
from screener.core.location import Location
from screener.measure.assembly import assemble, with_provenance
from screener.measure.measurement import Measurement, Stage
from screener.measure.measurer import Measurer, current_fingerprint
from screener.measure.recipe import Line, Recipe
from screener.sources.registry import open_folder
from screener.sources.targets import resolve

DEPTHS = (Depth.EMBEDDINGS, Depth.WEIGHTS, Depth.PROBE)
"""Each adds a stage to the one before. Depth ``sample`` estimates the first."""


class Measurements:
    """Kept on disk by content and recipe, so that another policy can be judged in seconds."""

    def __init__(self, workspace: Workspace, measurer: Measurer) -> None:
        self._workspace, self._measurer = workspace, measurer
        self._folder = workspace.root / "measurements"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._measure = cache(self._assemble)

    def of_checkpoint(self, lineage: Lineage, run: Run, step: int, depth: Depth) -> Measurement:
        folder = self._workspace.checkpoint(lineage, run, step)
        base = self._base(lineage) if run.lora else None
        return self._measure(str(folder), depth, base)

    def of_base(self, lineage: Lineage, depth: Depth) -> Measurement:
        return self._measure(self._base(lineage), depth, None)

    def with_line(self, tune: Measurement, lineage: Lineage, domain: str | None) -> Measurement:
        """As a run's last checkpoint is, once the closer look has walked the line from its base."""
        base, recipe = self.of_base(lineage, Depth.PROBE), _recipe(Depth.PROBE)
        line = replace(recipe, line=Line(base.location, base.fingerprint, domain)).only("line")
        stages = self._stages(tune.location, line, self._base(lineage))
        whole = assemble(tune.location, recipe, [*tune.stages, stages[line.stages["line"]]])
        return whole.described_as(tune.description)

    def of_public(self, repo: str, depth: Depth) -> Measurement:
        return self._measure(_downloaded(repo), depth, None)

    def _base(self, lineage: Lineage) -> str:
        base = self._workspace.base(lineage)
        return _downloaded(base) if lineage.hub_model else base

    def _assemble(self, path: str, depth: Depth, base: str | None) -> Measurement:
        location, recipe = resolve(path), _recipe(depth)
        stages = self._stages(location, _recipe(Depth.PROBE), base)
        whole = assemble(location, recipe, [stages[each] for each in recipe.stages.values()])
        with open_folder(location) as folder:
            return with_provenance(whole, folder)

    def _stages(self, location: Location, recipe: Recipe, base: str | None) -> dict[str, Stage]:
        file = self._folder / f"{current_fingerprint(location)}.pickle"
        stages = pickle.loads(file.read_bytes()) if file.exists() else {}
        if not stages.keys() >= set(recipe.stages.values()):
            lender = resolve(base) if base else None
            made = self._measurer.measure(location, recipe, lender, [*stages.values()])
            if made.worth_retrying:
                reason = made.unreadable or made.readings.values["probe_failed"].evidence
                raise SystemExit(f"{location.name} could not be measured: {reason}")
            stages |= {stage.recipe: stage for stage in made.stages}
            file.write_bytes(pickle.dumps(stages))
        return stages


@cache
def _recipe(depth: Depth) -> Recipe:
    return Recipe.load(depth)


@cache
def _downloaded(repo: str) -> str:
    return str(public_model(repo))
