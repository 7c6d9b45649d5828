"""Which episodes `episode_return` is the mean of, and whether that mean shows a target to be met."""

import heapq
import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import count
from statistics import fmean, median

import numpy as np

from asyncrl.episodes.score import Score
from asyncrl.live import SlotStatus

RECENT_EPISODES = 20
REMEMBERED_RETURNS = 100
_FEWEST_WITHOUT_A_RISE = 40
_CLEAR_RISE = 4.5
"""In standard errors. It is high because the test is repeated after every episode."""
_OUTLIER_FACTOR = 10
_LAGGING_SHARE = 0.25
_ENDLESS_STEPS = 20_000


class StartOrder:
    """Passes on finished episodes in the order in which they began, since the first to end are short ones.

    An env's episode begins when its last one ends. It is not waited for if its env is slow or broken, or if
    it seems endless.
    """

    def __init__(self) -> None:
        self._began: OrderedDict[int, int] = OrderedDict()
        """Oldest first."""
        self._clock = count(1)
        self._finished: list[tuple[int, int, int, Score]] = []
        """A heap, by when each began, by its env, and by when it ended."""
        self._not_awaited: set[int] = set()

    def join(self, env_indices: Iterable[int]) -> None:
        """These envs begin their first episodes, together."""
        self._began.update(dict.fromkeys(env_indices, next(self._clock)))

    def leave(self, env_indices: Iterable[int]) -> None:
        for index in env_indices:
            self._began.pop(index, None)

    def ended(self, env_index: int, score: Score | None) -> list[Score]:
        """An episode has ended, with no `score` if it was interrupted. Return those whose turn has come."""
        now = next(self._clock)
        began = self._began.get(env_index, now)
        if env_index in self._began:
            self._began[env_index] = now
            self._began.move_to_end(env_index)
        if score is not None:
            place = now if env_index in self._not_awaited else began
            heapq.heappush(self._finished, (place, env_index, now, score))
        return self._release()

    def review(self, slots: Sequence[SlotStatus]) -> list[Score]:
        """Choose anew which envs are waited for. Return the episodes whose turn has come."""
        by_index = {slot.env_index: slot for slot in slots}
        steps = {index: by_index[index].steps if index in by_index else 0 for index in self._began}
        least_steps = _LAGGING_SHARE * median(steps.values() or [0])
        self._not_awaited = {index for index, taken in steps.items() if taken < least_steps}
        self._not_awaited.update(slot.env_index for slot in slots if _may_not_end(slot))
        return self._release()

    def _release(self) -> list[Score]:
        awaited = (began for index, began in self._began.items() if index not in self._not_awaited)
        oldest, due = next(awaited, math.inf), []
        while self._finished and self._finished[0][0] < oldest:
            due.append(heapq.heappop(self._finished)[-1])
        return due


def meets_target(recent: Sequence[Score], returns: Sequence[float], target: float) -> bool:
    """Whether the last 20 average `target`, and not just by luck.

    Over thousands of episodes, any policy has a lucky 20. So either they are clearly better than those before
    them, as while a policy is learning, or those average the target too. `returns` has both.
    """
    if len(returns) < RECENT_EPISODES or _mean_without_outliers(returns[-RECENT_EPISODES:]) < target:
        return False
    leaves_no_room_for_luck = len({(score.episode_return, score.length) for score in recent}) == 1
    if (leaves_no_room_for_luck or len(returns) >= _FEWEST_WITHOUT_A_RISE) and _mean_without_outliers(
        returns
    ) >= target:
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
    ordered, total = np.sort(returns), len(returns)
    ranks = (ordered.searchsorted(returns, "left") + ordered.searchsorted(returns, "right")) / 2
    error = ranks.std() * math.sqrt((total - RECENT_EPISODES) / (total - 1) / RECENT_EPISODES)
    return float((ranks[-RECENT_EPISODES:].mean() - ranks.mean()) / error) if error else 0.0
