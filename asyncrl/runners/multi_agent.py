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
from asyncrl.episodes.episode import OPEN, End, Episode, EpisodeResult
from asyncrl.errors import ConfigError
from asyncrl.policies.mapping import GameAssignment, PolicyMapper
from asyncrl.policies.weights import PolicyKey, PolicyWeights, Weights, source_of
from asyncrl.runners.collector import PolicyCollector, Rollout
from asyncrl.runners.recorder import Recorder

_MAX_POLICIES = 1024


class MultiAgentCollector:
    """Slots, steps and episodes are the env's. An agent has a new trajectory each time that it joins."""

    def __init__(
        self,
        pool: EnvPool,
        recorder: Recorder,
        mapper: PolicyMapper,
        policies: PolicyWeights,
        new_collector: Callable[[PolicyKey, Weights, int, int], PolicyCollector],
    ) -> None:
        """`new_collector` takes a policy's key and weights, their version, and a number of slots."""
        self.recorder = recorder
        self._pool, self._mapper, self._policies = pool, mapper, policies
        self._new_collector = new_collector
        self._groups: dict[PolicyKey, AgentSlots] = {}
        self._games: dict[int, _Game] = {}

    async def load(self, policies: PolicyWeights) -> None:
        self._policies = policies
        for key, group in list(self._groups.items()):
            if isinstance(source_of(key), int) and key not in policies.weights and group.is_empty:
                del self._groups[key]  # a snapshot that has left the pool
            else:
                await group.collector.load(policies)

    def record(self, results: Results) -> None:
        self.recorder.add(results, {})
        for slot in results.slots[results.outcomes == STARTED].tolist():
            episode_id = self.recorder.episode_ids.item(slot)
            assignment = self._mapper.assign_game(episode_id, self._pool.episode_seed(slot), self._policies)
            self._games[slot] = _Game(assignment)
        for agent_results in results.agents:
            self._record_agents(agent_results)

    async def choose_actions(self, slots: Array) -> Columns:
        env_actions = np.empty(len(slots), object)
        acting = defaultdict(list)
        for row, slot in enumerate(slots.tolist()):
            game = self._games[slot]
            env_actions[row] = env_action = list[AgentAction]()
            for agent in game.to_act:
                acting[agent.group].append((agent, env_action))
            game.to_act = []
        for group, pairs in acting.items():
            actions = await group.collector.choose_actions(np.array([agent.slot for agent, _ in pairs]))
            key = group.codec.key
            for (agent, env_action), action in zip(pairs, group.codec.pack_actions(actions), strict=True):
                env_action.append(AgentAction(agent.number, agent.name, key, action))
        return {AGENT_ACTIONS: env_actions}

    def complete_result(self, slot: int, result: EpisodeResult, penalty: float | None) -> None:
        game = self._games.pop(slot) if penalty is None else self._games[slot]
        for agent in game.agents.values():
            game.add_return(agent, agent.episode_return + (penalty or 0))
            result.episode_return += penalty or 0
        result.metrics |= {f"return/{name}": total for name, total in game.returns.items()}
        if game.assignment.side is not None:
            theirs = game.opponents_return
            ours = result.episode_return - theirs
            result.metrics |= {
                "games/opponents_return": theirs,
                "games/won": float(ours > theirs),
                "games/drawn": float(ours == theirs),
                "games/lost": float(ours < theirs),
            }
            if self._pool.in_evaluation:
                result.episode_return = ours

    def end(self, slots: Array, end: End, *, drop: bool = False) -> None:
        self.recorder.end(slots, end, drop=drop)
        for agent in self._end_games(slots):
            agent.group.collector.end(np.array([agent.slot]), end, drop=drop)

    def terminate(self, slots: Array, reward: float) -> None:
        """Each agent that was still playing gets the reward."""
        playing = np.array([len(self._games[slot].agents) for slot in slots.tolist()])
        self.recorder.add(replace(self.recorder.failed_steps(slots, reward), rewards=playing * reward), {})
        for agent in self._end_games(slots):
            agent.group.collector.terminate(np.array([agent.slot]), reward)

    def pop_rollouts(self, steps: int, *, as_episodes: bool) -> Iterator[Rollout]:
        """Each policy's collector gives all that it holds, which may run a little past `steps`."""
        rollout = Rollout(0, [], [])
        for chunks in self.recorder.pop_chunks(steps):
            rollout.env_steps += chunks.steps
            rollout.episodes += chunks.episodes(lambda _: None, lambda _: None) if as_episodes else []
        by_id = {episode.id: episode for episode in rollout.episodes}
        for key, group in self._groups.items():
            for chunks, trajectories in group.pop_chunks(as_episodes=as_episodes):
                if self._mapper.learns(key):
                    rollout.chunks.append((group.collector.name, group.codec.spec, chunks))
                for owner, trajectory in trajectories:
                    if owner.episode_id not in by_id:  # its env step is still held
                        by_id[owner.episode_id] = Episode.empty(owner.episode_id, owner.env_index)
                        rollout.episodes.append(by_id[owner.episode_id])
                    by_id[owner.episode_id].trajectories.append(trajectory)
        yield rollout

    def _record_agents(self, results: AgentResults) -> None:
        by_group: defaultdict[AgentSlots, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        joined, left = [], []
        for row, (slot, step) in enumerate(zip(results.rows.slots.tolist(), results.steps, strict=True)):
            game = self._games[slot]
            if step.outcome == STARTED:
                joined.append((slot, self._add_agent(game, step, results.codec)))
            agent = game.agents[step.agent_number]
            agent.episode_return += step.reward
            rows, agent_slots = by_group[agent.group]
            rows.append(row)
            agent_slots.append(agent.slot)
            if step.outcome < TERMINATED:
                game.to_act.append(agent)
            else:
                left.append((game, agent))
        for group, (rows, agent_slots) in by_group.items():
            part = results.rows if len(by_group) == 1 else results.rows.select(np.array(rows))
            group.collector.record(replace(part, slots=np.array(agent_slots)))
        for slot, agent in joined:
            episode_id = self._games[slot].assignment.episode_id
            owner = _Owner(episode_id, self.recorder.first_env_index + slot, agent.name)
            trajectory = agent.group.set_owner(agent.slot, owner)
            if trajectory is not None and self.recorder.callback_episodes:
                self.recorder.callback_episodes[slot].trajectories.append(trajectory)
        for game, agent in left:
            del game.agents[agent.number]
            agent.group.release(agent.slot)
            game.add_return(agent, agent.episode_return)

    def _add_agent(self, game: "_Game", step: AgentStep, codec: AgentCodec) -> "_Agent":
        key = self._mapper.policy_for(game.assignment, step.agent, codec.spec)
        if key not in self._groups:
            if len(self._groups) >= _MAX_POLICIES:
                raise ConfigError(
                    f"multi_agent.policy_mapping has given over {_MAX_POLICIES} policies: share some"
                )
            policies = self._policies if key in self._policies.weights else game.assignment.policies
            weights = self._mapper.weights_for(key, codec.spec, policies)
            collector = self._new_collector(key, weights, self._policies.version, self._pool.size)
            policy_codec = codec if weights.spec == codec.spec else AgentCodec(weights.spec)
            self._groups[key] = AgentSlots(collector, policy_codec)
        group = self._groups[key]
        if group.codec.key != codec.key:
            difference = group.codec.spec.difference(codec.spec)
            raise ConfigError(f"the agent {step.agent!r} does not suit the policy {str(key)!r}: {difference}")
        game.agents[step.agent_number] = agent = _Agent(step.agent_number, step.agent, group, group.acquire())
        return agent

    def _end_games(self, slots: Array) -> Iterator["_Agent"]:
        """Yield each agent that was still playing, and then release its slot."""
        for slot in slots.tolist():
            for agent in self._games.pop(slot).agents.values():
                yield agent
                agent.group.release(agent.slot)


class _Owner(Struct, gc=False):
    """The env's episode and the agent that a trajectory belongs to."""

    episode_id: int
    env_index: int
    agent: str


class AgentSlots:
    """The group of agents that share a policy. Each has a slot in that policy's collector while it plays."""

    def __init__(self, collector: PolicyCollector, codec: AgentCodec) -> None:
        self.collector, self.codec = collector, codec
        self._free = list(range(len(collector.recorder.latest)))
        self._owners: dict[int, _Owner] = {}

    @property
    def is_empty(self) -> bool:
        return not self._owners

    def acquire(self) -> int:
        if not self._free:
            size = len(self.collector.recorder.latest)
            self._free = list(range(size, 2 * size))
            self.collector.grow(2 * size)
        return self._free.pop()

    def release(self, slot: int) -> None:
        self._free.append(slot)

    def set_owner(self, slot: int, owner: _Owner) -> Episode | None:
        """For the trajectory that has just begun in `slot`. Return it, if callbacks want it."""
        recorder = self.collector.recorder
        self._owners[recorder.episode_ids.item(slot)] = owner
        return self._named(recorder.callback_episodes[slot], owner) if recorder.callback_episodes else None

    def pop_chunks(self, *, as_episodes: bool) -> Iterator[tuple[Chunks, list[tuple[_Owner, Episode]]]]:
        """Remove all that the collector holds, and the owners of the trajectories that have ended."""
        if not self._owners:
            return
        for rollout in self.collector.pop_rollouts(self.collector.recorder.steps, as_episodes=as_episodes):
            [(_, _, chunks)] = rollout.chunks
            owners = [self._owners[key] for key in chunks.episode_ids.tolist()]
            for key in chunks.episode_ids[chunks.ends != OPEN].tolist():
                del self._owners[key]
            trajectories = [(o, self._named(e, o)) for o, e in zip(owners, rollout.episodes, strict=False)]
            yield replace(chunks, env_indices=np.array([owner.env_index for owner in owners])), trajectories

    def _named(self, trajectory: Episode, owner: _Owner) -> Episode:
        trajectory.agent, trajectory.env_index = owner.agent, owner.env_index
        trajectory.policy = self.collector.name
        return trajectory


@dataclass(slots=True, eq=False)
class _Agent:
    number: int
    """An agent that leaves a game and joins it again has the same name, and a new number."""
    name: str
    group: AgentSlots
    slot: int
    episode_return: float = 0.0


@dataclass(slots=True, eq=False)
class _Game:
    assignment: GameAssignment
    agents: dict[int, _Agent] = field(default_factory=dict)
    to_act: list[_Agent] = field(default_factory=list)
    returns: dict[str, float] = field(default_factory=dict)
    """Of the trajectories that have ended, by policy."""
    opponents_return: float = 0.0

    def add_return(self, agent: _Agent, value: float) -> None:
        if self.assignment.side is None or agent.name in self.assignment.side:
            policy = agent.group.collector.name
            self.returns[policy] = self.returns.get(policy, 0.0) + value
        else:
            self.opponents_return += value
