"""A set of slots to draw from uniformly."""

import numpy as np

from asyncrl.episodes.buffer.memory import Allocator
from asyncrl.episodes.chunks import Array


class SlotSet:
    """Members are packed at the front of an array, so a draw costs the same however few they are."""

    def __init__(self, size: int, zeros: Allocator) -> None:
        self._count = 0
        self._members = zeros(np.intp, size)
        self._places = zeros(np.intp, size)

    def __len__(self) -> int:
        return self._count

    def add(self, slots: Array) -> None:
        """The slots must be distinct, and not yet members."""
        start, self._count = self._count, self._count + len(slots)
        self._members[start : self._count] = slots
        self._places[slots] = np.arange(start, self._count)

    def remove(self, slots: Array) -> None:
        """The slots must be distinct members. The last members move into their places."""
        if not len(slots):
            return
        places = self._places[slots]
        self._members[places] = -1
        self._count -= len(slots)
        last = self._members[self._count : self._count + len(slots)]
        moved, holes = last[last >= 0], places[places < self._count]
        self._members[holes], self._places[moved] = moved, holes

    def draw(self, count: int, random: np.random.Generator) -> Array:
        return self._members.take(random.integers(self._count, size=count))
