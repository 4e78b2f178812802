"""Metrics that the trainer logged. They describe a run, and are no part of a save's content."""

from typing import Literal

from screener.core.depth import Depth
from screener.measure.metrics.definition import Metric


def _logged(
    name: str, meaning: str, better: Literal["lower", "higher"] | None = None, title: str = ""
) -> Metric:
    return Metric(f"trainer_{name}", Depth.SAMPLE, meaning, better, logged=True, title=title)


METRICS = (
    _logged("loss", "the loss that the trainer logged on its batches", "lower", "training loss"),
    _logged("first_loss", "the training loss as the run began"),
    _logged(
        "grad_norm",
        "the size of the gradient that the trainer logged. A spike may mean trouble",
        title="gradient norm",
    ),
    _logged("entropy", "how unsure the model was in training, in nats", title="training entropy"),
    _logged("first_entropy", "the training entropy as the run began"),
    _logged("reward", "the mean reward that the trainer logged", "higher", "training reward"),
    _logged("kl", "how far the policy has moved from its reference model", "lower", "KL"),
    _logged(
        "clipped_share",
        "the share of rollouts that reached the length limit",
        "lower",
        "rollouts cut off",
    ),
    _logged("first_clipped_share", "the share of rollouts that were cut off as the run began"),
    _logged(
        "margin", "the chosen answers' reward less the rejected ones'", "higher", "reward margin"
    ),
    _logged(
        "chosen_reward", "the chosen answers' reward, which starts at 0", "higher", "chosen reward"
    ),
    _logged(
        "chosen_logp", "how likely a chosen answer is, as a log", "higher", "chosen log-probability"
    ),
    _logged("first_chosen_logp", "the log-probability of a chosen answer as the run began"),
    _logged("eval_loss", "the loss on the trainer's own evaluation set", "lower", "held-out loss"),
    _logged(
        "eval_reward", "the reward on the trainer's evaluation set", "higher", "held-out reward"
    ),
    _logged("first_eval_loss", "the first held-out loss in the log"),
    _logged("best_eval_loss", "the lowest held-out loss in the log"),
    _logged("last_eval_loss", "the latest held-out loss, even if it is of an earlier step"),
    _logged("gain", "the share by which the logged loss or reward has clearly improved", "higher"),
    _logged("rise", "the share by which the logged loss has clearly been lower before", "lower"),
    _logged("eval_age", "the share of the steps so far that came after the last evaluation"),
)
NAMES = frozenset(metric.name for metric in METRICS)
