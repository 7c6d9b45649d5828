"""Merging repeated env events, so that the log grows with time and not with steps."""

import time
from collections import Counter

from msgspec.structs import replace

from asyncrl.events import EnvEvent, EnvFault

_BURST_LINES = 256
_LINES_PER_S = 4


class Repeats:
    """Holds env events until `release`, which gives one for each sub-env and cause.

    That could still be a line for every slot, every second, for days. So lines come out of a budget that
    refills slowly, and once it is spent, all the sub-envs share one line for each kind of event.
    """

    def __init__(self) -> None:
        self._held: dict[tuple[object, ...], EnvEvent] = {}
        self._counts: dict[tuple[object, ...], Counter[int]] = {}
        self._budget, self._refilled = float(_BURST_LINES), time.monotonic()

    def add(self, event: EnvEvent) -> None:
        kind = (
            event.type,
            event.in_evaluation,
            *((event.kind, event.phase) if isinstance(event, EnvFault) else ()),
        )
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
        now = time.monotonic()
        self._budget, self._refilled = (
            min(_BURST_LINES, self._budget + (now - self._refilled) * _LINES_PER_S),
            now,
        )
        merged = [
            replace(event, count=counts.total(), counts_by_env=dict(counts) if len(counts) > 1 else None)
            for event, counts in zip(self._held.values(), self._counts.values(), strict=True)
        ]
        self._held, self._counts = {}, {}
        return merged
