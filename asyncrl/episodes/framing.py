"""Files made of a signature and checksummed frames, which tell a torn end from damage."""

import struct
from typing import BinaryIO, TypeVar
from zlib import crc32

import msgspec

from asyncrl.errors import FormatError

T = TypeVar("T")

_NUMBER = struct.Struct("<I")
_HEAD = struct.Struct("<QI")  # the payload's length and checksum
_READ_BYTES = 64 << 20


class TornError(FormatError):
    """The file stops short, as it does when its writer is killed."""


class Format(msgspec.Struct, frozen=True):
    name: str
    magic: bytes
    version: int

    def write_header(self, file: BinaryIO, header: msgspec.Struct) -> None:
        _write(file, self.magic + _NUMBER.pack(self.version))
        write_frame(file, msgspec.msgpack.encode(header))

    def read_header(self, file: BinaryIO, kind: type[T]) -> T:
        magic = _read_up_to(file, len(self.magic))
        if magic != self.magic:
            raise FormatError(f"not an asyncrl {self.name}" + ("" if magic else ": it is empty"))
        (version,) = _NUMBER.unpack(_read(file, _NUMBER.size))
        if version != self.version:
            raise FormatError(
                f"the {self.name} is in format {version}, and this asyncrl reads {self.version}: upgrade it"
            )
        try:
            return msgspec.msgpack.decode(read_frame(file), type=kind)
        except msgspec.DecodeError as error:
            raise FormatError(f"the header of the {self.name} is damaged: {error}") from error


def write_frame(file: BinaryIO, payload: bytes | memoryview) -> None:
    head = _HEAD.pack(len(payload), crc32(payload))
    _write(file, head + _NUMBER.pack(crc32(head)))
    _write(file, payload)


def read_frame(file: BinaryIO) -> bytes:
    """The next payload. Raises `TornError` if the file ends first, and `FormatError` for damage."""
    # The head has a checksum of its own. Otherwise a damaged length would pass for a torn end.
    head = _read(file, _HEAD.size)
    _verify(head, *_NUMBER.unpack(_read(file, _NUMBER.size)))
    length, checksum = _HEAD.unpack(head)
    payload = _read(file, length)
    _verify(payload, checksum)
    return payload


def _verify(data: bytes, checksum: int) -> None:
    if crc32(data) != checksum:
        raise FormatError("the file is damaged: a checksum does not match")


def _write(file: BinaryIO, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest:  # an unbuffered file may take only a part
        rest = rest[file.write(rest) :]


def _read(file: BinaryIO, length: int) -> bytes:
    data = _read_up_to(file, length)
    if len(data) < length:
        raise TornError("the file has a torn end: it was cut short, or is still being written")
    return data


def _read_up_to(file: BinaryIO, length: int) -> bytes:
    """Reads in parts, so that memory follows what the file holds and not what it claims."""
    parts = []
    while length and (part := file.read(min(length, _READ_BYTES))):
        parts.append(part)
        length -= len(part)
    return b"".join(parts)
