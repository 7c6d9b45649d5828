"""The collector of a multi-agent runner, which gives each agent a slot in its policy's collector."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from asyncrl.envs.agent_steps import AGENT_ACTIONS, AgentAction, AgentCodec, AgentStep
from asyncrl.envs.pool import EnvPool
from asyncrl.envs.results import AgentResults, Results
from asyncrl.envs.shared_memory import STARTED, TERMINATED
from asyncrl.episodes.chunks import Array, Chunks, Columns
from asyncrl.episodes.episode import OPEN, End, Episode
from asyncrl.episodes.results import EpisodeResult
from asyncrl.errors import ConfigError
from asyncrl.policies.mapping import GameAssignment, PolicyMapper
from asyncrl.policies.weights import SNAPSHOT_MARK, PolicyWeights, Weights
from asyncrl.runners.collector import PolicyCollector, Rollout
from asyncrl.runners.recorder import Recorder

_MOST_POLICIES = 1024


class Label(Struct, gc=False):
    """Whose trajectory one is."""

    episode_id: int
    env_index: int
    agent: str


class AgentSlots:
    def __init__(self, lane: PolicyCollector, kind: AgentCodec) -> None:
        self.lane, self.kind = lane, kind
        self._size = len(lane.recorder.latest)
        self._free = list(range(self._size))
        self._labels: dict[int, Label] = {}

    @property
    def is_empty(self) -> bool:
        return not self._labels

    def occupy(self) -> int:
        if not self._free:
            self._free, self._size = list(range(self._size, 2 * self._size)), 2 * self._size
            self.lane.recorder.grow(self._size)
            self.lane.actor.players.grow(self._size)
        return self._free.pop()

    def vacate(self, index: int) -> None:
        self._free.append(index)

    def label(self, index: int, label: Label) -> Episode | None:
        """Label the trajectory that has just begun at `index`. Return its transcript, if those are kept."""
        recorder = self.lane.recorder
        self._labels[recorder.episode_ids.item(index)] = label
        return None if recorder.transcripts is None else self._named(recorder.transcripts[index], label)

    def take(self, *, as_episodes: bool) -> Iterator[tuple[Chunks, list[tuple[Label, Episode]]]]:
        """All that the lane holds. A label goes with the end of its trajectory."""
        for harvest in (
            self.lane.take(self.lane.recorder.steps, as_episodes=as_episodes) if self._labels else ()
        ):
            [(_, _, chunks)] = harvest.chunks
            labels = [self._labels[key] for key in chunks.episode_ids.tolist()]
            for key in chunks.episode_ids[chunks.ends != OPEN].tolist():
                del self._labels[key]
            trajectories = [
                (label, self._named(e, label)) for label, e in zip(labels, harvest.episodes, strict=False)
            ]
            yield replace(chunks, env_indices=np.array([label.env_index for label in labels])), trajectories

    def _named(self, trajectory: Episode, label: Label) -> Episode:
        trajectory.agent, trajectory.policy, trajectory.env_index = (
            label.agent,
            self.lane.name,
            label.env_index,
        )
        return trajectory


@dataclass(slots=True, eq=False)
class _Seat:
    life: int
    agent: str
    bench: AgentSlots
    index: int
    total: float = 0.0


@dataclass(slots=True, eq=False)
class _Game:
    cast: GameAssignment
    seats: dict[int, _Seat] = field(default_factory=dict)
    to_move: list[_Seat] = field(default_factory=list)
    returns: dict[str, float] = field(default_factory=dict)
    """Of the lives that are over, by policy."""
    opponents_return: float = 0.0

    def count(self, seat: _Seat, total: float) -> None:
        if self.cast.side is None or seat.agent in self.cast.side:
            self.returns[seat.bench.lane.name] = self.returns.get(seat.bench.lane.name, 0.0) + total
        else:
            self.opponents_return += total


class MultiAgentCollector:
    """Slots, steps and episodes are the env's. Below them, each life of an agent is a trajectory."""

    def __init__(
        self,
        pool: EnvPool,
        recorder: Recorder,
        casting: PolicyMapper,
        policies: PolicyWeights,
        new_lane: Callable[[str, Weights, int, int], PolicyCollector],
    ) -> None:
        """`new_lane` takes a policy's name and weights, their version, and a number of slots."""
        self.recorder = recorder
        self._pool, self._casting, self._policies, self._new_lane = pool, casting, policies, new_lane
        self._benches: dict[str, AgentSlots] = {}
        self._games: dict[int, _Game] = {}

    async def load(self, policies: PolicyWeights) -> None:
        self._policies = policies
        for name, bench in list(self._benches.items()):
            if (
                name.partition(SNAPSHOT_MARK)[2].isdecimal()
                and name not in policies.weights
                and bench.is_empty
            ):
                del self._benches[name]  # a snapshot that has left the pool
            else:
                await bench.lane.load(policies)

    def record(self, results: Results) -> None:
        self.recorder.add(results, {})
        for slot in results.slots[results.outcomes == STARTED].tolist():
            episode_id = self.recorder.episode_ids.item(slot)
            self._games[slot] = _Game(
                self._casting.begin(episode_id, self._pool.episode_seed(slot), self._policies)
            )
        for agents in results.agents:
            self._record_turns(agents)

    async def decide(self, slots: Array) -> Columns:
        moves, movers = np.empty(len(slots), object), defaultdict(list)
        for place, slot in enumerate(slots.tolist()):
            game, letters = self._games[slot], list[AgentAction]()
            for seat in game.to_move:
                movers[seat.bench].append((seat, letters))
            moves[place], game.to_move = letters, []
        for bench, pairs in movers.items():
            actions, key = (
                await bench.lane.decide(np.array([seat.index for seat, _ in pairs])),
                bench.kind.key,
            )
            for (seat, letters), action in zip(pairs, bench.kind.pack_actions(actions), strict=True):
                letters.append(AgentAction(seat.life, seat.agent, key, action))
        return {AGENT_ACTIONS: moves}

    def complete(self, slot: int, score: EpisodeResult, penalty: float | None) -> None:
        game = self._games.pop(slot) if penalty is None else self._games[slot]
        for seat in game.seats.values():
            game.count(seat, seat.total + (penalty or 0))
            score.episode_return += penalty or 0
        score.metrics |= {f"return/{name}": total for name, total in game.returns.items()}
        if game.cast.side is not None:
            theirs = game.opponents_return
            ours = score.episode_return - theirs
            score.metrics |= {
                "games/opponents_return": theirs,
                "games/won": float(ours > theirs),
                "games/drawn": float(ours == theirs),
                "games/lost": float(ours < theirs),
            }
            if self._pool.in_evaluation:
                score.episode_return = ours

    def end(self, slots: Array, end: End, *, drop: bool = False) -> None:
        self.recorder.end(slots, end, drop=drop)
        for seat in self._vacate(slots):
            seat.bench.lane.end(np.array([seat.index]), end, drop=drop)

    def terminate(self, slots: Array, reward: float) -> None:
        """Each agent that was still playing gets the reward."""
        playing = np.array([len(self._games[slot].seats) for slot in slots.tolist()])
        self.recorder.add(replace(self.recorder.failed_steps(slots, reward), rewards=playing * reward), {})
        for seat in self._vacate(slots):
            seat.bench.lane.terminate(np.array([seat.index]), reward)

    def take(self, steps: int, *, as_episodes: bool) -> Iterator[Rollout]:
        """The lanes give all that they hold, which may be a few turns more than those of `steps`."""
        harvest = Rollout(0, [], [])
        for chunks in self.recorder.take(steps):
            harvest.env_steps += chunks.steps
            harvest.episodes += chunks.episodes(lambda _: None, lambda _: None) if as_episodes else []
        by_id = {episode.id: episode for episode in harvest.episodes}
        for name, bench in self._benches.items():
            for chunks, trajectories in bench.take(as_episodes=as_episodes):
                if self._casting.learns(name):
                    harvest.chunks.append((name, bench.kind.spec, chunks))
                for label, trajectory in trajectories:
                    if label.episode_id not in by_id:  # its env step is still held
                        by_id[label.episode_id] = _stepless(label)
                        harvest.episodes.append(by_id[label.episode_id])
                    by_id[label.episode_id].trajectories.append(trajectory)
        yield harvest

    def _record_turns(self, agents: AgentResults) -> None:
        groups: defaultdict[AgentSlots, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        joined, left = [], []
        for row, (slot, turn) in enumerate(zip(agents.rows.slots.tolist(), agents.turns, strict=True)):
            game = self._games[slot]
            if turn.outcome == STARTED:
                joined.append((slot, self._seat(game, turn, agents.kind)))
            seat = game.seats[turn.life]
            seat.total += turn.reward
            rows, indices = groups[seat.bench]
            rows.append(row)
            indices.append(seat.index)
            if turn.outcome < TERMINATED:
                game.to_move.append(seat)
            else:
                left.append((game, seat))
        for bench, (rows, indices) in groups.items():
            part = agents.rows if len(groups) == 1 else agents.rows.take(np.array(rows))
            bench.lane.record(replace(part, slots=np.array(indices)))
        for slot, seat in joined:
            label = Label(self._games[slot].cast.episode_id, self.recorder.first_env_index + slot, seat.agent)
            if (trajectory := seat.bench.label(seat.index, label)) is not None and self.recorder.transcripts:
                self.recorder.transcripts[slot].trajectories.append(trajectory)
        for game, seat in left:
            del game.seats[seat.life]
            seat.bench.vacate(seat.index)
            game.count(seat, seat.total)

    def _seat(self, game: _Game, turn: AgentStep, kind: AgentCodec) -> _Seat:
        name = self._casting.policy_for(game.cast, turn.agent, kind.spec)
        if name not in self._benches:
            if len(self._benches) >= _MOST_POLICIES:
                raise ConfigError(
                    f"multi_agent.policy_mapping has given over {_MOST_POLICIES} policies: share some"
                )
            policies = self._policies if name in self._policies.weights else game.cast.policies
            weights = self._casting.weights_for(name, kind.spec, policies)
            lane = self._new_lane(name, weights, self._policies.version, self._pool.size)
            self._benches[name] = AgentSlots(
                lane, kind if weights.spec == kind.spec else AgentCodec(weights.spec)
            )
        bench = self._benches[name]
        if bench.kind.key != kind.key:
            difference = bench.kind.spec.difference(kind.spec)
            raise ConfigError(f"the agent {turn.agent!r} does not suit the policy {name!r}: {difference}")
        game.seats[turn.life] = seat = _Seat(turn.life, turn.agent, bench, bench.occupy())
        return seat

    def _vacate(self, slots: Array) -> Iterator[_Seat]:
        for slot in slots.tolist():
            for seat in self._games.pop(slot).seats.values():
                yield seat
                seat.bench.vacate(seat.index)


def _stepless(label: Label) -> Episode:
    return Episode(
        id=label.episode_id, observations=None, actions=None, rewards=np.zeros(0), env_index=label.env_index
    )
