"""How the observations and actions of a multi-agent env pass through shared memory.

Their number and their spaces may change at any step, so they cannot have rows of their own. Each slot has
a byte buffer instead: the host writes an `AgentStep` there for each agent, and gets `AgentAction`s back.
"""

import hashlib
from typing import Any

import msgspec
import numpy as np

from asyncrl.envs.shared_memory import StepBuffers
from asyncrl.envs.spaces import MASK_KEY, EnvSpec
from asyncrl.envs.validation import BadData, find_mask, flat_mask, leaf_value
from asyncrl.episodes.chunks import Array, Columns

AGENT_ACTIONS = "agent_actions"
"""The one action column of a multi-agent env: for each slot, a list of `AgentAction`."""


class AgentStep(msgspec.Struct, array_like=True, gc=False):
    """One new observation of one agent."""

    agent_number: int
    """Numbers the agents as they join this episode. One that leaves and returns gets a new number."""
    agent: str
    codec_key: int
    outcome: int
    reward: float
    observation: bytes
    spec: bytes = b""
    """Sent with an agent's first observation."""


class AgentAction(msgspec.Struct, array_like=True, gc=False):
    agent_number: int
    agent: str
    codec_key: int
    action: bytes


class AgentCodec:
    """One pair of spaces, and how an observation and an action of them lie in bytes."""

    def __init__(self, spec: EnvSpec) -> None:
        self.spec = spec
        self._no_mask = b"\1" * spec.mask_size
        self.encoded = msgspec.msgpack.encode(spec)
        self.key = int.from_bytes(hashlib.blake2b(self.encoded, digest_size=7).digest())
        fields = [(leaf.name, leaf.dtype, leaf.shape) for leaf in spec.observation.leaves]
        self.observation = np.dtype([*fields, (MASK_KEY, "?", (spec.mask_size,))])
        self._action = np.dtype([(leaf.name, leaf.dtype, leaf.shape) for leaf in spec.action.leaves])
        first = spec.action.leaves[0]
        self._is_discrete = first.is_one_discrete and not first.path
        self._unpacked: dict[bytes, Any] = {}
        """Unpacked actions that cannot be changed, and so can be given again."""
        self._arrays = {leaf.name for leaf in spec.action.leaves if not leaf.is_one_discrete}

    def pack_actions(self, actions: Columns) -> list[bytes]:
        rows = np.empty(len(next(iter(actions.values()))), self._action)
        for name, column in actions.items():
            rows[name] = column
        packed: list[bytes] = rows.view(f"V{self._action.itemsize}").tolist()
        return packed

    def unpack_action(self, packed: bytes) -> Any:
        if (action := self._unpacked.get(packed)) is None:
            row = np.frombuffer(packed, self._action)[0]
            names = self._action.names or ()
            parts = {key: np.array(row[key]) if key in self._arrays else row[key] for key in names}
            action = self.spec.action.nest(parts)
            if self._is_discrete:
                self._unpacked[packed] = action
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
        self._memory, self._sizes = buffers.agent_data.reshape(-1).data, buffers.agent_data_sizes.data
        self._capacity = buffers.agent_data.shape[1]

    def write(self, slot: int, items: list[AgentStep] | list[AgentAction]) -> None:
        message, start = _encode(items), slot * self._capacity
        if len(message) > self._capacity:
            problem = f"the agents' observations take {len(message):,} bytes"
            raise BadData(f"{problem}, and the limit is {self._capacity:,}")
        self._memory[start : start + len(message)], self._sizes[slot] = message, len(message)

    def read_steps(self, slot: int) -> list[AgentStep]:
        start = slot * self._capacity
        return _decode_steps(self._memory[start : start + self._sizes[slot]])

    def read_actions(self, slot: int) -> list[AgentAction]:
        start = slot * self._capacity
        return _decode_actions(self._memory[start : start + self._sizes[slot]])


def write_actions(buffers: StepBuffers, slots: Array, actions: Columns) -> None:
    """In the slots' rows, or for a multi-agent env in their agent buffers."""
    if AGENT_ACTIONS not in actions:
        for name, column in actions.items():
            buffers.actions[name][slots] = column
        return
    agent_buffers = AgentBuffers(buffers)
    for slot, agent_actions in zip(slots.tolist(), actions[AGENT_ACTIONS].tolist(), strict=True):
        agent_buffers.write(slot, agent_actions)


_encode = msgspec.msgpack.Encoder().encode
_decode_steps = msgspec.msgpack.Decoder(list[AgentStep]).decode
_decode_actions = msgspec.msgpack.Decoder(list[AgentAction]).decode
