"""The wire format: `Chunks` as MessagePack. The cost is per column, not per episode or step."""

from collections.abc import Callable
from typing import Any, Self

import msgspec
import numpy as np
from msgspec.structs import asdict

from asyncrl.episodes.chunks import Array, Chunks
from asyncrl.errors import FormatError

WIRE_VERSION = 1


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


class _Header(msgspec.Struct):
    version: int


class _Message(_Header):
    columns: dict[str, PackedArray | dict[str, PackedArray]]


_decode_header = msgspec.msgpack.Decoder(_Header).decode
_decode_message = msgspec.msgpack.Decoder(_Message).decode


def encode(chunks: Chunks) -> bytes:
    return msgspec.msgpack.encode(_Message(WIRE_VERSION, _map_arrays(PackedArray.of, asdict(chunks))))


def decode(message: bytes) -> Chunks:
    """Return chunks whose arrays are read-only views of `message`, or raise `FormatError`."""
    try:
        version = _decode_header(message).version
        if version == WIRE_VERSION:
            return Chunks(**_map_arrays(PackedArray.view, _decode_message(message).columns))
    except (msgspec.DecodeError, TypeError, ValueError) as error:
        raise FormatError(f"not a whole asyncrl episode message: {error}") from error
    raise FormatError(
        f"the episodes are in format {version}, and this asyncrl reads {WIRE_VERSION}: upgrade it"
    )


def _map_arrays(function: Callable[[Any], Any], fields: dict[str, Any]) -> dict[str, Any]:
    return {k: _map_arrays(function, v) if isinstance(v, dict) else function(v) for k, v in fields.items()}
