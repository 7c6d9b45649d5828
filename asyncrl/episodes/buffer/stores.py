"""Where one column of observations is kept."""

from typing import BinaryIO, Protocol

import numpy as np

from asyncrl.episodes.buffer.blocks import read_rows, write_rows
from asyncrl.episodes.chunks import Array


class Store(Protocol):
    def read(self, slots: Array) -> Array:
        """A new C-contiguous array, with a row for each slot."""

    def write(self, slots: Array, rows: Array, is_new: Array, firsts: Array) -> None:
        """Store the new rows. Chunks begin at `firsts`, and only such a row may be there already."""

    def release(self, slots: Array) -> None:
        """These rows have been evicted."""

    def excess(self) -> int:
        """At least how many of the oldest rows must go before the next write."""

    def save(self, file: BinaryIO, slots: Array) -> None: ...

    def load(self, file: BinaryIO, slots: Array) -> int:
        """Read what `save` wrote into `slots`. Return how many of the first rows found no room."""


class PlainStore:
    """Each observation as it came."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def read(self, slots: Array) -> Array:
        return self._array.take(slots, 0)

    def write(self, slots: Array, rows: Array, is_new: Array, firsts: Array) -> None:
        self._array[slots[is_new]] = rows.compress(is_new, 0)

    def release(self, slots: Array) -> None:
        pass

    def excess(self) -> int:
        return 0

    def save(self, file: BinaryIO, slots: Array) -> None:
        write_rows(file, self._array, slots)

    def load(self, file: BinaryIO, slots: Array) -> int:
        read_rows(file, self._array, slots)
        return 0


def same_rows(ours: Array, theirs: Array) -> Array:
    """For each row, whether the two agree bit for bit: 0.0 cannot stand in for -0.0."""
    bits = f"u{ours.itemsize}"
    return np.asarray((ours.view(bits) == theirs.view(bits)).all(tuple(range(1, ours.ndim))))
