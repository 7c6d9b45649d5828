"""The replay buffer, and what its samples hold."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from numbers import Integral
from typing import Any, BinaryIO

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from asyncrl.episodes.buffer.archive import load_ring, save_ring
from asyncrl.episodes.buffer.ring import Layout, Ring, build_ring
from asyncrl.episodes.buffer.stores import find_stack_axes
from asyncrl.episodes.chunks import Array, Chunks, take
from asyncrl.episodes.episode import END_BY_CODE, End, Episode
from asyncrl.episodes.schema import Schema, nest, to_chunks
from asyncrl.errors import ConfigError

_TERMINATED = End.TERMINATED.code


class Transitions(Struct, frozen=True, eq=False):
    """A row for each sampled step. Its target is `rewards + discounts * value(next_observations)`."""

    observations: Any
    actions: Any
    rewards: Array
    """The discounted sum over the steps used."""
    next_observations: Any
    discounts: Array
    """`gamma ** steps`, or 0 if the episode terminated."""
    steps: Array
    """`n_step`, or fewer where the episode has no more."""
    weights: Array
    """Importance weights, scaled so that the batch's largest is 1."""
    keys: Array
    """For `update_priorities`."""


class Sequences(Struct, frozen=True, eq=False):
    """B sequences of L steps, batch first, with L + 1 observations each.

    One whose episode has no more steps is padded: its last observation and action repeat, with no reward.
    """

    observations: Any
    actions: Any
    rewards: Array
    mask: Array
    """(B, L): whether a step is real."""
    terminated: Array
    """(B,): whether the episode terminated with the last real step."""
    weights: Array
    keys: Array
    """Of the first steps."""


class EpisodesBuffer:
    """The newest `capacity + 1` observations of any number of episodes, and the steps between them.

    With a `priority_exponent` above 0, steps are sampled in proportion to their priorities to that power.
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
        """The number of steps that can be sampled."""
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
        """Sample steps independently, and look up to `n_step` steps ahead from each within its episode."""
        return self.pick(size, n_step, gamma, importance_exponent)()

    def pick(
        self, size: int, n_step: int, gamma: float, importance_exponent: float
    ) -> Callable[[], Transitions]:
        """`sample`, with the copying left to the result. Any thread may call that, until steps are added."""
        _check_counts(n_step=n_step)
        _check_fractions(gamma=gamma)
        return partial(_gather_transitions, *self._sample_indices(size, importance_exponent), n_step, gamma)

    def sample_sequences(self, size: int, length: int, *, importance_exponent: float = 1.0) -> Sequences:
        """Pick steps as `sample` does, and return `length` consecutive steps from each, padded if need be."""
        _check_counts(length=length)
        return _gather_sequences(*self._sample_indices(size, importance_exponent), length)

    def sample_episodes(self, count: int) -> list[Episode]:
        """Sample uniformly, with replacement, from the episodes that are held from reset to end."""
        _check_counts(count=count)
        if not self._ring or not self._ring.whole_episodes:
            raise ValueError("the buffer holds no episode from its reset to its end")
        firsts = self._ring.whole_episodes.sample(count, self._random)
        return [_gather_episode(self._ring, first) for first in firsts.tolist()]

    def update_priorities(self, keys: ArrayLike, priorities: ArrayLike) -> None:
        """Give sampled steps new priorities, such as their TD errors, whose signs are dropped.

        Evicted steps and priorities that are not finite are ignored, as is everything by a uniform buffer.
        """
        keys, priorities = np.asarray(keys, np.int64).ravel(), np.asarray(priorities, float).ravel()
        if len(keys) != len(priorities):
            raise ValueError(f"expected a priority for each of {len(keys)} keys, found {len(priorities)}")
        if (ring := self._ring) and ring.priorities:
            indices = keys % ring.size
            applies = (ring.keys(indices) == keys) & (ring.links[indices] > 0) & np.isfinite(priorities)
            ring.priorities.set(indices[applies], priorities[applies])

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

    def _sample_indices(self, size: int, importance_exponent: float) -> tuple[Ring, Array, Array]:
        """The ring, indices that hold steps, and their importance weights."""
        _check_counts(size=size)
        _check_fractions(importance_exponent=importance_exponent)
        ring = self._ring
        if not ring or not ring.steps:
            raise ValueError("the buffer holds no steps: add an episode first")
        if not ring.priorities:
            return ring, ring.steps.sample(size, self._random), np.ones(size)
        indices, masses = ring.priorities.sample(size, self._random)
        return ring, indices, (masses.min() / masses) ** importance_exponent


def _gather_transitions(ring: Ring, indices: Array, weights: Array, n_step: int, gamma: float) -> Transitions:
    path = _follow(ring, indices, n_step)
    steps = (path[1:] != path[:-1]).sum(0)
    rewards = ring.rewards.take(indices)
    for k in range(1, n_step):  # a path that waits on its newest row finds no reward there
        rewards += gamma**k * ring.rewards.take(path[k])
    return Transitions(
        observations=_observations(ring, indices),
        actions=_actions(ring, indices),
        rewards=rewards,
        next_observations=_observations(ring, path[-1]),
        discounts=(gamma ** np.arange(n_step + 1.0)).take(steps) * (ring.ends.take(path[-1]) != _TERMINATED),
        steps=steps,
        weights=weights,
        keys=ring.keys(indices),
    )


def _gather_sequences(ring: Ring, indices: Array, weights: Array, length: int) -> Sequences:
    path = np.ascontiguousarray(_follow(ring, indices, length).T)
    mask = path[:, 1:] != path[:, :-1]
    last_steps = path[np.arange(len(indices)), mask.sum(1) - 1]
    return Sequences(
        observations=_observations(ring, path),
        actions=_actions(ring, np.where(mask, path[:, :-1], last_steps[:, None])),
        rewards=ring.rewards.take(path[:, :-1]),
        mask=mask,
        terminated=ring.ends.take(path[:, -1]) == _TERMINATED,
        weights=weights,
        keys=ring.keys(indices),
    )


def _gather_episode(ring: Ring, first: int) -> Episode:
    path, links = [first], ring.links.data
    while link := links[path[-1]]:
        path.append((path[-1] + link) % ring.size)
    indices = np.array(path)
    return Episode(
        id=int(ring.episode_ids[first]),
        observations=_observations(ring, indices),
        actions=_actions(ring, indices[:-1]),
        rewards=ring.rewards[indices[:-1]],
        end=END_BY_CODE[ring.ends[path[-1]]],
        env_index=int(ring.env_indices[first]),
    )


def _follow(ring: Ring, indices: Array, steps: int) -> Array:
    """(steps + 1, B): the indices that follow these. A path stays on its episode's newest row once there."""
    path = np.empty((steps + 1, len(indices)), np.intp)
    path[0] = indices
    for k in range(steps):
        np.remainder(path[k] + ring.links.take(path[k]), ring.size, out=path[k + 1])
    return path


def _observations(ring: Ring, indices: Array) -> Any:
    columns = {name: store.read(indices) for name, store in ring.observations.items()}
    return nest(ring.layout.schema.observation_nesting, columns)


def _actions(ring: Ring, indices: Array) -> Any:
    return nest(ring.layout.schema.action_nesting, take(ring.actions, indices))


def _check_counts(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, Integral) or int(value) < 1:
            raise ConfigError(f"{name} must be an integer of at least 1, found {value!r}")


def _check_fractions(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value <= 1:
            raise ConfigError(f"{name} must be from 0 to 1, found {value!r}")
