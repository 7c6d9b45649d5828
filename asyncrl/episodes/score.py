"""What is reported of a finished episode."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from msgspec import Struct


class Score(Struct, gc=False):
    episode_return: float
    length: int
    metrics: dict[str, float]
    """`info/<key>` from its final `info`, `custom/<key>` from callbacks, and `return/<policy>`."""
    env_index: int


def mean_metrics(scores: Iterable[Score]) -> dict[str, float]:
    """The mean of each metric, over the episodes that gave it."""
    values = defaultdict(list)
    for score in scores:
        for key, value in score.metrics.items():
            values[key].append(value)
    return {key: fmean(numbers) for key, numbers in values.items()}
