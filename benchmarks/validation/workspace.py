"""Where the study keeps its checkpoints, held-out losses and measurements."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.validation.plan import Lineage, Run

Losses = dict[str, float]
"""Domain → held-out loss in nats per token. It also has the two keys below."""
DISPERSION, INFORMATION = "dispersion", "information"
"""On held-out prose: how far apart the final states lie, and how far apart the predictions do."""


@dataclass(frozen=True)
class Workspace:
    root: Path

    def checkpoint(self, lineage: Lineage, run: Run, step: int) -> Path:
        return self.root / lineage.name / run.name / f"checkpoint-{step}"

    def base(self, lineage: Lineage) -> str:
        """A Hub name, or the folder of a tiny model's last pretraining checkpoint."""
        pretraining = lineage.runs[0]
        return lineage.hub_model or str(
            self.checkpoint(lineage, pretraining, pretraining.saves[-1])
        )

    def is_trained(self, lineage: Lineage, run: Run) -> bool:
        return self._losses_file(lineage, run).exists()

    def so_far(self, lineage: Lineage) -> Lineage:
        return replace(lineage, runs=tuple(r for r in lineage.runs if self.is_trained(lineage, r)))

    def losses(self, lineage: Lineage, run: Run) -> dict[int, Losses]:
        """By step. Step 0 is the base, and is there for a run that starts from one."""
        saved = json.loads(self._losses_file(lineage, run).read_text())
        return {int(step): losses for step, losses in saved.items()}

    def training_losses(self, lineage: Lineage, run: Run) -> dict[int, float]:
        """By step, as the trainer logged them."""
        state = self.checkpoint(lineage, run, run.saves[-1]) / "trainer_state.json"
        log = json.loads(state.read_text())["log_history"]
        return {entry["step"]: entry["loss"] for entry in log if "loss" in entry}

    def finish(self, lineage: Lineage, run: Run, losses: dict[int, Losses]) -> None:
        self._losses_file(lineage, run).write_text(json.dumps(losses))

    def _losses_file(self, lineage: Lineage, run: Run) -> Path:
        return self.root / lineage.name / run.name / "held-out.json"
