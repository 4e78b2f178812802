"""The exam's metrics: a score from 0 to 1 for each ability."""

from screener.core.depth import Depth
from screener.measure.exam.table import ABILITIES
from screener.measure.metrics.definition import Metric

NO_PICTURES = "the model takes no pictures"
OPENINGS = "openings"
"""The vector that holds the likeliest first tokens of a chat model's answers, with their shares."""

EXAM_SCORE = "exam_score"

METRICS = (
    *(
        Metric(each.metric, Depth.PROBE, each.meaning, "higher", each.version, title=each.title)
        for each in ABILITIES.values()
    ),
    Metric(
        EXAM_SCORE,
        Depth.PROBE,
        "the mean score in prose, code, other languages, knowledge, arithmetic and recall",
        "higher",
    ),
)
NAMES = frozenset(each.metric for each in ABILITIES.values())
