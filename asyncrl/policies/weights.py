"""Policies as plain values, which can be published, sent and saved. Nobody changes one."""

from typing import Self

from msgspec import Struct, field
from msgspec.structs import replace

from asyncrl.config import Config, Connectors, Model
from asyncrl.config.algorithms import Head
from asyncrl.envs.spaces import EnvSpec
from asyncrl.episodes.chunks import Columns

SOLO = "policy"
"""The name of the one policy of a single-agent run."""
SNAPSHOT_MARK = "@"
"""In the name of a policy that only stands in for another, as an opponent: `player@12`."""


class Design(Struct, frozen=True):
    """All that it takes to build a policy, besides the env's spaces."""

    model: Model = field(default_factory=Model)
    connectors: Connectors = field(default_factory=Connectors)
    head: Head = "stochastic"
    measures_scales: bool = True
    """False for a run that began in checkpoint format 1. Its images are divided by their declared bound, its
    variances have a floor, and it learns rewards in the env's own units."""

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(config.model, replace(config.connectors, to_learner=()), config.algorithm.head)

    def resolved(self, spec: EnvSpec) -> Self:
        numbers = sum(leaf.size for leaf in (*spec.observation.leaves, *spec.action.leaves))
        model = self.model.resolved(self.head, only_images=spec.observation.only_images, numbers=numbers)
        return replace(self, model=model)


class Weights(Struct, frozen=True, eq=False):
    """One policy's whole state."""

    spec: EnvSpec
    design: Design
    state: Columns


class Lineup(Struct, frozen=True, eq=False):
    """All of a run's policies, by name, after `version` batches."""

    version: int
    weights: dict[str, Weights]
    design: Design
    """For the policies of agents that have not been seen yet."""
    roles: dict[str, str] = {}
    """The policy of each of a multi-agent env's `possible_agents`."""
