"""The replay buffer, as users see it."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from asyncrl.episodes.buffer.archive import load_ring, save_ring
from asyncrl.episodes.buffer.ring import Layout, Ring, build_ring
from asyncrl.episodes.buffer.samples import (
    Sequences,
    Transitions,
    gather_episode,
    gather_sequences,
    gather_transitions,
)
from asyncrl.episodes.buffer.stacks import find_stack_axes
from asyncrl.episodes.chunks import Array, Chunks
from asyncrl.episodes.episode import Episode
from asyncrl.episodes.intake import Schema, to_chunks
from asyncrl.errors import ConfigError


class EpisodesBuffer:
    """The newest `capacity + 1` observations of any number of episodes, and the steps between them.

    With a `priority_exponent` above 0, steps are drawn in proportion to their priorities to that power.
    The first steps added fix the shapes, dtypes and nesting. Use it from one thread at a time.
    """

    def __init__(
        self,
        capacity: int,
        *,
        seed: int | np.random.SeedSequence | None = None,
        priority_exponent: float = 0.0,
    ) -> None:
        _check_counts(capacity=capacity)
        _check_fractions(priority_exponent=priority_exponent)
        self.capacity, self.priority_exponent = int(capacity), priority_exponent
        self._random = np.random.default_rng(seed)
        self._ring: Ring | None = None

    def __len__(self) -> int:
        """The number of steps that can be drawn."""
        return len(self._ring.steps) if self._ring else 0

    @property
    def nbytes(self) -> int:
        """The memory that it takes once full. This is 0 until the first steps are added."""
        return self._ring.nbytes if self._ring else 0

    def add(self, episodes: Episode | Iterable[Episode]) -> None:
        """Copy in episodes, or parts. A part continues the one that has its `id` and stops at its `start`.

        Bad data raises `ValueError` and changes nothing, though what a lazy iterable gave before it stays.
        The first steps raise `ConfigError` if the full buffer would not fit in memory.
        """
        if isinstance(episodes, Episode):
            episodes = [episodes]
        for group in [episodes] if isinstance(episodes, Sequence) else ([each] for each in episodes):
            self._add([to_chunks(episode) for episode in group])

    def add_chunks(self, chunks: Chunks) -> None:
        """Like `add`, for the wire form. If this comes first, samples hold plain dicts of its columns."""
        self._add([(chunks, None)])

    def sample(
        self, size: int, *, n_step: int = 1, gamma: float = 0.99, importance_exponent: float = 1.0
    ) -> Transitions:
        """Draw steps independently, and look up to `n_step` steps ahead from each within its episode."""
        _check_counts(n_step=n_step)
        _check_fractions(gamma=gamma)
        return gather_transitions(*self._draw(size, importance_exponent), n_step, gamma)

    def sample_sequences(self, size: int, length: int, *, importance_exponent: float = 1.0) -> Sequences:
        """Draw steps as `sample` does, and return `length` consecutive steps from each, padded if need be."""
        _check_counts(length=length)
        return gather_sequences(*self._draw(size, importance_exponent), length)

    def sample_episodes(self, count: int) -> list[Episode]:
        """Draw uniformly, with replacement, from the episodes that are held from reset to end."""
        _check_counts(count=count)
        if not self._ring or not self._ring.whole_episodes:
            raise ValueError("the buffer holds no episode from its reset to its end")
        firsts = self._ring.whole_episodes.draw(count, self._random)
        return [gather_episode(self._ring, first) for first in firsts.tolist()]

    def update_priorities(self, keys: ArrayLike, priorities: ArrayLike) -> None:
        """Give drawn steps new priorities, such as their TD errors, whose signs are dropped.

        Evicted steps and priorities that are not finite are ignored, as is everything by a uniform buffer.
        """
        keys, priorities = np.asarray(keys, np.int64).ravel(), np.asarray(priorities, float).ravel()
        if len(keys) != len(priorities):
            raise ValueError(f"expected a priority for each of {len(keys)} keys, found {len(priorities)}")
        if (ring := self._ring) and ring.priorities:
            slots = keys % ring.size
            applies = (ring.keys(slots) == keys) & (ring.links[slots] > 0) & np.isfinite(priorities)
            ring.priorities.set(slots[applies], priorities[applies])

    def save(self, file: BinaryIO) -> None:
        """Stream what is held, with its priorities and open episodes, to a binary file."""
        save_ring(file, self._ring)

    def load(self, file: BinaryIO) -> None:
        """Fill this empty buffer with the newest saved steps that fit, and leave `file` just after the save.

        A damaged, foreign or newer file raises `FormatError`, and the buffer stays empty.
        """
        if len(self):
            raise ValueError(f"only an empty buffer can load, and this one holds {len(self):,} steps")
        self._ring = load_ring(file, self.capacity, self.priority_exponent)

    def _add(self, parts: Sequence[tuple[Chunks, tuple[Any, Any] | None]]) -> None:
        schemas = (Schema.of(chunks, nestings) for chunks, nestings in parts if chunks.lengths.any())
        schema = self._ring.layout.schema if self._ring else next(schemas, None)
        if schema is None:
            return
        checked = [schema.conform(chunks) for chunks, _ in parts]
        if self._ring is None:
            stack_axes = find_stack_axes(next(chunks for chunks in checked if chunks.steps))
            self._ring = build_ring(self.capacity, Layout(schema, stack_axes), self.priority_exponent)
        for chunks in checked:
            self._ring.add(chunks)

    def _draw(self, size: int, importance_exponent: float) -> tuple[Ring, Array, Array]:
        """The ring, slots that hold steps, and their importance weights."""
        _check_counts(size=size)
        _check_fractions(importance_exponent=importance_exponent)
        ring = self._ring
        if not ring or not ring.steps:
            raise ValueError("the buffer holds no steps: add an episode first")
        if not ring.priorities:
            return ring, ring.steps.draw(size, self._random), np.ones(size)
        slots, masses = ring.priorities.draw(size, self._random)
        return ring, slots, (masses.min() / masses) ** importance_exponent


def _check_counts(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, Integral) or int(value) < 1:
            raise ConfigError(f"{name} must be an integer of at least 1, found {value!r}")


def _check_fractions(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value <= 1:
            raise ConfigError(f"{name} must be from 0 to 1, found {value!r}")
