"""Logs to Weights & Biases, in a run of screener's own in the trainer's project."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

from screener.alerts.receivers.tracker import PREFIX, SUMMARY, VERDICT, Tracker
from screener.core.errors import UsageError
from screener.db.alerts.outbox import Curve

# A job's script may set these for the trainer. With them, screener would write into its run.
_THE_TRAINERS = ("RUN_ID", "SWEEP_", "LAUNCH", "RESUME", "FORK_FROM", "SERVICE", "CONFIG_PATHS")
_STEP = f"{PREFIX}step"
_TRAINER_STEP = "train/global_step"  # The x axis of transformers' and TRL's charts.
_REQUESTS_IN_A_CALL = 6
_DELETED = "previously created and deleted"


class WandB(Tracker):
    name, title = "wandb", "Weights & Biases"
    advice = "Check the network, WANDB_API_KEY and the project."

    def _prepare(self) -> None:
        self._deleted = Counter[str]()
        for name in list(os.environ):
            if name.startswith(tuple(f"WANDB_{ending}" for ending in _THE_TRAINERS)):
                del os.environ[name]
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")
        import wandb

        # Or it would ask for a key at the terminal, from a thread.
        with _session():
            online = wandb.setup().settings.mode in ("online", "shared")
            is_ready = not online or wandb.login(prompt=False, verify=False)
        if not is_ready:
            raise UsageError(
                "Weights & Biases needs a key. Set WANDB_API_KEY, run `wandb login`, "
                "or set WANDB_MODE=offline."
            )

    def _write(self, curve: Curve, judged_at: datetime) -> None:
        """W&B never takes a deleted run's id again, so the curve goes on under the next."""
        try:
            self._log(curve)
        except Exception as error:
            if _DELETED not in str(error):
                raise
            self._deleted[curve.id] += 1  # The client takes a minute to give up on each.
            self._log(curve)

    def _log(self, curve: Curve) -> None:
        """Only finishing a run says that its points have arrived, so each batch resumes it."""
        import wandb

        entity, _, project = curve.place.rpartition("/")
        deleted = self._deleted[curve.id]
        settings = wandb.Settings(
            init_timeout=_REQUESTS_IN_A_CALL * self._deadline,
            finish_timeout=_REQUESTS_IN_A_CALL * self._deadline,
            finish_timeout_raises=True,
            console="off",
            disable_git=True,
            save_code=False,
            sagemaker_disable=True,  # It would take the training job's id.
            symlink=False,  # wandb/latest-run stays the trainer's.
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        with (
            _session(),
            wandb.init(
                entity or None,
                project,
                id=f"screener-{curve.id}{f'-{deleted + 1}' if deleted else ''}",
                name=f"{curve.name} (screener)",
                job_type="screener",
                resume="allow",
                reinit="create_new",
                settings=settings,
            ) as run,
        ):
            # W&B's own step only goes forward, and verdicts are revised and runs rolled back.
            run.define_metric(f"{PREFIX}*", step_metric=_STEP)
            for point in curve.points:
                values = {PREFIX + metric: value for metric, value in point.metrics.items()}
                steps = dict.fromkeys((_STEP, _TRAINER_STEP), point.step)
                run.log({**values, **steps, VERDICT: point.verdict.level, SUMMARY: point.summary})


@contextmanager
def _session() -> Iterator[None]:
    """End the client's helper process afterwards, so that a failure cannot affect the next try."""
    import wandb

    try:
        yield
    finally:
        wandb.teardown()
