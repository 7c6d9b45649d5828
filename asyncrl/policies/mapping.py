"""Which policy plays which agent."""

import re
import zlib
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, Final

import msgspec

from asyncrl.config import Config
from asyncrl.config.imports import load, signature_of
from asyncrl.envs.spaces import EnvSpec
from asyncrl.errors import ConfigError
from asyncrl.policies.policy import Policy
from asyncrl.policies.weights import Opponent, PolicyKey, PolicySpec, PolicyWeights, Weights, source_of
from asyncrl.seeding import Stream, derive_seed

RANDOM: Final = "random"

_SETTING = "multi_agent.policy_mapping"
_BUILT_IN = {name: name for name in ("by_spaces", "per_agent")}


class GameAssignment(msgspec.Struct):
    """Who plays whom in one game, which is fixed at its start."""

    episode_id: int
    policies: PolicyWeights
    side: frozenset[str] | None = None
    """The agents that the run's own policies play, if the others have an opponent."""
    snapshot: int | None = None
    """The opponent in self-play."""


class PolicyMapper:
    def __init__(self, config: Config, spec: EnvSpec, *, in_evaluation: bool = False) -> None:
        """Raises `ConfigError` for settings that do not fit the env's agents."""
        self._settings = settings = config.multi_agent
        self._agents = spec.agents or {}
        self._seed = config.seed
        self._mapping = load(_SETTING, settings.policy_mapping, _BUILT_IN)
        self._takes_id = _takes_two_arguments(self._mapping)
        self._shared_names = _shared_names(self._agents)
        opponent = config.evaluation.opponent or (RANDOM if settings.self_play else "")
        self._opponent = opponent if in_evaluation else ""
        self._self_play = settings.self_play and not in_evaluation
        self._sides = [frozenset(side) for side in settings.sides or [[agent] for agent in self._agents]]
        if opponent and len(self._sides) < 2:
            raise ConfigError(
                "an opponent needs two sides: give the env possible_agents, or set multi_agent.sides"
            )
        if not self._agents:
            return
        if unknown := frozenset().union(*self._sides) - self._agents.keys():
            agent = min(unknown)
            raise ConfigError(f"multi_agent.sides names {agent!r}, and the agents are {list(self._agents)}")
        for key in self._mapping if isinstance(self._mapping, Mapping) else ():
            if not any(agent == key or fnmatchcase(agent, key) for agent in self._agents):
                raise ConfigError(f"{_SETTING} names {key!r}, and the agents are {list(self._agents)}")

    def roles(self) -> dict[str, str]:
        """The policy of each of the `possible_agents`."""
        return {agent: self._own_policy(agent, spec, 0) for agent, spec in self._agents.items()}

    def learns(self, key: PolicyKey) -> bool:
        return isinstance(key, str) and key not in self._settings.frozen

    def assign_game(self, episode_id: int, episode_seed: int, policies: PolicyWeights) -> GameAssignment:
        """The side and the opponent follow from the episode's seed, so evaluations have the same games."""
        if not (self._self_play or self._opponent):
            return GameAssignment(episode_id, policies)
        rest, side = divmod(episode_seed, len(self._sides))
        snapshots = policies.snapshots if self._self_play else []
        snapshot = snapshots[rest % len(snapshots)] if snapshots else None
        return GameAssignment(episode_id, policies, self._sides[side], snapshot)

    def policy_for(self, game: GameAssignment, agent: str, spec: EnvSpec) -> PolicyKey:
        name = self._own_policy(agent, spec, game.episode_id)
        if game.side is None or agent in game.side:
            return name
        if self._self_play:
            snapshot = Opponent(name, game.snapshot or 0)
            return snapshot if snapshot in game.policies.weights else name
        if self._settings.frozen.get(self._opponent, self._opponent) == RANDOM:
            return Opponent(name, RANDOM)
        return self._opponent if self._opponent in self._settings.frozen else Opponent(name, "opponent")

    def is_random(self, key: PolicyKey) -> bool:
        return (self._settings.frozen.get(key) if isinstance(key, str) else key.source) == RANDOM

    def weights_for(self, key: PolicyKey, spec: EnvSpec, policies: PolicyWeights) -> Weights:
        if self.is_random(key):
            policy = Policy(spec, PolicySpec(), 0)
            policy.explore(1.0)
            return policy.snapshot()
        if key in policies.weights:
            return policies.weights[key]
        if isinstance(key, Opponent):
            loaded = [weights for k, weights in policies.weights.items() if source_of(k) == key.source]
            return only_matching(loaded, spec, "evaluation.opponent")
        if self._agents and not policies.roles:  # one policy, given for all the agents
            return only_matching(policies.own.values(), spec, "the policy given")
        return Policy(spec, policies.policy_spec, policy_seed(self._seed, key)).snapshot()

    def _own_policy(self, agent: str, spec: EnvSpec, episode_id: int) -> str:
        mapping = self._mapping
        name: Any
        if mapping == "by_spaces":
            return self._shared_names.get(agent) or _name_by_spaces(spec)
        if mapping == "per_agent":
            name = agent
        elif isinstance(mapping, Mapping):
            matches = (policy for pattern, policy in mapping.items() if fnmatchcase(agent, pattern))
            name = mapping.get(agent) or next(matches, None)
        else:
            try:
                name = mapping(agent, episode_id) if self._takes_id else mapping(agent)
            except Exception as error:
                raise ConfigError(f"{_SETTING} raised {error!r} for the agent {agent!r}") from error
        if not isinstance(name, str) or not name or "@" in name:
            raise ConfigError(
                f"{_SETTING} gives {name!r} for the agent {agent!r}: expected a name, without an @"
            )
        return name


def policy_seed(seed: int, name: str) -> int:
    """A runner and the learner that meet a new policy on their own both start it with the same weights."""
    return derive_seed(seed, Stream.LEARNER, 0, zlib.crc32(name.encode(errors="replace")))


def only_matching(candidates: Iterable[Weights], spec: EnvSpec, source: str) -> Weights:
    fitting = [weights for weights in candidates if weights.spec == spec]
    if len(fitting) != 1:
        observing = ", ".join(map(str, spec.observation.leaves))
        raise ConfigError(
            f"{source} has {len(fitting)} policies for {observing}: give it the same name as ours"
        )
    return fitting[0]


def _takes_two_arguments(function: Any) -> bool:
    try:
        signature_of(function).bind(None, None)
    except (TypeError, ValueError):
        return False
    return True


def _shared_names(agents: Mapping[str, EnvSpec]) -> dict[str, str]:
    """`player_0` and `player_1` share `player`. Where that is ambiguous, the first agent gives the name."""
    firsts = {agent: next(a for a in agents if agents[a] == spec) for agent, spec in agents.items()}
    stems = {first: re.sub(r"[\W_]*\d*$", "", first).replace("@", "") or "agent" for first in firsts.values()}
    unique = {first: stem for first, stem in stems.items() if list(stems.values()).count(stem) == 1}
    return {agent: unique.get(first, first.replace("@", "")) for agent, first in firsts.items()}


def _name_by_spaces(spec: EnvSpec) -> str:
    return f"spaces_{zlib.crc32(msgspec.msgpack.encode(spec)):08x}"
