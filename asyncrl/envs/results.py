"""What has come back from the envs, in arrays."""

from collections import defaultdict

import msgspec
import numpy as np

from asyncrl.envs.agent_steps import AgentBuffers, AgentCodec, AgentStep
from asyncrl.envs.shared_memory import TERMINATED, StepBuffers
from asyncrl.envs.spaces import MASK_KEY, EnvSpec
from asyncrl.episodes.chunks import Array, Columns, take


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
        """These, and those of each kind of agent."""
        return [self, *(agents.rows for agents in self.agents)]

    def take(self, rows: Array) -> "Results":
        observations = take(self.observations, rows)
        return Results(
            self.slots[rows], self.outcomes[rows], observations, self.rewards[rows], self.masks[rows]
        )


class AgentResults(msgspec.Struct):
    """The turns of all the agents of one kind. A slot appears in `rows` once for each of them."""

    kind: AgentCodec
    turns: list[AgentStep]
    rows: Results

    def problems(self) -> dict[int, str]:
        """What is wrong, by slot."""
        rows = self.rows
        found = self.kind.check.problems(
            rows.observations, rows.rewards, rows.masks, rows.outcomes < TERMINATED
        )
        return {rows.slots.item(row): f"agent {self.turns[row].agent}: {text}" for row, text in found.items()}


def read_results(buffers: StepBuffers, slots: Array) -> Results:
    """Copies of these slots' rows, unchecked, and without the agents' turns."""
    observations = take(buffers.observations, slots)
    return Results(
        slots, buffers.outcomes[slots], observations, buffers.rewards[slots], buffers.masks.take(slots, 0)
    )


def read_agents(buffers: StepBuffers, slots: Array, kinds: dict[int, AgentCodec]) -> tuple[AgentResults, ...]:
    """Sort these slots' turns by kind. New kinds are added to `kinds`."""
    groups: defaultdict[int, tuple[list[int], list[AgentStep]]] = defaultdict(lambda: ([], []))
    mailboxes = AgentBuffers(buffers)
    for slot in slots.tolist():
        for turn in mailboxes.turns(slot):
            homes, turns = groups[turn.kind]
            homes.append(slot)
            turns.append(turn)
    for key, (_, turns) in groups.items():
        if key not in kinds:
            kinds[key] = AgentCodec(
                msgspec.msgpack.decode(next(t.spec for t in turns if t.spec), type=EnvSpec)
            )
    return tuple(_in_columns(kinds[key], homes, turns) for key, (homes, turns) in groups.items())


def _in_columns(kind: AgentCodec, slots: list[int], turns: list[AgentStep]) -> AgentResults:
    packed = np.frombuffer(b"".join([turn.observation for turn in turns]), kind.observation)
    rows = Results(
        slots=np.array(slots),
        outcomes=np.array([turn.outcome for turn in turns], np.uint8),
        observations={leaf.name: packed[leaf.name].copy() for leaf in kind.spec.observation.leaves},
        rewards=np.array([turn.reward for turn in turns]),
        masks=packed[MASK_KEY].copy(),
    )
    return AgentResults(kind, turns, rows)
