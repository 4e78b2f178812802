"""The trainer_state.json that transformers' Trainer would leave in each of a run's checkpoints."""

from pathlib import Path
from statistics import fmean

from transformers import TrainerState

from benchmarks.validation.plan import Run

_FILE = "trainer_state.json"


class TrainerLog:
    """Logs about sixteen times in a run, and evaluates at each quarter and each save."""

    def __init__(self, run: Run, resumed_from: Path | None) -> None:
        total = (run.trunk or run).saves[-1]
        self._saves = run.saves
        self._losses: list[float] = []
        self._state = (
            TrainerState.load_from_json(str(resumed_from / _FILE))
            if resumed_from
            else TrainerState(
                max_steps=total,
                num_train_epochs=1,
                train_batch_size=run.batch,
                logging_steps=max(1, total // 16),
                eval_steps=max(2, total // 4),
            )
        )

    def add_step(self, step: int, loss: float, gradient_norm: float, rate: float) -> None:
        self._state.global_step, self._state.epoch = step, step / self._state.max_steps
        self._losses.append(loss)
        if step % self._state.logging_steps == 0:
            self._log(loss=fmean(self._losses), grad_norm=gradient_norm, learning_rate=rate)
            self._losses.clear()

    @property
    def wants_evaluation(self) -> bool:
        step = self._state.global_step
        return step % self._state.eval_steps == 0 or step in self._saves

    def add_evaluation(self, loss: float) -> None:
        self._log(eval_loss=loss)

    def save(self, folder: Path) -> None:
        self._state.save_to_json(str(folder / _FILE))

    def _log(self, **values: float) -> None:
        place = {"epoch": self._state.epoch, "step": self._state.global_step}
        self._state.log_history.append(values | place)
