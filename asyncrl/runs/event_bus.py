"""Where a run's events go, and where all of their consumers get them."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import AsyncIterator

from msgspec.structs import replace

from asyncrl.events import EnvEvent, EnvFault, Event, Missed

_HISTORY = 1024
_FLUSH_S = 1.0
_BURST_LINES = 256
_LINES_PER_S = 4


class EventBus:
    """Emitting never blocks. A subscriber is only a position in one bounded history."""

    def __init__(self) -> None:
        self._history: deque[Event] = deque(maxlen=_HISTORY)
        self._published = 0
        self._coalescer = EventCoalescer()
        self._changed = asyncio.Event()
        self._flush_timer: asyncio.TimerHandle | None = None
        self._closed = False

    def emit(self, event: Event) -> None:
        """Env events are held for up to a second, or until the next event of another kind."""
        if isinstance(event, EnvEvent):
            self._coalescer.add(event)
            if self._flush_timer is None:
                self._flush_timer = asyncio.get_running_loop().call_later(_FLUSH_S, self._flush)
        else:
            self._flush()
            self._publish(event)

    def close(self) -> None:
        self._flush()
        self._closed = True
        self._changed.set()

    async def batches(self) -> AsyncIterator[list[Event]]:
        """Recent history, then all that is new each time, until the bus closes."""
        position = 0
        while position < self._published or not self._closed:
            if position == self._published:
                await self._changed.wait()
                continue
            unseen = self._published - position
            position = self._published
            missed: list[Event] = [Missed(count=unseen - _HISTORY)] if unseen > _HISTORY else []
            yield missed + list(self._history)[-unseen:]

    def _flush(self) -> None:
        if self._flush_timer is not None:
            self._flush_timer.cancel()
            self._flush_timer = None
        for event in self._coalescer.release():
            self._publish(event)

    def _publish(self, event: Event) -> None:
        self._history.append(event)
        self._published += 1
        self._changed.set()
        self._changed = asyncio.Event()


class EventCoalescer:
    """Holds env events until `release`, which gives one for each sub-env and cause.

    That could still be a line for every slot, every second, for days. So lines come out of a budget that
    refills slowly, and once it is spent, all the sub-envs share one line for each kind of event.
    """

    def __init__(self) -> None:
        self._held: dict[tuple[object, ...], EnvEvent] = {}
        self._counts: dict[tuple[object, ...], Counter[int]] = {}
        self._budget = float(_BURST_LINES)
        self._refilled = time.monotonic()

    def add(self, event: EnvEvent) -> None:
        if not self._held:
            now = time.monotonic()
            self._budget = min(_BURST_LINES, self._budget + (now - self._refilled) * _LINES_PER_S)
            self._refilled = now
        fault = (event.kind, event.phase) if isinstance(event, EnvFault) else ()
        kind = (event.type, event.in_evaluation, *fault)
        key = (*kind, event.env_index, getattr(event, "message", None))
        if key not in self._held:
            if self._budget >= 1:
                self._budget -= 1
            else:
                key = kind
        self._held.setdefault(key, event)
        self._counts.setdefault(key, Counter())[event.env_index] += 1

    def release(self) -> list[EnvEvent]:
        """The merged events, in the order of their first occurrences, whose details they carry."""
        merged = [
            replace(event, count=counts.total(), counts_by_env=dict(counts) if len(counts) > 1 else None)
            for event, counts in zip(self._held.values(), self._counts.values(), strict=True)
        ]
        self._held, self._counts = {}, {}
        return merged
