"""One ring of observations in order of arrival, in which each links to the next of its episode."""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from asyncrl.episodes.buffer.priorities import Priorities
from asyncrl.episodes.buffer.stores import Allocator, PlainStore, StackStore, Store, same_rows
from asyncrl.episodes.chunks import Array, Chunks, take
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

    Rows are counted from 0 for ever. That number is a row's key, and `key % size` is its slot. Links only
    point to newer rows and the oldest rows go first, so no link ever dangles.
    """

    def __init__(self, capacity: int, layout: Layout, priority_exponent: float, zeros: Allocator) -> None:
        self.layout, self.room = layout, capacity + 1
        # With spare slots for one piece, writing can come before evicting, and never lands on a held row.
        self._piece_rows = min(max(self.room // 32, 32), 2048)
        self.size = size = self.room + self._piece_rows
        self.oldest = self.head = 0
        self.observations: dict[str, Store] = {
            name: StackStore(form, layout.stack_axes[name], self.room, self._piece_rows, zeros)
            if name in layout.stack_axes
            else PlainStore(zeros(form.dtype, size, *form.shape))
            for name, form in layout.schema.observations.items()
        }
        self.actions = {
            name: zeros(form.dtype, size, *form.shape) for name, form in layout.schema.actions.items()
        }
        self.rewards = zeros(np.float64, size)
        self.links = zeros(np.int32, size)
        """A link says how many rows ahead the outcome of the step is. It is 0 where there is no step."""
        self.ends = zeros(np.uint8, size)
        """`End.code` at an episode's last observation."""
        self.begins_whole = zeros(bool, size)
        """Marks the first row of each episode held from reset to end. Only those have the next two."""
        self.episode_ids, self.env_indices = zeros(np.int64, size), zeros(np.int32, size)

        self.steps, self.whole_episodes = SlotSet(size, zeros), SlotSet(size, zeros)
        self.priorities = Priorities(size, priority_exponent, zeros) if priority_exponent else None
        self.tails: OrderedDict[int, Tail] = OrderedDict()
        """By episode id, with the one that was written longest ago first."""
        self.nbytes = zeros.nbytes

    def add(self, chunks: Chunks) -> None:
        """The chunks must conform to the schema."""
        for piece in pieces(chunks, self._piece_rows):
            self._write(piece)
            self.evict(self.head - self.oldest - self.room)
            for store in self.observations.values():
                while excess := store.excess():
                    self.evict(excess)

    def evict(self, count: int) -> None:
        if count <= 0:
            return
        slots = np.arange(self.oldest, self.oldest + count) % self.size
        self.oldest += count
        steps = slots[self.links[slots] > 0]
        self.steps.remove(steps)
        self.whole_episodes.remove(slots[self.begins_whole[slots]])
        if self.priorities:
            self.priorities.remove(steps)
        for store in self.observations.values():
            store.release(slots)
        for column in (self.links, self.rewards, self.ends, self.begins_whole):
            column[slots] = 0
        while self.tails and next(iter(self.tails.values()))[1] < self.oldest:
            self.tails.popitem(last=False)

    def keys(self, slots: Array) -> Array:
        laps, oldest_slot = divmod(self.oldest, self.size)
        return slots + self.size * (laps + (slots < oldest_slot))

    def _write(self, chunks: Chunks) -> None:
        lasts = (chunks.lengths + 1).cumsum() - 1
        firsts = lasts - chunks.lengths
        joins, tail_keys, origins = self._pop_tails(chunks, firsts)
        is_kept = joins | (chunks.lengths > 0)

        is_new = np.ones(chunks.steps + len(firsts), bool)
        is_new[firsts] = is_kept & ~joins
        keys = is_new.cumsum() + (self.head - 1)
        keys[firsts[joins]] = tail_keys[joins]
        slots = keys % self.size
        self.head += int(np.count_nonzero(is_new))
        for name, store in self.observations.items():
            store.write(slots, chunks.observations[name], is_new, firsts)

        rows = chunks.step_rows
        steps = slots[rows]
        self.links[steps], self.rewards[steps] = keys[rows + 1] - keys[rows], chunks.rewards
        for name, column in self.actions.items():
            column[steps] = chunks.actions[name]
        self.steps.add(steps)
        if self.priorities:
            self.priorities.add(steps)

        origins = np.where(chunks.starts == 0, keys[firsts], np.where(joins, origins, _NO_KEY))
        goes_on = is_kept & (chunks.ends == OPEN)
        ids, *tails = (
            column[goes_on].tolist()
            for column in (chunks.episode_ids, chunks.starts + chunks.lengths, keys[lasts], origins)
        )
        self.tails.update(zip(ids, zip(*tails, strict=True), strict=True))
        if (has_ended := is_kept & ~goes_on).any():
            self.ends[slots[lasts[has_ended]]] = chunks.ends[has_ended]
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
        slots = origins[is_whole] % self.size
        self.begins_whole[slots] = True
        self.episode_ids[slots] = chunks.episode_ids[is_whole]
        self.env_indices[slots] = chunks.env_indices[is_whole]
        self.whole_episodes.add(slots)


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


def pieces(chunks: Chunks, most_rows: int) -> Iterator[Chunks]:
    """Each has at most `most_rows` observations and no episode twice. Only what the ring stores is cut."""
    ids, rows = chunks.episode_ids.tolist(), chunks.steps + len(chunks.lengths)
    if 0 < rows <= most_rows and len(set(ids)) == len(ids):
        yield chunks
        return
    stops = (chunks.lengths + 1).cumsum()
    firsts = stops - chunks.lengths - 1
    row = 0
    while row < rows:
        low = int(stops.searchsorted(row, "right"))
        high = _first_repeat(ids, low, int(firsts.searchsorted(row + most_rows)))
        stop = min(row + most_rows, int(stops[high - 1]))
        is_cut = stop < stops[high - 1]
        chosen = slice(low, high)
        begins = firsts[chosen].clip(min=row)
        steps = slice(row - low, stop - high)
        yield replace(
            chunks,
            episode_ids=chunks.episode_ids[chosen],
            env_indices=chunks.env_indices[chosen],
            starts=chunks.starts[chosen] + begins - firsts[chosen],
            lengths=stops[chosen].clip(max=stop) - begins - 1,
            ends=np.where(stops[chosen] > stop, OPEN, chunks.ends[chosen]),
            observations=take(chunks.observations, slice(row, stop)),
            actions=take(chunks.actions, steps),
            rewards=chunks.rewards[steps],
        )
        row = stop - 1 if is_cut else stop  # both halves of a chunk have the observation at the cut


def _first_repeat(ids: list[int], start: int, stop: int) -> int:
    seen = set()
    for index in range(start, stop):
        if ids[index] in seen:
            return index
        seen.add(ids[index])
    return stop
