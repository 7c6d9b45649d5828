"""What a draw returns, and how it is gathered from the ring."""

from typing import Any

import numpy as np
from msgspec import Struct

from asyncrl.episodes.buffer.ring import Ring
from asyncrl.episodes.chunks import Array, take
from asyncrl.episodes.episode import END_BY_CODE, End, Episode
from asyncrl.episodes.nesting import nest

_TERMINATED = End.TERMINATED.code


class Transitions(Struct, frozen=True, eq=False):
    """A row for each draw. Its target is `rewards + discounts * value(next_observations)`."""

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
    """Importance weights, scaled so that the draw's largest is 1."""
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


def gather_transitions(ring: Ring, slots: Array, weights: Array, n_step: int, gamma: float) -> Transitions:
    path = _follow(ring, slots, n_step)
    rewards, steps = ring.rewards.take(slots), (path[1:] != path[:-1]).sum(0)
    for index in range(1, n_step):  # a path that waits on its newest row finds no reward there
        rewards += gamma**index * ring.rewards.take(path[index])
    return Transitions(
        observations=_observations(ring, slots),
        actions=_actions(ring, slots),
        rewards=rewards,
        next_observations=_observations(ring, path[-1]),
        discounts=(gamma ** np.arange(n_step + 1.0)).take(steps) * (ring.ends.take(path[-1]) != _TERMINATED),
        steps=steps,
        weights=weights,
        keys=ring.keys(slots),
    )


def gather_sequences(ring: Ring, slots: Array, weights: Array, length: int) -> Sequences:
    path = np.ascontiguousarray(_follow(ring, slots, length).T)
    mask = path[:, 1:] != path[:, :-1]
    last_steps = path[np.arange(len(slots)), mask.sum(1) - 1]
    return Sequences(
        observations=_observations(ring, path),
        actions=_actions(ring, np.where(mask, path[:, :-1], last_steps[:, None])),
        rewards=ring.rewards.take(path[:, :-1]),
        mask=mask,
        terminated=ring.ends.take(path[:, -1]) == _TERMINATED,
        weights=weights,
        keys=ring.keys(slots),
    )


def gather_episode(ring: Ring, first: int) -> Episode:
    path, links = [first], ring.links.data
    while link := links[path[-1]]:
        path.append((path[-1] + link) % ring.size)
    slots = np.array(path)
    return Episode(
        id=int(ring.episode_ids[first]),
        observations=_observations(ring, slots),
        actions=_actions(ring, slots[:-1]),
        rewards=ring.rewards[slots[:-1]],
        end=END_BY_CODE[ring.ends[path[-1]]],
        env_index=int(ring.env_indices[first]),
    )


def _follow(ring: Ring, slots: Array, steps: int) -> Array:
    """(steps + 1, B): the slots that follow these. A path stays on its episode's newest row once there."""
    path = np.empty((steps + 1, len(slots)), np.intp)
    path[0] = slots
    for index in range(steps):
        np.remainder(path[index] + ring.links.take(path[index]), ring.size, out=path[index + 1])
    return path


def _observations(ring: Ring, slots: Array) -> Any:
    columns = {name: store.read(slots) for name, store in ring.observations.items()}
    return nest(ring.layout.schema.observation_nesting, columns)


def _actions(ring: Ring, slots: Array) -> Any:
    return nest(ring.layout.schema.action_nesting, take(ring.actions, slots))
