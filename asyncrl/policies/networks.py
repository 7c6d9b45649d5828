"""The networks that algorithms train."""

from contextlib import nullcontext
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from asyncrl.compute.devices import seeded_global_generator
from asyncrl.compute.tensors import Tensors
from asyncrl.config import Model
from asyncrl.envs.spaces import Space
from asyncrl.policies.custom import CustomModule, width_of
from asyncrl.policies.encoders import build_encoder
from asyncrl.policies.heads import Head
from asyncrl.policies.layers import Mlp
from asyncrl.policies.lstm import CONTINUES, STATE, Lstm
from asyncrl.policies.weights import PolicySpec
from asyncrl.seeding import derive_seed

_RETURN_BATCHES = 30
_SMALLEST_VARIANCE = 1e-8
"""Of returns, which come in units of the rewards' own scale."""


class _MovingMoments(nn.Module):
    """A mean and a variance, in float64, over about the last `_RETURN_BATCHES` batches."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name, value in {"count": 0, "mean": 0, "variance": 1}.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float64))

    def update(self, batch: Tensor) -> None:
        share = len(batch) / self.count.mul_(1 - 1 / _RETURN_BATCHES).add_(len(batch))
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
        self.returns = _MovingMoments()

    def forward(self, features: Tensor) -> Tensor:
        """Outputs of shape (B, 1)."""
        outputs: Tensor = self.layers(features)
        return outputs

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


class Network(nn.Module):
    """The head's layers, and a critic's if it has a value, over one encoder and any LSTM."""

    critic: Critic

    def __init__(self, space: Space, policy_spec: PolicySpec, head: Head, outputs: int, seed: int) -> None:
        super().__init__()
        model = policy_spec.model
        self.encoder = build_encoder(space, policy_spec, seed)
        self.lstm = Lstm(self.encoder.size, model.memory_size, model.sequence_steps) if model.memory else None
        features = self.encoder.size + (self.lstm.size if self.lstm else 0)
        with nullcontext() if policy_spec.has_built_in_head else seeded_global_generator(derive_seed(seed)):
            self.actor = head.layers(features, outputs, model)
        if head.has_value:
            self.critic = Critic(features, model)

    def forward(self, inputs: Tensors, *, with_values: bool = False, with_state: bool = False) -> Any:
        """The outputs that the distribution takes: alone, or with the critic's, or with the LSTM's state."""
        features, state = self.encoder(inputs), {}
        if (lstm := self.lstm) is not None:
            recurrent, state[STATE] = lstm(features, inputs[STATE], inputs.get(CONTINUES))
            features = torch.cat([features, recurrent], 1)
        if with_values:
            return self.actor(features), self.critic(features)
        return (self.actor(features), state) if with_state else self.actor(features)


class CustomNetwork(CustomModule):
    """The user's module returns the outputs, or the outputs and a value for each row."""

    def __init__(self, space: Space, policy_spec: PolicySpec, outputs: int, seed: int) -> None:
        super().__init__("model.network", policy_spec.model.network, space, seed, outputs)
        self._has_values = isinstance(self.example, tuple)
        width_of(
            self.example[0] if self._has_values else self.example,
            "model.network must return outputs",
            outputs,
        )
        if self._has_values:
            width_of(self.example[1].reshape(len(self.example[0]), -1), "model.network must return values", 1)
            self.critic = Critic(1, replace(policy_spec.model, hidden=()))

    def forward(self, inputs: Tensors, *, with_values: bool = False, with_state: bool = False) -> Any:
        outputs, values = self.call(inputs) if self._has_values else (self.call(inputs), None)
        if with_values:
            return outputs.float(), self.critic(values.float().reshape(-1, 1))  # type: ignore[union-attr]
        return (outputs.float(), {}) if with_state else outputs.float()
