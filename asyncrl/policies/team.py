"""The policies of a multi-agent run, as users get them."""

from collections.abc import Iterator, Mapping
from typing import Any

from asyncrl.policies.batched import Player
from asyncrl.policies.policy import Policy
from asyncrl.policies.weights import PolicyWeights


class Team(Mapping[str, Policy]):
    """Each policy by its name. `act` finds the one for an agent."""

    def __init__(self, policies: PolicyWeights) -> None:
        self.version, self.roles = policies.version, policies.roles
        self._policies = policies
        self._names = list(policies.own)
        self._restored: dict[str, Policy] = {}
        self._players: dict[str | None, Player] = {}

    def __getitem__(self, name: str) -> Policy:
        if name not in self._restored:
            self._restored[name] = Policy.restore(self._policies.weights[name], self.version)
        return self._restored[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def policy_for(self, agent: object = None) -> Policy:
        """`agent` may be left out where there is one policy. Raises `ValueError` if it has none."""
        name = self.roles.get(str(agent), self._names[0] if len(self) == 1 else None)
        if name not in self._names:
            raise ValueError(
                f"no policy is known for agent={agent!r}: give one of the agents {list(self.roles)}, "
                f"or pick one of the policies {self._names} by name"
            )
        return self[name]

    def act(self, observation: Any, info: Any = None, *, agent: object = None, **options: Any) -> Any:
        """As `Policy.act`, for one agent. Each agent has its own recurrent state."""
        key = None if agent is None else str(agent)
        if key not in self._players:
            self._players[key] = self.policy_for(agent).player()
        return self._players[key].act(observation, info, **options)

    def reset(self) -> None:
        """Reset every agent's recurrent state."""
        self._players.clear()

    def policies(self) -> PolicyWeights:
        return self._policies


def policy_or_team(policies: PolicyWeights, *, multi_agent: bool) -> Policy | Team:
    if multi_agent:
        return Team(policies)
    [weights] = policies.weights.values()
    return Policy.restore(weights, policies.version)
