"""A bounded queue between tasks."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from asyncrl.actors.stopwatch import Stopwatch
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
        self._send_turn, self._receive_turn = asyncio.Lock(), asyncio.Lock()
        self._send_blocked, self._receive_blocked = Stopwatch(), Stopwatch()
        self._high_water = 0.0

    def set_limits(self, **limits: float) -> None:
        """For a channel that is still empty."""
        self._limits |= limits

    async def send(self, item: T, **cost: float) -> None:
        def fits() -> bool:
            return not self._items or all(self._held[key] + cost[key] <= self._limits[key] for key in cost)

        async with self._send_turn:
            await self._wait_until(fits, self._send_blocked)
            self._items.append((item, cost))
            self._account(cost, +1)

    async def receive(self) -> T:
        async with self._receive_turn:
            await self._wait_until(lambda: bool(self._items), self._receive_blocked)
            item, cost = self._items.popleft()
            self._account(cost, -1)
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

    def _account(self, cost: dict[str, float], sign: int) -> None:
        for key, amount in cost.items():
            self._held[key] += sign * amount
        self._high_water = max(self._high_water, self._fill)
        self._changed.set()

    async def _wait_until(self, ready: Callable[[], bool], blocked: Stopwatch) -> None:
        try:
            while not ready():
                blocked.set(True)
                self._changed.clear()
                await self._changed.wait()
        finally:
            blocked.set(False)
