"""What has come back from the envs, in arrays, and the check of its values."""

from collections import defaultdict
from functools import lru_cache

import msgspec
import numpy as np

from asyncrl.envs.agent_steps import AgentBuffers, AgentCodec, AgentStep
from asyncrl.envs.shared_memory import TERMINATED, StepBuffers
from asyncrl.envs.spaces import MASK_KEY, EnvSpec
from asyncrl.episodes.chunks import Array, Columns, take

_LARGEST = float(np.finfo(np.float32).max)


class Results(msgspec.Struct):
    """One new observation for each of `slots`. The arrays are copies, and their values have been checked."""

    slots: Array
    outcomes: Array
    observations: Columns
    rewards: Array
    masks: Array
    agents: "tuple[AgentResults, ...]" = ()
    """A multi-agent env has no observation of its own, and its reward is the sum over its agents."""

    @property
    def parts(self) -> "list[Results]":
        """These, and those of each group of agents with the same spaces."""
        return [self, *(agents.rows for agents in self.agents)]

    def select(self, rows: Array) -> "Results":
        observations, masks = take(self.observations, rows), self.masks[rows]
        return Results(self.slots[rows], self.outcomes[rows], observations, self.rewards[rows], masks)


class AgentResults(msgspec.Struct):
    """The steps of all the agents with the same spaces. A slot appears in `rows` once for each of them."""

    codec: AgentCodec
    steps: list[AgentStep]
    rows: Results

    def problems(self) -> dict[int, str]:
        """What is wrong, by slot."""
        rows = self.rows
        live = rows.outcomes < TERMINATED
        found = _check_for(self.codec).problems(rows.observations, rows.rewards, rows.masks, live)
        return {rows.slots.item(row): f"agent {self.steps[row].agent}: {text}" for row, text in found.items()}


class ValueCheck:
    """Finds values that must not be trained on, over many rows at once."""

    def __init__(self, spec: EnvSpec) -> None:
        leaves = spec.observation.leaves
        self._floats = [leaf.name for leaf in leaves if np.dtype(leaf.dtype).kind == "f"]
        self._ranges = {
            leaf.name: (np.array(leaf.starts), np.add(leaf.starts, leaf.sizes))
            for leaf in spec.observation.discrete_leaves
        }
        self._mask_starts = np.array(spec.mask_starts)

    def problems(self, observations: Columns, rewards: Array, masks: Array, live: Array) -> dict[int, str]:
        """Say what is wrong with each bad row. `live` marks the rows whose episodes go on."""
        found: dict[int, str] = {}
        for name, values in (("the reward", rewards), *((name, observations[name]) for name in self._floats)):
            fine = np.isfinite(values) if values.itemsize <= 4 else np.abs(values) <= _LARGEST
            if np.count_nonzero(fine) < fine.size:
                found |= _describe_bad_rows(values, fine, name, "NaN, Inf or too large for float32")
        for name, (low, high) in self._ranges.items():
            values = observations[name].reshape(len(rewards), len(low))
            fine = (values >= low) & (values < high)
            if np.count_nonzero(fine) < fine.size:
                found |= _describe_bad_rows(values, fine, name, "outside its space")
        if np.count_nonzero(masks) < masks.size:
            stuck = live & ~np.logical_or.reduceat(masks, self._mask_starts, axis=1).all(1)
            problem = f"{MASK_KEY} is empty: it allows no action, but the episode has not ended"
            found |= dict.fromkeys(np.flatnonzero(stuck).tolist(), problem)
        return found


def _describe_bad_rows(values: Array, fine: Array, name: str, problem: str) -> dict[int, str]:
    values, fine = values.reshape(len(values), -1), fine.reshape(len(values), -1)
    rows = np.flatnonzero(~fine.all(1)).tolist()
    return {row: f"{name} holds {values[row][~fine[row]][0]!s}, which is {problem}" for row in rows}


@lru_cache(64)
def _check_for(codec: AgentCodec) -> ValueCheck:
    return ValueCheck(codec.spec)


def read_results(buffers: StepBuffers, slots: Array) -> Results:
    """Copies of these slots' rows, unchecked, and without the agents' steps."""
    observations, masks = take(buffers.observations, slots), buffers.masks.take(slots, 0)
    return Results(slots, buffers.outcomes[slots], observations, buffers.rewards[slots], masks)


def read_agents(
    buffers: StepBuffers, slots: Array, codecs: dict[int, AgentCodec]
) -> tuple[AgentResults, ...]:
    """Group these slots' agent steps by their spaces. The codecs of new spaces are added to `codecs`."""
    groups: defaultdict[int, tuple[list[int], list[AgentStep]]] = defaultdict(lambda: ([], []))
    agent_buffers = AgentBuffers(buffers)
    for slot in slots.tolist():
        for step in agent_buffers.read_steps(slot):
            group_slots, steps = groups[step.codec_key]
            group_slots.append(slot)
            steps.append(step)
    for key, (_, steps) in groups.items():
        if key not in codecs:
            encoded = next(step.spec for step in steps if step.spec)
            codecs[key] = AgentCodec(msgspec.msgpack.decode(encoded, type=EnvSpec))
    return tuple(_in_columns(codecs[key], group_slots, steps) for key, (group_slots, steps) in groups.items())


def _in_columns(codec: AgentCodec, slots: list[int], steps: list[AgentStep]) -> AgentResults:
    packed = np.frombuffer(b"".join([step.observation for step in steps]), codec.observation)
    rows = Results(
        slots=np.array(slots),
        outcomes=np.array([step.outcome for step in steps], np.uint8),
        observations={leaf.name: packed[leaf.name].copy() for leaf in codec.spec.observation.leaves},
        rewards=np.array([step.reward for step in steps]),
        masks=packed[MASK_KEY].copy(),
    )
    return AgentResults(codec, steps, rows)
