"""One ring of observations in order of arrival, in which each links to the next of its episode."""

from bisect import bisect_right
from collections import OrderedDict

import numpy as np
from msgspec import Struct

from asyncrl.episodes.buffer.priorities import Priorities
from asyncrl.episodes.buffer.stores import Allocator, PlainStore, StackStore, same_rows
from asyncrl.episodes.chunks import Array, Chunks
from asyncrl.episodes.episode import OPEN
from asyncrl.episodes.schema import Schema
from asyncrl.errors import ConfigError
from asyncrl.machine import free_bytes

Tail = tuple[int, int, int]
"""Where an open episode stands: its steps so far, and the keys of its newest and its very first row."""
_NO_KEY = -1
_NO_TAIL = (0, _NO_KEY, _NO_KEY)


class Layout(Struct, frozen=True):
    schema: Schema
    stack_axes: dict[str, int]


class Ring:
    """A row is an observation, with the step taken from it once that is known.

    Rows are counted from 0 for ever. That number is a row's key, and `key % size` is its index. Links only
    point to newer rows and the oldest rows go first, so no link ever dangles.
    """

    def __init__(self, capacity: int, layout: Layout, priority_exponent: float, zeros: Allocator) -> None:
        self.layout = layout
        self.max_rows = capacity + 1
        # With spare rows for one piece, writing can come before evicting, and never lands on a held row.
        self._piece_rows = min(max(self.max_rows // 32, 32), 2048)
        self.size = size = self.max_rows + self._piece_rows
        self.oldest = self.head = 0
        self.observations: dict[str, PlainStore | StackStore] = {
            name: StackStore(spec, layout.stack_axes[name], self.max_rows, self._piece_rows, zeros)
            if name in layout.stack_axes
            else PlainStore(zeros(spec.dtype, size, *spec.shape))
            for name, spec in layout.schema.observations.items()
        }
        self.actions = {name: zeros(c.dtype, size, *c.shape) for name, c in layout.schema.actions.items()}
        self.rewards = zeros(np.float64, size)
        self.links = zeros(np.int32, size)
        """A link says how many rows ahead the outcome of the step is. It is 0 where there is no step."""
        self.ends = zeros(np.uint8, size)
        """`End.code` at an episode's last observation."""
        self.begins_whole = zeros(bool, size)
        """Marks the first row of each episode held from reset to end. Only those have the next two."""
        self.episode_ids, self.env_indices = zeros(np.int64, size), zeros(np.int32, size)

        self.steps, self.whole_episodes = IndexSet(size, zeros), IndexSet(size, zeros)
        self.priorities = Priorities(size, priority_exponent, zeros) if priority_exponent else None
        self.tails: OrderedDict[int, Tail] = OrderedDict()
        """By episode id, with the one that was written longest ago first."""
        self.nbytes = zeros.nbytes

    def add(self, chunks: Chunks) -> None:
        """The chunks must conform to the schema."""
        for piece in chunks.split(self._piece_rows):
            self._write(piece)
            self.evict(self.head - self.oldest - self.max_rows)
            for store in self.observations.values():
                while excess := store.excess():
                    self.evict(excess)

    def evict(self, count: int) -> None:
        if count <= 0:
            return
        indices = np.arange(self.oldest, self.oldest + count) % self.size
        self.oldest += count
        steps = indices[self.links[indices] > 0]
        self.steps.remove(steps)
        self.whole_episodes.remove(indices[self.begins_whole[indices]])
        if self.priorities:
            self.priorities.remove(steps)
        for store in self.observations.values():
            store.release(indices)
        for column in (self.links, self.rewards, self.ends, self.begins_whole):
            column[indices] = 0
        while self.tails and next(iter(self.tails.values()))[1] < self.oldest:
            self.tails.popitem(last=False)

    def keys(self, indices: Array) -> Array:
        wraps, oldest_index = divmod(self.oldest, self.size)
        return indices + self.size * (wraps + (indices < oldest_index))

    def _write(self, chunks: Chunks) -> None:
        lasts = (chunks.lengths + 1).cumsum() - 1
        firsts = lasts - chunks.lengths
        joins, tail_keys, origins = self._pop_tails(chunks, firsts)
        is_kept = joins | (chunks.lengths > 0)

        is_new = np.ones(chunks.steps + len(firsts), bool)
        is_new[firsts] = is_kept & ~joins
        keys = is_new.cumsum() + (self.head - 1)
        keys[firsts[joins]] = tail_keys[joins]
        indices = keys % self.size
        self.head += int(np.count_nonzero(is_new))
        for name, store in self.observations.items():
            store.write(indices, chunks.observations[name], is_new, firsts)

        rows = chunks.step_rows
        steps = indices[rows]
        self.links[steps] = keys[rows + 1] - keys[rows]
        self.rewards[steps] = chunks.rewards
        for name, column in self.actions.items():
            column[steps] = chunks.actions[name]
        self.steps.add(steps)
        if self.priorities:
            self.priorities.add(steps)

        origins = np.where(chunks.starts == 0, keys[firsts], np.where(joins, origins, _NO_KEY))
        goes_on = is_kept & (chunks.ends == OPEN)
        columns = chunks.episode_ids, chunks.starts + chunks.lengths, keys[lasts], origins
        ids, *tails = (column[goes_on].tolist() for column in columns)
        self.tails.update(zip(ids, zip(*tails, strict=True), strict=True))
        if (has_ended := is_kept & ~goes_on).any():
            self.ends[indices[lasts[has_ended]]] = chunks.ends[has_ended]
            self._mark_whole(chunks, origins, has_ended & (origins >= self.oldest))

    def _pop_tails(self, chunks: Chunks, firsts: Array) -> tuple[Array, Array, Array]:
        """For each chunk, whether it continues a held row, that row's key, and its episode's first key."""
        tails = [self.tails.pop(episode_id, _NO_TAIL) for episode_id in chunks.episode_ids.tolist()]
        steps, keys, origins = np.array(tails, np.int64).reshape(-1, 3).T
        joins = (keys >= self.oldest) & (steps == chunks.starts)
        # An id can come again in another run, so the observation on the boundary must agree too.
        for name, store in self.observations.items():
            held = store.read(keys[joins] % self.size)
            joins[joins.copy()] = same_rows(held, chunks.observations[name].take(firsts[joins], 0))
        return joins, keys, origins

    def _mark_whole(self, chunks: Chunks, origins: Array, is_whole: Array) -> None:
        indices = origins[is_whole] % self.size
        self.begins_whole[indices] = True
        self.episode_ids[indices] = chunks.episode_ids[is_whole]
        self.env_indices[indices] = chunks.env_indices[is_whole]
        self.whole_episodes.add(indices)


def build_ring(capacity: int, layout: Layout, priority_exponent: float) -> Ring:
    """Raises `ConfigError` if the ring would not fit in memory once full."""

    def nbytes(capacity: int) -> int:
        return Ring(capacity, layout, priority_exponent, Allocator(dry=True)).nbytes

    free = free_bytes()
    if nbytes(capacity) > free:
        fitting = bisect_right(range(1, min(capacity, free)), free, key=nbytes)
        raise ConfigError(
            f"a buffer of {capacity:,} steps needs {nbytes(capacity) / 1e9:,.2f} GB, and "
            f"{free / 1e9:,.2f} GB of memory is free: a capacity of up to {fitting:,} would fit"
        )
    return Ring(capacity, layout, priority_exponent, Allocator())


class IndexSet:
    """Members are packed at the front of an array, so sampling costs the same however few they are."""

    def __init__(self, size: int, zeros: Allocator) -> None:
        self._count = 0
        self._members = zeros(np.intp, size)
        self._positions = zeros(np.intp, size)

    def __len__(self) -> int:
        return self._count

    def add(self, indices: Array) -> None:
        """The indices must be distinct, and not yet members."""
        start = self._count
        self._count += len(indices)
        self._members[start : self._count] = indices
        self._positions[indices] = np.arange(start, self._count)

    def remove(self, indices: Array) -> None:
        """The indices must be distinct members. The last members move into their places."""
        if not len(indices):
            return
        positions = self._positions[indices]
        self._members[positions] = -1
        self._count -= len(indices)
        last = self._members[self._count : self._count + len(indices)]
        moved, holes = last[last >= 0], positions[positions < self._count]
        self._members[holes], self._positions[moved] = moved, holes

    def sample(self, count: int, random: np.random.Generator) -> Array:
        return self._members.take(random.integers(self._count, size=count))
