"""Noticing the envs that hold up the others in their host."""

import resource
import time
from collections import Counter, defaultdict

NOTABLE_S = 0.5e-3
"""A call that waits on something for this long is slow."""
HEAVY_S = 2e-3
"""So is one that computes for this long."""

_THREADS_WORK_S, _SCHEDULING_S = 0.1e-3, 20e-3
"""An env that computes in threads of its own, as ALE does, also waits while those wait for a core."""
_WARM_UP_CALLS = 1
_FEWEST_CALLS, _LEAST_S, _SHARE_OF_TIME = 4, 0.1, 0.2


class SlowCallDetector:
    """In a host: tells a call that was slow from one that only lost the CPU to another process."""

    def __init__(self) -> None:
        self._seen: Counter[int] = Counter()
        self.begin_tick()

    def begin_tick(self) -> None:
        self._usage, self._since = resource.getrusage(resource.RUSAGE_SELF), time.monotonic()
        self._other_threads_s = sum(self._usage[:2]) - time.thread_time()

    def counts(self, index: int, began: float, ended: float) -> bool:
        """For a call that took over `NOTABLE_S`. An instance's first may be loading something, once."""
        before, earlier_calls_s = self._usage, max(0, began - self._since)
        other_threads_s = self._other_threads_s
        self.begin_tick()
        uses_threads = self._other_threads_s - other_threads_s > _THREADS_WORK_S
        least_wait_s = _SCHEDULING_S if uses_threads else NOTABLE_S
        cpu_s = sum(self._usage[:2]) - sum(before[:2]) - earlier_calls_s
        has_waited = self._usage.ru_nvcsw > before.ru_nvcsw and ended - began - cpu_s > least_wait_s
        if is_slow := has_waited or cpu_s > HEAVY_S:
            self._seen[index] += 1
        return is_slow and self._seen[index] > _WARM_UP_CALLS

    def forget(self, index: int) -> None:
        self._seen.pop(index, None)


class SlowCallTotals:
    """In the runner: adds up one host's slow calls."""

    def __init__(self) -> None:
        self._seconds: defaultdict[int, float] = defaultdict(float)
        self._calls, self._since = 0, 0.0

    def slow_envs(self, slow_s: dict[int, float]) -> list[int]:
        """Note one tick's slow calls. Once they take much of the time, return their envs' indices."""
        if not self._calls:
            self._since = time.monotonic() - sum(slow_s.values())
        self._calls += len(slow_s)
        for index, seconds in slow_s.items():
            self._seconds[index] += seconds
        total_s = sum(self._seconds.values())
        if self._calls < _FEWEST_CALLS or total_s < _LEAST_S:
            return []
        by_index, self._seconds = self._seconds, defaultdict(float)
        self._calls = 0
        if total_s < _SHARE_OF_TIME * (time.monotonic() - self._since):
            return []
        return [index for index, seconds in by_index.items() if seconds >= total_s / len(by_index) / 2]
