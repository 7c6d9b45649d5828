"""A run's counts of episodes and faults."""

from collections import deque
from collections.abc import Callable
from statistics import fmean

from asyncrl.events import EnvFault, EnvRestart, Event, RunnerRestart

RECENT_EPISODES = 20


class Tally:
    def __init__(self, on_episodes: Callable[[], None] = lambda: None) -> None:
        self.episodes = self.lost_episodes = 0
        self.env_faults = self.env_timeouts = self.env_restarts = self.runner_restarts = 0
        self._returns: deque[float] = deque(maxlen=RECENT_EPISODES)
        self._lengths: deque[int] = deque(maxlen=RECENT_EPISODES)
        self._on_episodes = on_episodes

    @property
    def episode_return(self) -> float | None:
        return fmean(self._returns) if self._returns else None

    @property
    def episode_length(self) -> float | None:
        return fmean(self._lengths) if self._lengths else None

    @property
    def fault_rate(self) -> float:
        return self.lost_episodes / max(1, self.episodes + self.lost_episodes)

    def finished(self, returns: list[float], lengths: list[int]) -> None:
        self.episodes += len(returns)
        self._returns.extend(returns)
        self._lengths.extend(lengths)
        self._on_episodes()

    def interrupted(self, episodes: int) -> None:
        self.lost_episodes += episodes

    def count(self, event: Event) -> None:
        match event:
            case EnvFault(in_evaluation=False):
                self.env_faults += 1
                self.env_timeouts += event.kind == "timeout"
            case EnvRestart(in_evaluation=False):
                self.env_restarts += 1
            case RunnerRestart():
                self.runner_restarts += 1
