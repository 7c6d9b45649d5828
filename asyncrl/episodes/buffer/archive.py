"""A ring in a file: a header, and then the held rows of each column, oldest first."""

from typing import BinaryIO

import numpy as np
from msgspec import Struct

from asyncrl.episodes.buffer.ring import Layout, Ring, Tail, build_ring
from asyncrl.episodes.buffer.stores import SKIP, read_rows, write_rows
from asyncrl.episodes.chunks import Array
from asyncrl.episodes.framing import Format

_FORMAT = Format("replay buffer", b"asyncrl-replay\0\0", 1)


class _Header(Struct):
    layout: Layout | None = None
    """None if nothing was ever added."""
    oldest: int = 0
    head: int = 0
    tails: dict[int, Tail] = {}
    highest_priority: float | None = None
    """None if there are no priorities."""


def save_ring(file: BinaryIO, ring: Ring | None) -> None:
    if ring is None:
        _FORMAT.write_header(file, _Header())
        return
    highest = ring.priorities.highest if ring.priorities else None
    _FORMAT.write_header(file, _Header(ring.layout, ring.oldest, ring.head, dict(ring.tails), highest))
    indices = np.arange(ring.oldest, ring.head) % ring.size
    for column in _columns(ring):
        write_rows(file, column, indices)
    for store in ring.observations.values():
        store.save(file, indices)
    if ring.priorities:
        write_rows(file, ring.priorities.values, indices)


def load_ring(file: BinaryIO, capacity: int, priority_exponent: float) -> Ring | None:
    """A new ring with the newest rows that fit, under their old keys. Reads exactly what was saved."""
    header = _FORMAT.read_header(file, _Header)
    if header.layout is None:
        return None
    ring = build_ring(capacity, header.layout, priority_exponent)
    ring.oldest, ring.head = max(header.oldest, header.head - ring.max_rows), header.head
    keys = np.arange(header.oldest, header.head)
    targets = np.where(keys >= ring.oldest, keys % ring.size, SKIP)
    for column in _columns(ring):
        read_rows(file, column, targets)
    without_room = max([store.load(file, targets) for store in ring.observations.values()], default=0)
    priorities = np.ones(ring.size, np.float32)
    if header.highest_priority is not None:
        read_rows(file, priorities, targets)

    indices = targets[targets != SKIP]
    steps = indices[ring.links[indices] > 0]
    ring.steps.add(steps)
    ring.whole_episodes.add(indices[ring.begins_whole[indices]])
    ring.tails.update(header.tails)
    if ring.priorities:
        ring.priorities.set(steps, priorities[steps])
        ring.priorities.highest = header.highest_priority or 1.0
    ring.evict(header.oldest + without_room - ring.oldest)
    return ring


def _columns(ring: Ring) -> list[Array]:
    structure = [ring.links, ring.ends, ring.begins_whole, ring.episode_ids, ring.env_indices]
    return [*structure, ring.rewards, *ring.actions.values()]
