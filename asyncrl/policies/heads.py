"""What a policy's network puts out, and how that becomes an action. Each algorithm chooses its head."""

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from asyncrl.compute.layers import Mlp
from asyncrl.config import Model
from asyncrl.config.imports import build
from asyncrl.envs.spaces import BoxLeaf, DiscreteLeaf, EnvSpec, Leaf, Space
from asyncrl.errors import ConfigError
from asyncrl.policies.builtin_connectors import is_bounded
from asyncrl.policies.distributions import Categorical, Distribution, Gaussian, Greedy, Squashed
from asyncrl.policies.weights import PolicySpec

_FEW_NUMBERS = 6
_FEW_ACTIONS = 64


class Head:
    """Logits for discrete actions, and means for continuous ones. A subclass overrides what differs."""

    built_in_as = "plain"
    """The name under which this very class is stored."""
    has_value = False
    """Whether the network has a critic beside the actor."""
    activation = "relu"
    """The default of `model.activation`."""

    def check(self, actions: Space) -> None:
        """Raise `ConfigError` if it cannot put out such actions."""

    def hidden(self, numbers: int, *, after_cnn: bool) -> tuple[int, ...]:
        """The default of `model.hidden`, given the `numbers` in an observation and an action."""
        return () if after_cnn else (64, 64)

    def distribution(self, leaf: Leaf, model: Model) -> Distribution:
        """For one part of the action space."""
        return Categorical(leaf) if isinstance(leaf, DiscreteLeaf) else Gaussian(leaf, model.initial_std)

    def layers(self, features: int, outputs: int, model: Model) -> nn.Module:
        """The network's `actor`: from the encoder's features to the outputs that the distributions take."""
        return Mlp(features, outputs, model, output_gain=0.01)


class ActorCriticHead(Head):
    built_in_as = "stochastic"
    has_value = True
    activation = "tanh"


class QHead(Head):
    """A Q-value for each action, of which the highest that is allowed is taken."""

    built_in_as = "q"

    def check(self, actions: Space) -> None:
        if len(actions.leaves) > 1:
            raise _unsuited("dqn needs one Discrete action", f"there are {len(actions.leaves)}", actions)
        if not _is_one_discrete(actions):
            raise _unsuited("dqn needs one Discrete action", _described(actions.leaves[0]), actions)

    def distribution(self, leaf: Leaf, model: Model) -> Distribution:
        assert isinstance(leaf, DiscreteLeaf)
        return Greedy(leaf)

    def layers(self, features: int, outputs: int, model: Model) -> nn.Module:
        return Dueling(features, outputs, model)


class SquashedHead(Head):
    """A mean and a deviation for each number of the action, whose samples go through tanh."""

    built_in_as = "squashed"

    def check(self, actions: Space) -> None:
        if unbounded := [leaf for leaf in actions.leaves if not _is_bounded_box(leaf)]:
            raise _unsuited("sac needs Box actions with bounds", _described(unbounded[0]), actions)

    def hidden(self, numbers: int, *, after_cnn: bool) -> tuple[int, ...]:
        return (64, 64) if numbers <= _FEW_NUMBERS else (256, 256)

    def distribution(self, leaf: Leaf, model: Model) -> Distribution:
        return Squashed(leaf)


BUILT_IN_HEADS = {head.built_in_as: head for head in (Head, ActorCriticHead, QHead, SquashedHead)}


class Dueling(Mlp):
    """Q-values as a value plus advantages that average 0 (Wang et al., 2016)."""

    combine: Tensor | None

    def __init__(self, inputs: int, actions: int, model: Model) -> None:
        super().__init__(inputs, 1 + actions, model, output_gain=0.1)
        # The formula is linear, so for few actions one product can stand in for its several small calls.
        combine = _q_values(torch.eye(1 + actions, dtype=torch.float32)) if actions <= _FEW_ACTIONS else None
        self.register_buffer("combine", combine, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        outputs, combine = super().forward(x), self.combine
        return _q_values(outputs) if combine is None else outputs @ combine


def head_of(policy_spec: PolicySpec) -> Head:
    head: Head = build("the algorithm's head", policy_spec.head, Head, BUILT_IN_HEADS)
    return head


def with_default_sizes(policy_spec: PolicySpec, spec: EnvSpec) -> PolicySpec:
    head, model = head_of(policy_spec), policy_spec.model
    numbers = sum(leaf.size for leaf in (*spec.observation.leaves, *spec.action.leaves))
    after_cnn = policy_spec.observed(spec.observation).only_images and model.encoder is None
    hidden = head.hidden(numbers, after_cnn=after_cnn) if model.hidden is None else model.hidden
    model = replace(model, hidden=hidden, activation=model.activation or head.activation)
    return replace(policy_spec, model=model)


def _q_values(outputs: Tensor) -> Tensor:
    value, advantages = outputs[:, :1], outputs[:, 1:]
    return value + advantages - advantages.mean(1, keepdim=True)


def _is_one_discrete(actions: Space) -> bool:
    return len(actions.leaves) == 1 and actions.leaves[0].is_one_discrete


def _is_bounded_box(leaf: Leaf) -> bool:
    return isinstance(leaf, BoxLeaf) and bool(is_bounded(leaf).all())


def _described(leaf: Leaf) -> str:
    box = "a Box" if _is_bounded_box(leaf) else "an unbounded Box"
    return f"{leaf.name} is {'discrete' if isinstance(leaf, DiscreteLeaf) else box}, of shape {leaf.shape}"


def _unsuited(demand: str, found: str, actions: Space) -> ConfigError:
    suits = {"sac": all(map(_is_bounded_box, actions.leaves)), "dqn": _is_one_discrete(actions), "ppo": True}
    others = ", ".join(name for name in suits if suits[name])
    return ConfigError(f"{demand}, and {found}: set algorithm.name to {others} or impala")
