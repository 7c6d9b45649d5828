"""Where the columns of a buffer are kept: plainly, or as stacks whose frames are each stored once."""

import math
from typing import BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from asyncrl.episodes.chunks import Array, Chunks
from asyncrl.episodes.framing import read_frame, write_frame
from asyncrl.episodes.schema import ColumnSpec
from asyncrl.errors import FormatError

SKIP = -1
_BLOCK_BYTES = 4 << 20
_BLANK = 0  # the frame of zeros that all padding shares, which is never freed
_MAX_DEPTH = 16
_MIN_FRAME_BYTES = 1024
_COLOURS = 3
_STEPS_EXAMINED = 256
_USUAL_ENVS = 64


class PlainStore:
    """Each observation as it came. `StackStore` has the same methods."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def read(self, indices: Array) -> Array:
        """A new C-contiguous array, with a row for each index."""
        return self._array.take(indices, 0)

    def write(self, indices: Array, rows: Array, is_new: Array, firsts: Array) -> None:
        """Store the new rows. Chunks begin at `firsts`, and only such a row may be there already."""
        self._array[indices[is_new]] = rows.compress(is_new, 0)

    def release(self, indices: Array) -> None:
        """These rows have been evicted."""

    def excess(self) -> int:
        """At least how many of the oldest rows must go before the next write."""
        return 0

    def save(self, file: BinaryIO, indices: Array) -> None:
        write_rows(file, self._array, indices)

    def load(self, file: BinaryIO, indices: Array) -> int:
        """Read what `save` wrote into `indices`. Return how many of the first rows found no room."""
        read_rows(file, self._array, indices)
        return 0


class StackStore:
    """A pool of frames, and for each row the numbers of its frames.

    Frames are shared only after comparing them, so any data comes back exactly. Data that shares less than
    expected uses the pool up sooner, and then fewer rows are held.
    """

    def __init__(self, spec: ColumnSpec, axis: int, rows: int, piece_rows: int, zeros: "Allocator") -> None:
        depth, *frame = spec.shape if axis == 1 else (spec.shape[-1], *spec.shape[:-1])
        self._axis, self._depth = axis, depth
        # The oldest row of each env needs all its frames, and so does a part that starts afresh.
        self._max_frames = min(depth * rows, rows + rows // 32 + _USUAL_ENVS * (depth - 1))
        pool = 1 + self._max_frames + depth * piece_rows
        self._frames = zeros(spec.dtype, pool, *frame)
        self._references = zeros(np.intp, pool)
        self._numbers = zeros(np.int32, rows + piece_rows, depth)
        self._freed, self._freed_count = zeros(np.int32, pool), 0
        self._last_touched = _BLANK

    def read(self, indices: Array) -> Array:
        numbers = self._numbers.take(indices, 0)
        if self._axis == 1:
            return self._frames.take(numbers, 0)
        stacks = np.empty((*indices.shape, *self._frames.shape[1:], self._depth), self._frames.dtype)
        for index in range(self._depth):  # several times faster than one transposing copy
            stacks[..., index] = self._frames.take(numbers[..., index], 0)
        return stacks

    def write(self, indices: Array, rows: Array, is_new: Array, firsts: Array) -> None:
        stacks = np.ascontiguousarray(np.moveaxis(rows, self._axis, 1))
        shifted = np.append(False, same_rows(stacks[:-1, 1:], stacks[1:, :-1]))
        shifted[firsts] = False
        numbers = self._numbers.take(indices, 0)
        numbers[shifted, -1] = self._store(stacks[shifted, -1])
        if (is_fresh := is_new & ~shifted).any():
            numbers[is_fresh] = self._store_stacks(stacks[is_fresh])

        # Line up the frames that each row adds. Its stack is then the window that ends with them.
        adds = np.ones(numbers.shape, bool)
        adds[shifted, :-1] = False
        stops = adds.sum(1).cumsum()[is_new]
        self._hold(indices[is_new], numbers[adds][stops[:, None] + np.arange(-self._depth, 0)])

    def release(self, indices: Array) -> None:
        numbers, counts = np.unique(self._numbers[indices], return_counts=True)
        self._references[numbers] -= counts
        freed = numbers[(self._references[numbers] == 0) & (numbers != _BLANK)]
        self._freed[self._freed_count : self._freed_count + len(freed)] = freed
        self._freed_count += len(freed)

    def excess(self) -> int:
        return max(0, math.ceil((self._last_touched - self._freed_count - self._max_frames) / self._depth))

    def save(self, file: BinaryIO, indices: Array) -> None:
        used = np.flatnonzero(self._references[1:]) + 1
        renumbered = np.zeros(len(self._references), np.int32)
        renumbered[used] = np.arange(1, len(used) + 1)
        write_rows(file, renumbered[self._numbers[indices]], np.arange(len(indices)))
        write_rows(file, self._frames, used)

    def load(self, file: BinaryIO, indices: Array) -> int:
        rows, numbers = np.arange(len(indices)), np.zeros((len(indices), self._depth), np.int32)
        read_rows(file, numbers, rows)
        last_uses = np.zeros(numbers.max(initial=_BLANK) + 1, np.intp)
        np.maximum.at(last_uses, numbers.ravel(), rows.repeat(self._depth))
        last_uses = last_uses[1:]
        first_row = int(np.count_nonzero(indices == SKIP))
        if len(last_uses) > self._max_frames:
            first_row = max(first_row, int(np.sort(last_uses)[-self._max_frames - 1]) + 1)

        targets, is_wanted = np.full(len(last_uses), SKIP), last_uses >= first_row
        targets[is_wanted] = self._allocate(int(is_wanted.sum()))
        read_rows(file, self._frames, targets)
        self._hold(indices[first_row:], np.append(_BLANK, targets)[numbers[first_row:]])
        return first_row

    def _hold(self, indices: Array, numbers: Array) -> None:
        self._numbers[indices] = numbers
        np.add.at(self._references, numbers.ravel(), 1)

    def _store_stacks(self, stacks: Array) -> Array:
        """Store whole stacks, except for their padding of zeros or repeats."""
        numbers = np.full(stacks.shape[:2], _BLANK, np.int32)
        previous, previous_numbers = self._frames[:1], numbers[:, 0].copy()
        for index in range(self._depth):
            frames = stacks[:, index]
            differs = ~same_rows(frames, previous)
            previous_numbers[differs] = self._store(frames[differs])
            numbers[:, index], previous = previous_numbers, frames
        return numbers

    def _store(self, frames: Array) -> Array:
        numbers = self._allocate(len(frames))
        self._frames[numbers] = frames
        return numbers

    def _allocate(self, count: int) -> Array:
        """Freed frames come first, so that no page is touched before it is needed."""
        reused = min(count, self._freed_count)
        untouched = np.arange(count - reused) + self._last_touched + 1
        self._freed_count -= reused
        self._last_touched += len(untouched)
        return np.concatenate([self._freed[self._freed_count : self._freed_count + reused], untouched])


class Allocator:
    """Makes arrays of zeros, whose pages are touched only when written, and adds up their sizes.

    A dry one only adds up, so that the code that builds a buffer is also the code that measures it.
    """

    def __init__(self, *, dry: bool = False) -> None:
        self.nbytes, self._dry = 0, dry

    def __call__(self, dtype: DTypeLike, *shape: int) -> Array:
        self.nbytes += math.prod(shape) * np.dtype(dtype).itemsize
        return np.zeros(0 if self._dry else shape, dtype)


def same_rows(ours: Array, theirs: Array) -> Array:
    """For each row, whether the two agree bit for bit: 0.0 cannot stand in for -0.0."""
    bits = f"u{ours.itemsize}"
    return np.asarray((ours.view(bits) == theirs.view(bits)).all(tuple(range(1, ours.ndim))))


def find_stack_axes(chunks: Chunks) -> dict[str, int]:
    """For each column that looks like stacked frames, its axis of frames: 1 or -1, with time as 0."""
    rows = chunks.step_rows[:_STEPS_EXAMINED]
    return {
        name: axis
        for name, column in chunks.observations.items()
        for axis in (-1, 1)
        if column.ndim > 2 and _looks_stacked(np.moveaxis(column, axis, 1), rows)
    }


def _looks_stacked(stacks: Array, rows: Array) -> bool:
    depth = stacks.shape[1]
    if not 2 <= depth <= _MAX_DEPTH or stacks[0, 0].nbytes < _MIN_FRAME_BYTES:
        return False
    before, after = stacks[rows], stacks[rows + 1]
    shifted, changed = same_rows(before[:, 1:], after[:, :-1]), ~same_rows(before, after)
    if changed.any():
        return bool(shifted[changed].mean() > 0.5)
    return bool(shifted.all()) and depth != _COLOURS  # a still screen proves nothing, so go by its shape


def write_rows(file: BinaryIO, array: Array, rows: Array) -> None:
    for block in _blocks(array, rows):
        write_frame(file, array.take(block, 0).ravel().view(np.uint8).data)


def read_rows(file: BinaryIO, array: Array, targets: Array) -> None:
    """Put each row that was written at its target index in `array`, unless that is `SKIP`."""
    for block in _blocks(array, targets):
        payload = read_frame(file)
        if len(payload) != len(block) * _row_bytes(array):
            raise FormatError("the file is damaged: a block is out of place")
        rows = np.frombuffer(payload, array.dtype).reshape(len(block), *array.shape[1:])
        array[block[block != SKIP]] = rows[block != SKIP]


def _row_bytes(array: Array) -> int:
    return array.itemsize * math.prod(array.shape[1:])


def _blocks(array: Array, rows: Array) -> list[Array]:
    length = max(1, _BLOCK_BYTES // max(1, _row_bytes(array)))
    return [rows[start : start + length] for start in range(0, len(rows), length)]
