"""What is reported of a finished episode."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from msgspec import Struct


class Score(Struct, gc=False):
    episode_return: float
    length: int
    info: dict[str, float]
    """The numbers in its final `info`."""
    env_index: int


def mean_infos(scores: Iterable[Score]) -> dict[str, float]:
    """The mean of each entry, as `info/<key>`, over the episodes that gave it."""
    values = defaultdict(list)
    for score in scores:
        for key, value in score.info.items():
            values[f"info/{key}"].append(value)
    return {key: fmean(numbers) for key, numbers in values.items()}
