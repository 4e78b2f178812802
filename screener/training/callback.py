"""Screens each checkpoint that a Trainer saves."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Unpack

import torch
from transformers import (
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from screener.core.errors import ScreenerError
from screener.core.settings import Settings
from screener.core.verdicts import Severity, Verdict
from screener.judge.judgement import Result
from screener.measure.metrics import integrity
from screener.screening.one_off import OneOff, open_one_off

log = logging.getLogger(__name__)

# Nearly always zero, so each would be an empty chart. The verdict speaks for them.
_FAULT_COUNTS = {metric.name for metric in integrity.METRICS}
_VERDICT_LEVELS = {Verdict.OK: 0, Verdict.WARNING: 1, Verdict.CRITICAL: 2, Verdict.UNREADABLE: 3}


class ScreenerCallback(TrainerCallback):
    """Logs each save's metrics to the trainer's trackers, and can stop the run on a critical one.

    Use ``trainer.add_callback(ScreenerCallback(trainer))``. The options are those of
    ``screener.screen``. A failure to screen is logged, and never ends the run.
    """

    def __init__(
        self, trainer: Trainer, *, stop_on_critical: bool = False, **settings: Unpack[Settings]
    ) -> None:
        self.results: list[Result] = []
        """One for each save so far, on the process that saves."""
        self._trainer = trainer
        self._stop_on_critical = stop_on_critical
        self._settings = settings
        self._loaded_from = _loaded_from(trainer.model)
        self._screener: OneOff | None = None
        self._cleanup = ExitStack()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        """A mistake in the options is raised here, before any training is spent."""
        self._cleanup.close()
        if state.is_world_process_zero:
            one_off = open_one_off(self._settings, default_base=self._loaded_from)
            self._screener = self._cleanup.enter_context(one_off)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        folder = Path(args.output_dir or "") / f"checkpoint-{state.global_step}"
        result = self._screen(self._screener, folder) if self._screener else None
        if self._stop_on_critical:
            critical = [result is not None and result.verdict is Verdict.CRITICAL]
            # Every rank must stop at the same step, or the others would wait for ever.
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                torch.distributed.broadcast_object_list(critical, src=0)
            control.should_training_stop |= critical[0]

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._cleanup.close()

    def _screen(self, screener: OneOff, folder: Path) -> Result | None:
        try:
            result = screener.screen_targets([str(folder)])[-1]
        except Exception as error:  # Not even a bug of ours may cost the user a run.
            unexpected = not isinstance(error, ScreenerError)
            log.warning("%s was not screened: %s", folder, error, exc_info=unexpected)
            return None
        self.results.append(result)
        for finding in result.findings:
            if finding.severity is not Severity.NOTICE:
                log.warning(
                    "%s: %s, %s: %s", folder, finding.severity, finding.rule, finding.message
                )
        values = result.measurement.readings.values
        metrics = {f"screener/{n}": r.value for n, r in values.items() if n not in _FAULT_COUNTS}
        self._trainer.log(metrics | {"screener/verdict": _VERDICT_LEVELS[result.verdict]})
        return result


def _loaded_from(model: Any) -> str | None:
    """A model that was built from another's config bears its name, but has none of its weights."""
    # from_pretrained marks each parameter that it loads. Sharding replaces them, so ask early.
    loaded = any(getattr(p, "_is_hf_initialized", False) for p in model.parameters())
    return (getattr(model, "name_or_path", None) or None) if loaded else None
