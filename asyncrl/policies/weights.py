"""Policies as plain values, which can be published, sent and saved. Nobody changes one."""

from typing import Any, Literal, NamedTuple, Self

from msgspec import Struct, field
from msgspec.structs import force_setattr, replace

from asyncrl.config import Config, Connectors, Model
from asyncrl.config.imports import FILE_MODULE
from asyncrl.config.serialization import recorded
from asyncrl.envs.spaces import BoxLeaf, EnvSpec, ImageLeaf, Space
from asyncrl.episodes.chunks import Columns

SINGLE_POLICY = "policy"
"""The name of the one policy of a single-agent run."""


class Opponent(NamedTuple):
    """A policy that plays in place of the run's own, on the other side of a game. It never learns."""

    name: str
    source: int | Literal["random", "opponent"]
    """The version of a self-play snapshot; or a random player; or one from `evaluation.opponent`."""

    def __str__(self) -> str:
        return f"{self.name}@{self.source}"


PolicyKey = str | Opponent


class PolicySpec(Struct, frozen=True):
    """All that it takes to build a policy, besides the env's spaces."""

    model: Model = field(default_factory=Model)
    connectors: Connectors = field(default_factory=Connectors)
    head: Any = "stochastic"
    """The name of a built-in one, or the user's own."""
    measures_scales: bool = True
    """False for a run that began in checkpoint format 1. Its images are divided by their declared bound, its
    variances have a floor, and it learns rewards in the env's own units."""

    @classmethod
    def of(cls, config: Config, *, measures_scales: bool = True) -> Self:
        connectors = replace(config.connectors, to_learner=())
        return cls(config.model, connectors, config.algorithm.head, measures_scales)

    def __post_init__(self) -> None:
        force_setattr(self, "head", _by_name(self.head))

    def observed(self, space: Space) -> Space:
        """The space as our networks take it. Only bytes go into the CNN without being normalised."""
        if not self.measures_scales or self.model.encoder is not None or self.model.network is not None:
            return space
        for leaf in space.leaves:
            if not isinstance(leaf, ImageLeaf) or leaf.nbytes == leaf.size:
                continue
            if not leaf.is_picture:
                space = space.with_leaf(BoxLeaf(leaf.name, leaf.path, leaf.shape, leaf.dtype))
            elif self.model.normalize_observations:
                space = space.with_leaf(replace(leaf, peak=None))
        return space

    @property
    def has_built_in_head(self) -> bool:
        return isinstance(self.head, str) and ":" not in self.head


class Weights(Struct, frozen=True, eq=False):
    """One policy's whole state."""

    spec: EnvSpec
    policy_spec: PolicySpec
    state: Columns


class PolicyWeights(Struct, frozen=True, eq=False):
    """All of a run's policies, after `version` batches."""

    version: int
    weights: dict[PolicyKey, Weights]
    policy_spec: PolicySpec
    """For the policies of agents that have not been seen yet."""
    roles: dict[str, str] = {}
    """The policy of each of a multi-agent env's `possible_agents`."""
    noise_steps: int = 1
    """`algorithm.noise_steps`, which a resumed run has yet to restore when its runners start."""

    @property
    def own(self) -> dict[str, Weights]:
        """All but the opponents, by name."""
        return {key: weights for key, weights in self.weights.items() if isinstance(key, str)}

    @property
    def snapshots(self) -> list[int]:
        """The versions in the self-play pool, oldest first."""
        return sorted({source for source in map(source_of, self.weights) if isinstance(source, int)})


def source_of(key: PolicyKey) -> int | str | None:
    return key.source if isinstance(key, Opponent) else None


def _by_name(head: Any) -> Any:
    """Our own heads then load without imports, and one from a file can reach another process."""
    if isinstance(head, dict):
        return head | {"name": _by_name(head["name"])}
    if not isinstance(head, type):
        return head
    is_in_file = head.__module__.startswith(FILE_MODULE) and "<" not in head.__qualname__
    return recorded(head) if is_in_file else vars(head).get("built_in_as", head)
