"""Metrics that the trainer logged. They describe a run, and are no part of a save's content."""

from typing import Literal

from screener.core.depth import Depth
from screener.measure.metrics.definition import Metric


def _logged(name: str, meaning: str, better: Literal["lower", "higher"] | None = None) -> Metric:
    return Metric(name, Depth.SAMPLE, meaning, better, logged=True)


METRICS = (
    _logged("trainer_loss", "the trainer's training loss", "lower"),
    _logged("trainer_first_loss", "the trainer's training loss as the run began"),
    _logged("trainer_grad_norm", "the trainer's gradient norm"),
    _logged("trainer_entropy", "the trainer's entropy, in nats a token"),
    _logged("trainer_first_entropy", "the trainer's entropy as the run began"),
    _logged("trainer_reward", "the trainer's mean reward", "higher"),
    _logged("trainer_kl", "the trainer's KL from the reference model", "lower"),
    _logged("trainer_clipped_share", "share of rollouts cut off at the length limit", "lower"),
    _logged("trainer_first_clipped_share", "share of rollouts cut off as the run began"),
    _logged("trainer_margin", "reward of chosen answers less that of rejected ones", "higher"),
    _logged("trainer_chosen_reward", "reward of chosen answers; 0 at the start", "higher"),
    _logged("trainer_chosen_logp", "log-probability of a chosen answer", "higher"),
    _logged("trainer_first_chosen_logp", "log-probability of a chosen answer as the run began"),
    _logged("trainer_eval_loss", "the trainer's held-out loss", "lower"),
    _logged("trainer_eval_reward", "the trainer's held-out reward", "higher"),
    _logged("trainer_first_eval_loss", "the first held-out loss in the log"),
    _logged("trainer_best_eval_loss", "the lowest held-out loss in the log"),
    _logged("trainer_last_eval_loss", "the latest held-out loss, even if of an earlier step"),
    _logged("trainer_gain", "share by which its loss or reward has surely improved", "higher"),
    _logged("trainer_rise", "share by which its loss has surely been lower before", "lower"),
    _logged("trainer_eval_age", "share of the steps so far that came after the last evaluation"),
)
NAMES = frozenset(metric.name for metric in METRICS)
