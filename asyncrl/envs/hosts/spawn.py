"""The one request that a template takes."""

import signal
import socket
from collections.abc import Sequence

import msgspec

STACK_SIGNAL = signal.SIGUSR2
"""Makes a host write its stack to its stack file."""

_PREFIX = 4
_DESCRIPTORS = 3


class Spawn(msgspec.Struct):
    """Fork a host. Its socket and the pool's two memory files come along as descriptors."""

    num_envs: int
    output_path: bytes
    stack_path: bytes

    def send(self, connection: socket.socket, descriptors: Sequence[int]) -> None:
        payload = msgspec.msgpack.encode(self)
        socket.send_fds(connection, [len(payload).to_bytes(_PREFIX) + payload], descriptors)

    @classmethod
    def receive(cls, connection: socket.socket) -> "tuple[Spawn, list[int]] | None":
        """None once the trainer has closed its end."""
        prefix, descriptors, _, _ = socket.recv_fds(connection, _PREFIX, _DESCRIPTORS)
        if not prefix:
            return None
        payload = connection.recv(int.from_bytes(prefix), socket.MSG_WAITALL)
        return msgspec.msgpack.decode(payload, type=cls), descriptors
