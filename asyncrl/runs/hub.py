"""Where a run's events go, and where all of their consumers get them."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator

from asyncrl.events import EnvEvent, Event, Missed
from asyncrl.runs.repeats import Repeats

_HISTORY = 1024


class EventHub:
    """Emitting never blocks. A subscriber is only a position in one bounded history."""

    def __init__(self) -> None:
        self._history: deque[Event] = deque(maxlen=_HISTORY)
        self._published = 0
        self._repeats = Repeats()
        self._news = asyncio.Event()
        self._closed = False

    def emit(self, event: Event) -> None:
        """Env events are held until the next `flush`, or the next event of another kind."""
        if isinstance(event, EnvEvent):
            self._repeats.add(event)
        else:
            self.flush()
            self._publish(event)

    def flush(self) -> None:
        for event in self._repeats.release():
            self._publish(event)

    def close(self) -> None:
        self.flush()
        self._closed = True
        self._news.set()

    async def batches(self) -> AsyncIterator[list[Event]]:
        """Recent history, then all that is new at each turn, until the hub closes."""
        position = 0
        while position < self._published or not self._closed:
            if position == self._published:
                await self._news.wait()
                continue
            unseen, position = self._published - position, self._published
            missed: list[Event] = [Missed(count=unseen - _HISTORY)] if unseen > _HISTORY else []
            yield missed + list(self._history)[-unseen:]

    def _publish(self, event: Event) -> None:
        self._history.append(event)
        self._published += 1
        self._news.set()
        self._news = asyncio.Event()
