"""Drawing slots in proportion to their priorities."""

import numpy as np

from asyncrl.episodes.buffer.stores import Allocator
from asyncrl.episodes.chunks import Array

# Within these, every step can be drawn, and no sum overflows.
_LOWEST, _HIGHEST = 1e-8, 1e30
_MOST_PENDING = 16


class Priorities:
    """A sum tree: node 1 is the root, and the children of node i are 2i and 2i + 1."""

    def __init__(self, size: int, exponent: float, zeros: Allocator) -> None:
        self.values = zeros(np.float32, size)
        self.highest = 1.0
        """The highest so far. New steps get it, so that each is likely to be drawn soon."""
        self._exponent = exponent
        self._depth = (size - 1).bit_length()
        self._first_leaf = 1 << self._depth
        self._sums = zeros(np.float64, 2 * self._first_leaf)
        self._pending: list[Array] = []

    def add(self, slots: Array) -> None:
        self.set(slots, np.array(self.highest))

    def set(self, slots: Array, priorities: Array) -> None:
        priorities = np.abs(priorities, dtype=float).clip(_LOWEST, _HIGHEST)
        self.values[slots] = priorities
        self.highest = float(priorities.max(initial=self.highest))
        self._set_leaves(slots, self.values[slots].astype(float) ** self._exponent)

    def remove(self, slots: Array) -> None:
        self._set_leaves(slots, 0.0)

    def draw(self, count: int, random: np.random.Generator) -> tuple[Array, Array]:
        """Independent draws, and numbers proportional to the chance of each."""
        self._update_sums()
        targets, nodes = random.random(count) * self._sums[1], np.ones(count, np.intp)
        for _ in range(self._depth):
            nodes <<= 1
            left = self._sums.take(nodes)
            go_right = targets >= left
            targets -= left * go_right
            nodes += go_right
        slots, masses = nodes - self._first_leaf, self._sums.take(nodes)
        if len(missed := np.flatnonzero(masses == 0)):  # rounding can lead to an empty leaf
            slots[missed], masses[missed] = self.draw(len(missed), random)
        return slots, masses

    def _set_leaves(self, slots: Array, masses: Array | float) -> None:
        leaves = slots + self._first_leaf
        self._sums[leaves] = masses
        # A climb costs much the same for few leaves as for many, so several changes share one.
        self._pending.append(leaves)
        if len(self._pending) >= _MOST_PENDING:
            self._update_sums()

    def _update_sums(self) -> None:
        if not self._pending:
            return
        nodes, sums = np.concatenate(self._pending), self._sums
        self._pending.clear()
        for level in reversed(range(self._depth)):
            width = 1 << level
            if width <= len(nodes):
                sums[width : 2 * width] = (
                    sums[2 * width : 4 * width : 2] + sums[2 * width + 1 : 4 * width : 2]
                )
            else:
                nodes >>= 1
                sums[nodes] = sums.take(2 * nodes) + sums.take(2 * nodes + 1)
