"""How tasks hand values to each other and wait for each other, and the time that they spend waiting."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from asyncrl.events import QueueStatistics

T = TypeVar("T")


class Channel(Generic[T]):
    """A first-in, first-out queue that is bounded in several measures at once.

    `Channel(steps=100, size=1e6)` takes `send(item, steps=3, size=512)`. A full channel blocks
    its senders and drops nothing. An item larger than a limit passes alone. Cancelling `send` or
    `receive`, in any way, leaves the channel as it was.
    """

    def __init__(self, **limits: float) -> None:
        self._limits = limits
        self._held = dict.fromkeys(limits, 0.0)
        self._items: deque[tuple[T, dict[str, float]]] = deque()
        self._changed = asyncio.Event()
        self._send_lock, self._receive_lock = asyncio.Lock(), asyncio.Lock()
        self._send_blocked, self._receive_blocked = Stopwatch(), Stopwatch()
        self._high_water = 0.0

    def set_limits(self, **limits: float) -> None:
        """For a channel that is still empty."""
        self._limits |= limits

    async def send(self, item: T, **cost: float) -> None:
        def fits() -> bool:
            return not self._items or all(self._held[key] + cost[key] <= self._limits[key] for key in cost)

        async with self._send_lock:
            await self._wait_until(fits, self._send_blocked)
            self._items.append((item, cost))
            self._add_cost(cost, +1)

    async def receive(self) -> T:
        async with self._receive_lock:
            await self._wait_until(lambda: bool(self._items), self._receive_blocked)
            item, cost = self._items.popleft()
            self._add_cost(cost, -1)
            return item

    def statistics(self) -> QueueStatistics:
        """A snapshot. The times include waits that are still going on."""
        return QueueStatistics(
            fill=self._fill,
            high_water=self._high_water,
            send_blocked_s=self._send_blocked.seconds,
            receive_blocked_s=self._receive_blocked.seconds,
        )

    @property
    def _fill(self) -> float:
        return min(1.0, max(self._held[key] / limit for key, limit in self._limits.items()))

    def _add_cost(self, cost: dict[str, float], sign: int) -> None:
        for key, amount in cost.items():
            self._held[key] += sign * amount
        self._high_water = max(self._high_water, self._fill)
        self._changed.set()

    async def _wait_until(self, ready: Callable[[], bool], blocked: "Stopwatch") -> None:
        try:
            while not ready():
                blocked.set(True)
                self._changed.clear()
                await self._changed.wait()
        finally:
            blocked.set(False)


class Gate:
    """Closed for as long as anybody has a reason to hold it."""

    def __init__(self) -> None:
        self.reasons: set[str] = set()
        self._open = asyncio.Event()
        self._open.set()

    @property
    def closed(self) -> bool:
        return bool(self.reasons)

    def hold(self, reason: str) -> None:
        self.reasons.add(reason)
        self._open.clear()

    def release(self, reason: str) -> None:
        self.reasons.discard(reason)
        if not self.reasons:
            self._open.set()

    async def wait(self) -> None:
        while self.reasons:
            await self._open.wait()


class Latest(Generic[T]):
    """One task publishes values, and any number read the newest. Publishing never blocks."""

    def __init__(self) -> None:
        self.value: T | None = None
        self._published = asyncio.Event()

    def publish(self, value: T) -> None:
        self.value = value
        self._published.set()

    async def get(self) -> T:
        """Return the newest value, waiting for the first one if need be."""
        await self._published.wait()
        assert self.value is not None
        return self.value


class Stopwatch:
    """Adds up the time during which it runs."""

    def __init__(self) -> None:
        self._total_s = 0.0
        self._since: float | None = None

    def set(self, running: bool) -> None:
        if running != (self._since is not None):
            self._total_s = self.seconds
            self._since = time.monotonic() if running else None

    def add(self, seconds: float) -> None:
        self._total_s += seconds

    @property
    def seconds(self) -> float:
        return self._total_s + (0.0 if self._since is None else time.monotonic() - self._since)
