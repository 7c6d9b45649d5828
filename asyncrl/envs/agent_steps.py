"""How the agents of a multi-agent env cross the board.

Their number and their spaces may change at any step, so they cannot have rows of their own. Each slot has
a mailbox instead: the host leaves a `AgentStep` there for each agent, and gets `AgentAction`s back.
"""

import hashlib
from typing import Any

import msgspec
import numpy as np

from asyncrl.envs.shared_memory import StepBuffers
from asyncrl.envs.spaces import MASK_KEY, ChoiceLeaf, EnvSpec
from asyncrl.envs.validation import BadData, ValueCheck, find_mask, flat_mask, leaf_value
from asyncrl.episodes.chunks import Array, Columns

AGENT_ACTIONS = "moves"
"""The one action column of a multi-agent env: for each slot, a list of `AgentAction`."""


class AgentStep(msgspec.Struct, array_like=True, gc=False):
    """One new observation of one agent."""

    life: int
    """Counts the agents that have joined this episode. One that leaves and returns has a new life."""
    agent: str
    kind: int
    outcome: int
    reward: float
    observation: bytes
    spec: bytes = b""
    """Sent with a life's first turn."""


class AgentAction(msgspec.Struct, array_like=True, gc=False):
    life: int
    agent: str
    kind: int
    action: bytes


class AgentCodec:
    """One pair of spaces, and how an observation and an action of them lie in bytes."""

    def __init__(self, spec: EnvSpec) -> None:
        self.spec, self.check = spec, ValueCheck(spec)
        self._no_mask = b"\1" * spec.mask_size
        self.encoded = msgspec.msgpack.encode(spec)
        self.key = int.from_bytes(hashlib.blake2b(self.encoded, digest_size=7).digest())
        seen = [(leaf.name, leaf.dtype, leaf.shape) for leaf in spec.observation.leaves]
        self.observation = np.dtype([*seen, (MASK_KEY, "?", (spec.mask_size,))])
        self._action = np.dtype([(leaf.name, leaf.dtype, leaf.shape) for leaf in spec.action.leaves])
        first = spec.action.leaves[0]
        self._is_discrete = not first.path and not first.shape and isinstance(first, ChoiceLeaf)
        self._choices: dict[bytes, Any] = {}
        """Unpacked actions that cannot be changed, and so can be given again."""
        self._arrays = {
            leaf.name for leaf in spec.action.leaves if leaf.shape or not isinstance(leaf, ChoiceLeaf)
        }

    def pack_actions(self, actions: Columns) -> list[bytes]:
        rows = np.empty(len(next(iter(actions.values()))), self._action)
        for name, column in actions.items():
            rows[name] = column
        packed: list[bytes] = rows.view(f"V{self._action.itemsize}").tolist()
        return packed

    def unpack_action(self, packed: bytes) -> Any:
        if (action := self._choices.get(packed)) is None:
            row = np.frombuffer(packed, self._action)[0]
            parts = {
                name: np.array(row[name]) if name in self._arrays else row[name] for name in row.dtype.names
            }
            action = self.spec.action.nest(parts)
            if self._is_discrete:
                self._choices[packed] = action
        return action

    def pack_observation(self, observation: Any, info: Any) -> bytes:
        """Raises `BadData` if it does not fit."""
        packed = b""
        for leaf in self.spec.observation.leaves:
            packed += leaf_value(leaf, observation, leaf.shape).tobytes()
        mask = find_mask(observation, info) if self._no_mask else None
        return packed + (self._no_mask if mask is None else flat_mask(self.spec, mask).tobytes())


class AgentBuffers:
    def __init__(self, buffers: StepBuffers) -> None:
        self._memory, self._sizes = buffers.mail.reshape(-1).data, buffers.mail_sizes.data
        self._room = buffers.mail.shape[1]

    def write(self, slot: int, letters: list[AgentStep] | list[AgentAction]) -> None:
        message, start = _encode(letters), slot * self._room
        if len(message) > self._room:
            raise BadData(
                f"the agents' observations take {len(message):,} bytes, and the limit is {self._room:,}"
            )
        self._memory[start : start + len(message)], self._sizes[slot] = message, len(message)

    def turns(self, slot: int) -> list[AgentStep]:
        return _decode_turns(self._memory[slot * self._room : slot * self._room + self._sizes[slot]])

    def moves(self, slot: int) -> list[AgentAction]:
        return _decode_moves(self._memory[slot * self._room : slot * self._room + self._sizes[slot]])


def write_actions(buffers: StepBuffers, slots: Array, actions: Columns) -> None:
    """In the slots' rows, or for a multi-agent env in their mailboxes."""
    if AGENT_ACTIONS not in actions:
        for name, column in actions.items():
            buffers.actions[name][slots] = column
        return
    mailboxes = AgentBuffers(buffers)
    for slot, moves in zip(slots.tolist(), actions[AGENT_ACTIONS].tolist(), strict=True):
        mailboxes.write(slot, moves)


_encode = msgspec.msgpack.Encoder().encode
_decode_turns = msgspec.msgpack.Decoder(list[AgentStep]).decode
_decode_moves = msgspec.msgpack.Decoder(list[AgentAction]).decode
