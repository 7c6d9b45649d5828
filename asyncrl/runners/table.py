"""Columns that grow as rows are written."""

import numpy as np

from asyncrl.episodes.chunks import LARGE_BATCH_BYTES, Array, Columns


class Table:
    """Takes its columns' names, shapes and dtypes from the first rows that it is given."""

    def __init__(self) -> None:
        self.columns: Columns = {}
        self._capacity = 0

    def __getitem__(self, name: str) -> Array:
        return self.columns[name]

    @property
    def row_bytes(self) -> int:
        return sum(column[0].nbytes for column in self.columns.values())

    def write(self, rows: Array | slice, values: Columns, size: int) -> None:
        """Set `rows`, all of which are below `size`."""
        if size > self._capacity:
            self._grow(self.columns or values, 2 * size)
        for name, column in values.items():
            self.columns[name][rows] = column

    def make_room(self, size: int) -> None:
        self.write(slice(0), {}, size)

    def keep(self, rows: Array, size: int) -> None:
        """Of `size` rows, move these, which are in order, to the top. The last may be unwritten."""
        written = rows[rows < self._capacity]
        for name, column in self.columns.items():
            if size * column[0].nbytes > LARGE_BATCH_BYTES / 2:  # a new one takes memory only as it fills
                self.columns[name] = np.zeros(column.shape, column.dtype)
            self.columns[name][: len(written)] = column.take(written, 0)

    def _grow(self, examples: Columns, capacity: int) -> None:
        grown = {name: np.zeros((capacity, *like.shape[1:]), like.dtype) for name, like in examples.items()}
        for name, column in self.columns.items():
            grown[name][: len(column)] = column
        self.columns, self._capacity = grown, capacity
