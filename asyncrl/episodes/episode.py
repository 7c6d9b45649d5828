"""Episodes as users see them, and their results."""

from collections import defaultdict
from collections.abc import Iterable
from enum import StrEnum
from statistics import fmean
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray


class End(StrEnum):
    """Why an episode ended. Only `TERMINATED` stops bootstrapping."""

    TERMINATED = "terminated"
    TRUNCATED = "truncated"
    CRASHED = "crashed"
    TIMED_OUT = "timed_out"
    ABANDONED = "abandoned"

    @property
    def code(self) -> int:
        """The number that stands for this end in arrays and on the wire."""
        return END_BY_CODE.index(self)


END_BY_CODE: tuple[End | None, ...] = (None, *End)
OPEN = 0


class Episode(Struct, kw_only=True, eq=False):
    """T consecutive steps of one episode, with their T + 1 observations.

    `observations` and `actions` are arrays with time first. For a Dict or Tuple space, they are a
    dict or tuple of such arrays. Both are exactly what the env gave and got.
    """

    id: int
    """The same for every part of one episode."""
    observations: Any
    actions: Any
    rewards: NDArray[np.float64]
    end: End | None = None
    """None while the episode goes on."""
    start: int = 0
    """How many steps of the episode came before this part."""
    env_index: int = 0
    in_evaluation: bool = False
    metrics: dict[str, float] = {}
    """For callbacks to fill. The mean of each is reported as `custom/<key>`."""
    trajectories: "list[Episode]" = []
    """In a multi-agent env: one for each time that an agent joins. The episode then has only `rewards`."""
    agent: str | None = None
    """Whose trajectory this is."""
    policy: str | None = None

    @classmethod
    def empty(cls, id: int, env_index: int) -> "Episode":
        return cls(id=id, observations=None, actions=None, rewards=np.zeros(0), env_index=env_index)

    def __len__(self) -> int:
        return len(self.rewards)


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

    def is_at_least(self, other: "EvaluationRank") -> bool:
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
