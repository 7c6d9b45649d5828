"""The noise that a policy explores with, which each env may keep for several steps."""

from collections.abc import Callable

import numpy as np

from asyncrl.episodes.chunks import Array, Columns, take


class Noise:
    """New noise at each step cancels out, and takes a system with inertia nowhere.

    So it is kept for k steps, with a chance in proportion to 1 / k^2 (Dabney et al., 2021).
    """

    def __init__(self, random: np.random.Generator, most_steps: int = 1) -> None:
        self._random = random
        chances = np.arange(1, most_steps + 1) ** -2.0
        self._cumulative = chances.cumsum()[:-1] / chances.sum()
        self._kept: Columns = {}
        self._steps_left = np.zeros(0, np.intp)

    def next(self, slots: Array, new_noise: Callable[[int, np.random.Generator], Columns]) -> Columns:
        """A row for each slot."""
        new = new_noise(len(slots), self._random)
        if not len(self._cumulative):
            return new
        if new.keys() != self._kept.keys() or slots.max() >= len(self._steps_left):
            self._steps_left = np.zeros(max(slots.max() + 1, len(self._steps_left)), np.intp)
            self._kept = new_noise(len(self._steps_left), self._random)
        steps_left = self._steps_left[slots]
        is_due = steps_left == 0
        due = slots[is_due]
        for name, column in new.items():
            self._kept[name][due] = column[: len(due)]
        self._steps_left[slots] = steps_left - 1
        self._steps_left[due] = self._cumulative.searchsorted(self._random.random(len(due)))
        return take(self._kept, slots)
