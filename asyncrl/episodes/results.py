"""What is reported of a finished episode, and of an evaluation's episodes together."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from msgspec import Struct


class EpisodeResult(Struct, gc=False):
    episode_return: float
    length: int
    metrics: dict[str, float]
    """`info/<key>` from its final `info`, `custom/<key>` from callbacks, and `return/<policy>`."""
    env_index: int


class EvaluationRank(Struct, frozen=True):
    """How a complete evaluation ranks."""

    mean: float
    mean_of_first_attempts: float
    has_crashed: bool

    def matches(self, other: "EvaluationRank") -> bool:
        """Whether it is at least as good. Against a policy that never crashed, retries do not count."""
        if self.has_crashed != other.has_crashed:
            return self.mean_of_first_attempts >= other.mean_of_first_attempts
        return self.mean >= other.mean


def mean_metrics(results: Iterable[EpisodeResult]) -> dict[str, float]:
    """The mean of each metric, over the episodes that gave it."""
    values = defaultdict(list)
    for result in results:
        for key, value in result.metrics.items():
            values[key].append(value)
    return {key: fmean(numbers) for key, numbers in values.items()}
