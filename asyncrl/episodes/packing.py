"""Arrays as MessagePack."""

from typing import Self

import msgspec
import numpy as np

from asyncrl.episodes.chunks import Array


class PackedArray(msgspec.Struct, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    data: memoryview

    @classmethod
    def of(cls, array: Array) -> Self:
        return cls(array.dtype.str, array.shape, array.ravel().view(np.uint8).data)

    def view(self) -> Array:
        """The array, without a copy: it may be read-only and unaligned."""
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)
