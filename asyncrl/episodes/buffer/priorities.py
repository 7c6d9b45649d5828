"""Sampling indices in proportion to their priorities."""

import numpy as np

from asyncrl.episodes.buffer.stores import Allocator
from asyncrl.episodes.chunks import Array

# Within these, every step can be sampled, and no sum overflows.
_LOWEST, _HIGHEST = 1e-8, 1e30
_MAX_PENDING = 16


class Priorities:
    """A sum tree: node 1 is the root, and the children of node i are 2i and 2i + 1."""

    def __init__(self, size: int, exponent: float, zeros: Allocator) -> None:
        self.values = zeros(np.float32, size)
        self.highest = 1.0
        """The highest so far. New steps get it, so that each is likely to be sampled soon."""
        self._exponent = exponent
        self._depth = (size - 1).bit_length()
        self._first_leaf = 1 << self._depth
        self._sums = zeros(np.float64, 2 * self._first_leaf)
        self._pending: list[Array] = []

    def add(self, indices: Array) -> None:
        self.set(indices, np.array(self.highest))

    def set(self, indices: Array, priorities: Array) -> None:
        priorities = np.abs(priorities, dtype=float).clip(_LOWEST, _HIGHEST)
        self.values[indices] = priorities
        self.highest = float(priorities.max(initial=self.highest))
        self._set_leaves(indices, self.values[indices].astype(float) ** self._exponent)

    def remove(self, indices: Array) -> None:
        self._set_leaves(indices, 0.0)

    def sample(self, count: int, random: np.random.Generator) -> tuple[Array, Array]:
        """Independent samples, and numbers proportional to the chance of each."""
        self._update_sums()
        targets = random.random(count) * self._sums[1]
        nodes = np.ones(count, np.intp)
        for _ in range(self._depth):
            nodes <<= 1
            left = self._sums.take(nodes)
            go_right = targets >= left
            targets -= left * go_right
            nodes += go_right
        indices, masses = nodes - self._first_leaf, self._sums.take(nodes)
        if len(missed := np.flatnonzero(masses == 0)):  # rounding can lead to an empty leaf
            indices[missed], masses[missed] = self.sample(len(missed), random)
        return indices, masses

    def _set_leaves(self, indices: Array, masses: Array | float) -> None:
        leaves = indices + self._first_leaf
        self._sums[leaves] = masses
        # Updating the sums costs much the same for few leaves as for many, so it is put off.
        self._pending.append(leaves)
        if len(self._pending) >= _MAX_PENDING:
            self._update_sums()

    def _update_sums(self) -> None:
        if not self._pending:
            return
        nodes, sums = np.concatenate(self._pending), self._sums
        self._pending.clear()
        for level in reversed(range(self._depth)):
            first = 1 << level
            if first <= len(nodes):
                children = sums[2 * first : 4 * first]
                sums[first : 2 * first] = children[::2] + children[1::2]
            else:
                nodes >>= 1
                sums[nodes] = sums.take(2 * nodes) + sums.take(2 * nodes + 1)
