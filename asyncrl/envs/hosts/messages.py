"""The messages of runners, hosts and the fork server. Observations and actions go through shared memory."""

import signal
import socket
from collections.abc import Iterator
from typing import Any, Generic, Literal, TypeVar

import msgspec
from msgspec.structs import replace

from asyncrl.envs.calls import Payload
from asyncrl.envs.context import Identity
from asyncrl.envs.spaces import EnvSpec, Space
from asyncrl.events import FaultKind, FaultPhase

T = TypeVar("T")

STACK_SIGNAL = signal.SIGUSR2
"""Makes a host write its stack to its stack file."""
PREFIX_BYTES = 8
"""On every socket of ours, a message comes after its length."""
_SPAWN_DESCRIPTORS = 3


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Spawn(_Message):
    """To the fork server: fork a host. Its socket and the pool's two memory files come as descriptors."""

    num_envs: int
    output_path: bytes
    stack_path: bytes


class Create(_Message):
    index: int
    identity: Identity
    expected: EnvSpec | None
    """None for the first env, which sets the spec for the rest."""
    setup: list[Payload]
    """The `EnvCall`s to run on the new env."""
    step_limit: int | None = None
    try_together: bool = False
    """For the first env: whether to find out if it can share a process."""


class Tick(_Message):
    """Carry out the commands in the step buffers."""

    timed: bool = False
    """Reading the CPU clock costs as much as a cheap env's step, so it is done only on request."""


class Call(_Message):
    """Run an `EnvCall` on one env."""

    index: int
    function: Payload


class Close(_Message):
    index: int


class Quit(_Message):
    """Close every env and exit."""


Request = Create | Tick | Call | Close | Quit


class Started(_Message):
    pid: int


class Sharing(msgspec.Struct):
    """What came of trying two instances in one process."""

    verdict: Literal["independent", "observations", "rewards", "unknown"]
    """Or the worst that the second changed for the first."""
    reset_s: float = 0.0
    refusal: str | None = None
    """Why a second instance cannot be used at all."""

    @property
    def disturbs(self) -> bool:
        return self.verdict in ("observations", "rewards")


class EnvTraits(msgspec.Struct):
    """What the first env shows of itself, besides its spec."""

    problem: str | None = None
    """Why a policy that is trained on it would be wrong."""
    declared_actions: Space | None = None
    """These differ from the spec's where a wrapper hides their bounds."""
    sharing: Sharing | None = None
    agents_at_once: int = 1
    """The most that may act in one step, as far as the env tells."""

    def mismatch(self, spec: EnvSpec, made_for: EnvSpec) -> str | None:
        """Say how this env, whose `spec` is given, is unlike the one that a policy was made for, if it is."""
        if made_for.action == self.declared_actions:
            made_for = replace(made_for, action=spec.action)
        return made_for.of_one_env.difference(spec.of_one_env)


class Created(_Message):
    index: int
    spec: EnvSpec | None
    traits: EnvTraits | None
    """Both are sent only where no spec was expected."""


class Failed(_Message):
    index: int
    kind: FaultKind
    phase: FaultPhase
    message: str
    traceback: str = ""


class Refused(_Message):
    """The env cannot be used as configured."""

    index: int
    message: str


class WrongMode(_Message):
    """The env is async and its host is not, or the other way round."""

    index: int
    is_async: bool


class Done(_Message):
    """The last report for each request, with the time that a timed tick took."""

    wall_s: float = 0.0
    cpu_s: float = 0.0
    final_infos: dict[int, dict[str, float]] = {}
    """For each slot whose episode ended, the numbers in its last `info`."""
    slow_s: dict[int, float] = {}
    """In a shared host, the time of each slow call, by instance."""
    result: Payload | None = None
    """The result of an `Call`, unless its env was not there."""
    error: str | None = None
    """What its function raised instead."""


class Exited(_Message):
    """The last report of all. The host and everything that it started are gone."""

    code: int | None
    stack: str = ""


Report = Started | Created | Failed | Refused | WrongMode | Done | Exited

_encode = msgspec.msgpack.Encoder().encode


def framed(message: _Message) -> bytes:
    payload = _encode(message)
    return len(payload).to_bytes(PREFIX_BYTES) + payload


def receive_spawn(connection: socket.socket) -> tuple[Spawn, list[int]] | None:
    """Reads no further than one message, so as to get only its descriptors. None once the socket closes."""
    prefix, descriptors, _, _ = socket.recv_fds(connection, PREFIX_BYTES, _SPAWN_DESCRIPTORS)
    if not prefix:
        return None
    payload = connection.recv(int.from_bytes(prefix), socket.MSG_WAITALL)
    return msgspec.msgpack.decode(payload, type=Spawn), descriptors


class MessageReader(Generic[T]):
    """Reassembles messages of one type from a byte stream."""

    def __init__(self, message_type: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(message_type).decode
        self._buffer = b""

    def feed(self, data: bytes) -> Iterator[T]:
        self._buffer += data
        while len(self._buffer) >= (end := PREFIX_BYTES + int.from_bytes(self._buffer[:PREFIX_BYTES])):
            payload, self._buffer = self._buffer[PREFIX_BYTES:end], self._buffer[end:]
            yield self._decode(payload)
