"""A run's counts of episodes and faults, its recent return, and whether that meets a target."""

import heapq
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from statistics import fmean, median
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from asyncrl.episodes.episode import End, EpisodeResult
from asyncrl.events import EnvFault, EnvRestart, Event, RunnerRestart
from asyncrl.live import SlotStatus

_ERROR_LENGTH = 200
RECENT_EPISODES = 20
KEPT_RETURNS = 100
_FEWEST_WITHOUT_A_RISE = 40
_CLEAR_RISE = 4.5
"""In standard errors. It is high because the test is repeated after every episode."""
_OUTLIER_FACTOR = 10
_LAGGING_SHARE = 0.25
_ENDLESS_STEPS = 20_000


class EpisodeStats:
    """Keeps the counts of the training runners."""

    def __init__(self, counts: "Counts") -> None:
        self.counts = counts
        self._target: float | None = None
        self._frozen = False
        self.order = StartOrder()
        self._slots: defaultdict[int, dict[str, Any]] = defaultdict(Counter)
        self.last_fault: EnvFault | None = None
        self.lost_in_launch = 0

    def set_target(self, target: float | None, on_target: Callable[[], None]) -> None:
        """From now on, call `on_target` whenever the recent return meets `target`."""
        self._target = target
        self._on_target = on_target

    def forget_returns(self) -> None:
        self.counts.recent, self.counts.returns = [], []

    def freeze(self) -> None:
        """Count no more episodes, so that the return stays the one that the run stopped with."""
        self._frozen = True

    def finished(self, slot: int, result: EpisodeResult) -> None:
        if self._frozen:
            return
        self.counts.episodes += 1
        history = self._slots[result.env_index]
        history["episodes"] += 1
        history["episode_return"] = result.episode_return
        self._add_recent(self.order.ended(result.env_index, result))

    def interrupted(self, slot: int, result: EpisodeResult, end: End) -> None:
        self.counts.lost_episodes += 1
        self.lost_in_launch += 1
        self._add_recent(self.order.ended(result.env_index, None))

    def update_awaited(self, slots: list[SlotStatus]) -> None:
        """Call this now and then with the training slots, so that a slow or broken one holds nothing up."""
        self._add_recent(self.order.update_awaited(slots))

    def _add_recent(self, results: list[EpisodeResult]) -> None:
        if not results or self._frozen:
            return
        counts = self.counts
        counts.recent = (counts.recent + results)[-RECENT_EPISODES:]
        counts.returns = (counts.returns + [result.episode_return for result in results])[-KEPT_RETURNS:]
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


class Counts(Struct):
    """The part of `EpisodeStats` that is saved."""

    episodes: int = 0
    lost_episodes: int = 0
    env_faults: int = 0
    env_timeouts: int = 0
    env_restarts: int = 0
    runner_restarts: int = 0
    recent: list[EpisodeResult] = []
    returns: list[float] = []
    """Of `recent`, and of some episodes before those."""

    @property
    def episode_return(self) -> float | None:
        return fmean([result.episode_return for result in self.recent]) if self.recent else None

    @property
    def episode_length(self) -> float | None:
        return fmean([result.length for result in self.recent]) if self.recent else None

    @property
    def fault_rate(self) -> float:
        return self.lost_episodes / max(1, self.episodes + self.lost_episodes)


class StartOrder:
    """Passes on finished episodes in the order in which they began, since the first to end are short ones.

    An env's episode begins when its last one ends. It is not waited for if its env is slow or broken, or if
    it seems endless.
    """

    def __init__(self) -> None:
        self._began: OrderedDict[int, int] = OrderedDict()
        """Oldest first."""
        self._ticks = count(1)
        self._finished: list[tuple[int, int, int, EpisodeResult]] = []
        """A heap, by when each began, by its env, and by when it ended."""
        self._not_awaited: set[int] = set()

    def join(self, env_indices: Iterable[int]) -> None:
        """These envs begin their first episodes, together."""
        self._began.update(dict.fromkeys(env_indices, next(self._ticks)))

    def leave(self, env_indices: Iterable[int]) -> None:
        for index in env_indices:
            self._began.pop(index, None)

    def ended(self, env_index: int, result: EpisodeResult | None) -> list[EpisodeResult]:
        """An episode has ended, with no `result` if it was interrupted. Return those that it releases."""
        now = next(self._ticks)
        began = self._began.get(env_index, now)
        if env_index in self._began:
            self._began[env_index] = now
            self._began.move_to_end(env_index)
        if result is not None:
            position = now if env_index in self._not_awaited else began
            heapq.heappush(self._finished, (position, env_index, now, result))
        return self._release()

    def update_awaited(self, slots: Sequence[SlotStatus]) -> list[EpisodeResult]:
        """Choose anew which envs are waited for. Return the episodes that this releases."""
        by_index = {slot.env_index: slot for slot in slots}
        steps = {index: by_index[index].steps if index in by_index else 0 for index in self._began}
        least_steps = _LAGGING_SHARE * median(steps.values() or [0])
        self._not_awaited = {index for index, taken in steps.items() if taken < least_steps}
        self._not_awaited.update(slot.env_index for slot in slots if _may_not_end(slot))
        return self._release()

    def _release(self) -> list[EpisodeResult]:
        awaited = (began for index, began in self._began.items() if index not in self._not_awaited)
        oldest = next(awaited, math.inf)
        due = []
        while self._finished and self._finished[0][0] < oldest:
            due.append(heapq.heappop(self._finished)[-1])
        return due


def meets_target(recent: Sequence[EpisodeResult], returns: Sequence[float], target: float) -> bool:
    """Whether the last 20 average `target`, and not just by luck.

    Over thousands of episodes, any policy has a lucky 20. So either they are clearly better than those before
    them, as while a policy is learning, or those average the target too. `returns` has both.
    """
    if len(returns) < RECENT_EPISODES or _mean_without_outliers(returns[-RECENT_EPISODES:]) < target:
        return False
    is_constant = len({(result.episode_return, result.length) for result in recent}) == 1
    if (is_constant or len(returns) >= _FEWEST_WITHOUT_A_RISE) and _mean_without_outliers(returns) >= target:
        return True
    return _rise(returns) >= _CLEAR_RISE


def _may_not_end(slot: SlotStatus) -> bool:
    is_broken = slot.state in ("stuck", "blocked", "retired") or (slot.state != "ok" and slot.last_error)
    return bool(is_broken) or slot.episode_steps > _ENDLESS_STEPS


def _mean_without_outliers(returns: Sequence[float]) -> float:
    """One or two huge returns may be glitches, and must not carry the rest."""
    limit = _OUTLIER_FACTOR * sorted(map(abs, returns))[-3]
    return fmean(value for value in returns if value <= limit)


def _rise(returns: Sequence[float]) -> float:
    """How far the last 20 rank above the others, in standard errors (Mann and Whitney, 1947)."""
    ordered = np.sort(returns)
    total = len(returns)
    ranks = (ordered.searchsorted(returns, "left") + ordered.searchsorted(returns, "right")) / 2
    error = ranks.std() * math.sqrt((total - RECENT_EPISODES) / (total - 1) / RECENT_EPISODES)
    return float((ranks[-RECENT_EPISODES:].mean() - ranks.mean()) / error) if error else 0.0
