"""Streams the rows of an array through a file, a few megabytes to a frame."""

import math
from typing import BinaryIO

import numpy as np

from asyncrl.episodes.chunks import Array
from asyncrl.episodes.framing import read_frame, write_frame
from asyncrl.errors import FormatError

SKIP = -1
_BLOCK_BYTES = 4 << 20


def write_rows(file: BinaryIO, array: Array, rows: Array) -> None:
    for block in _blocks(array, rows):
        write_frame(file, array.take(block, 0).ravel().view(np.uint8).data)


def read_rows(file: BinaryIO, array: Array, places: Array) -> None:
    """Put each row that was written at its place in `array`, unless that is `SKIP`."""
    for block in _blocks(array, places):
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
