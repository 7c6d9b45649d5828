"""A run's counts of episodes and faults."""

from collections import Counter, defaultdict
from collections.abc import Callable
from statistics import fmean
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from asyncrl.episodes.episode import End
from asyncrl.episodes.score import Score
from asyncrl.events import EnvFault, EnvRestart, Event, RunnerRestart
from asyncrl.live import SlotStatus
from asyncrl.runs.recent import RECENT_EPISODES, REMEMBERED_RETURNS, StartOrder, meets_target

_ERROR_LENGTH = 200


class Counts(Struct):
    """The part of a tally that is saved."""

    episodes: int = 0
    lost_episodes: int = 0
    env_faults: int = 0
    env_timeouts: int = 0
    env_restarts: int = 0
    runner_restarts: int = 0
    recent: list[Score] = []
    returns: list[float] = []
    """Of `recent`, and of some episodes before those."""

    @property
    def episode_return(self) -> float | None:
        return fmean([score.episode_return for score in self.recent]) if self.recent else None

    @property
    def episode_length(self) -> float | None:
        return fmean([score.length for score in self.recent]) if self.recent else None

    @property
    def fault_rate(self) -> float:
        return self.lost_episodes / max(1, self.episodes + self.lost_episodes)


class Tally:
    """Keeps the counts of the training runners, and calls `on_target` when their return reaches `target`."""

    def __init__(self, counts: Counts, target: float | None, on_target: Callable[[], None]) -> None:
        self.counts = counts
        self._target, self._on_target = target, on_target
        self._frozen = False
        self.order = StartOrder()
        self._slots: defaultdict[int, dict[str, Any]] = defaultdict(Counter)
        self.last_fault: EnvFault | None = None
        self.lost_in_launch = 0

    def forget_returns(self) -> None:
        self.counts.recent, self.counts.returns = [], []

    def freeze(self) -> None:
        """Count no more episodes, so that the return stays the one that the run stopped with."""
        self._frozen = True

    def finished(self, slot: int, score: Score) -> None:
        if self._frozen:
            return
        self.counts.episodes += 1
        history = self._slots[score.env_index]
        history["episodes"] += 1
        history["episode_return"] = score.episode_return
        self._admit(self.order.ended(score.env_index, score))

    def interrupted(self, slot: int, score: Score, end: End) -> None:
        self.counts.lost_episodes += 1
        self.lost_in_launch += 1
        self._admit(self.order.ended(score.env_index, None))

    def review(self, slots: list[SlotStatus]) -> None:
        """Call this now and then with the training slots, so that a slow or broken one holds nothing up."""
        self._admit(self.order.review(slots))

    def _admit(self, scores: list[Score]) -> None:
        if not scores or self._frozen:
            return
        counts = self.counts
        counts.recent = (counts.recent + scores)[-RECENT_EPISODES:]
        counts.returns = (counts.returns + [score.episode_return for score in scores])[-REMEMBERED_RETURNS:]
        if self._target is not None and meets_target(counts.recent, counts.returns, self._target):
            self._on_target()

    def with_history(self, slot: SlotStatus) -> SlotStatus:
        return replace(slot, **self._slots.get(slot.env_index, {}))

    def count(self, event: Event) -> None:
        if isinstance(event, EnvFault):
            self._slots[event.env_index]["timeouts"] += event.kind == "timeout"
            self._slots[event.env_index]["last_error"] = event.message[:_ERROR_LENGTH]
        elif isinstance(event, EnvRestart):
            self._slots[event.env_index]["restarts"] += 1
        match event:
            case EnvFault(in_evaluation=False):
                self.last_fault = event
                self.counts.env_faults += 1
                self.counts.env_timeouts += event.kind == "timeout"
            case EnvRestart(in_evaluation=False):
                self.counts.env_restarts += 1
            case RunnerRestart(in_evaluation=False):
                self.counts.runner_restarts += 1
