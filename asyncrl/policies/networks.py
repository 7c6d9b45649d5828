"""The networks that algorithms train."""

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from asyncrl.config import Model
from asyncrl.envs.spaces import Space
from asyncrl.policies.encoders import build_encoder
from asyncrl.policies.layers import Mlp, Tensors
from asyncrl.policies.memory import CONTINUES, STATE, Lstm
from asyncrl.policies.own_modules import OwnModule, width_of
from asyncrl.policies.weights import Design

_FEW_ACTIONS = 64
_RETURN_MEMORY_BATCHES = 30
_SMALLEST_VARIANCE = 1e-8
"""Of returns, which come in units of the rewards' own scale."""


class _FadingMoments(nn.Module):
    """A mean and a variance, in float64, over about the last `_RETURN_MEMORY_BATCHES` batches."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name, value in {"count": 0, "mean": 0, "variance": 1}.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float64))

    def update(self, batch: Tensor) -> None:
        share = len(batch) / self.count.mul_(1 - 1 / _RETURN_MEMORY_BATCHES).add_(len(batch))
        shift = batch.mean() - self.mean
        self.variance.mul_(1 - share).add_(share * (batch.var(correction=0) + (1 - share) * shift.square()))
        self.mean.add_(share * shift)


class Critic(nn.Module):
    """A value function whose outputs are normalised, however large the returns grow.

    This is PopArt (van Hasselt et al., 2016): when the units change, the values do not.
    """

    def __init__(self, inputs: int, model: Model) -> None:
        super().__init__()
        self.layers = Mlp(inputs, 1, model, output_gain=1.0)
        self.returns = _FadingMoments()

    def forward(self, features: Tensor) -> Tensor:
        """Outputs of shape (B, 1)."""
        return self.layers.forward(features)

    def values(self, outputs: Tensor) -> Tensor:
        """Outputs as values in the units of the rewards, in float64."""
        return outputs.squeeze(1).double() * self._deviation + self.returns.mean

    @torch.no_grad()
    def targets(self, returns: Tensor) -> Tensor:
        """Adapt the units to these returns, and express the returns in them."""
        mean, deviation = self.returns.mean.clone(), self._deviation
        # A batch whose returns are not finite is skipped, and must leave no NaN here.
        self.returns.update(returns.nan_to_num(0.0, 0.0, 0.0))
        weight, bias = self.layers.output.parameters()
        weight.mul_(deviation / self._deviation)
        bias.copy_((bias.double() * deviation + mean - self.returns.mean) / self._deviation)
        return ((returns - self.returns.mean) / self._deviation).float().unsqueeze(1)

    def scale_values(self, factor: float) -> None:
        self.returns.mean.mul_(factor)
        self.returns.variance.mul_(factor**2)

    @property
    def _deviation(self) -> Tensor:
        return (self.returns.variance + _SMALLEST_VARIANCE).sqrt()


class Dueling(Mlp):
    """Q-values as a value plus advantages that average 0 (Wang et al., 2016)."""

    combine: Tensor | None

    def __init__(self, inputs: int, actions: int, model: Model) -> None:
        super().__init__(inputs, 1 + actions, model, output_gain=0.1)
        # The formula is linear, so for few actions one product can stand in for its several small calls.
        combine = _q_values(torch.eye(1 + actions, dtype=torch.float32)) if actions <= _FEW_ACTIONS else None
        self.register_buffer("combine", combine, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        outputs = super().forward(x)
        return _q_values(outputs) if self.combine is None else outputs @ self.combine


def _q_values(outputs: Tensor) -> Tensor:
    value, advantages = outputs[:, :1], outputs[:, 1:]
    return value + advantages - advantages.mean(1, keepdim=True)


class Network(nn.Module):
    """Separate MLPs for the policy and, if the head has one, the value, over one encoder and one memory."""

    critic: Critic

    def __init__(self, space: Space, design: Design, outputs: int, seed: int) -> None:
        super().__init__()
        model = design.model
        self.encoder = build_encoder(space, design, seed)
        self.lstm = Lstm(self.encoder.size, model.memory_size, model.sequence_steps) if model.memory else None
        features = self.encoder.size + (self.lstm.size if self.lstm else 0)
        self.actor = (
            Dueling(features, outputs, model) if design.head == "q" else Mlp(features, outputs, model, 0.01)
        )
        if design.head == "stochastic":
            self.critic = Critic(features, model)

    def forward(self, inputs: Tensors) -> Tensor:
        """The outputs that the action distribution takes."""
        return self.advance(inputs)[0]

    def advance(self, inputs: Tensors) -> tuple[Tensor, Tensors]:
        """The outputs, and what to remember for the next step."""
        features, memory = self._features(inputs)
        return self.actor.forward(features), memory

    def with_critic(self, inputs: Tensors) -> tuple[Tensor, Tensor]:
        features, _ = self._features(inputs)
        return self.actor.forward(features), self.critic.forward(features)

    def _features(self, inputs: Tensors) -> tuple[Tensor, Tensors]:
        features = self.encoder.forward(inputs)
        if self.lstm is None:
            return features, {}
        recalled, state = self.lstm.forward(features, inputs[STATE], inputs.get(CONTINUES))
        return torch.cat([features, recalled], 1), {STATE: state}


class OwnNetwork(OwnModule):
    """The user's module returns the outputs, or the outputs and a value for each row."""

    def __init__(self, space: Space, design: Design, outputs: int, seed: int) -> None:
        super().__init__("model.network", design.model.network, space, seed, outputs)
        self._has_values = isinstance(self.example, tuple)
        width_of(
            self.example[0] if self._has_values else self.example,
            "model.network must return outputs",
            outputs,
        )
        if self._has_values:
            width_of(self.example[1].reshape(len(self.example[0]), -1), "model.network must return values", 1)
            self.critic = Critic(1, replace(design.model, hidden=()))

    def forward(self, inputs: Tensors) -> Tensor:
        return self.advance(inputs)[0]

    def advance(self, inputs: Tensors) -> tuple[Tensor, Tensors]:
        returned = self.call(inputs)
        return returned[0] if self._has_values else returned, {}

    def with_critic(self, inputs: Tensors) -> tuple[Tensor, Tensor]:
        outputs, values = self.call(inputs)
        return outputs, self.critic.forward(values.reshape(-1, 1))


def build_network(space: Space, design: Design, outputs: int, seed: int) -> Network | OwnNetwork:
    return (Network if design.model.network is None else OwnNetwork)(space, design, outputs, seed)
