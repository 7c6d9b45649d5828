"""The networks that algorithms train: an encoder for each leaf, and the head's layers and a critic."""

import math
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from asyncrl.compute.devices import seeded_global_generator
from asyncrl.compute.layers import Conv2d, Linear, Mlp
from asyncrl.compute.tensors import Tensors
from asyncrl.config import Model
from asyncrl.envs.spaces import BoxLeaf, DiscreteLeaf, ImageLeaf, Leaf, Space, channels_last
from asyncrl.episodes.chunks import Columns
from asyncrl.policies.custom import CustomEncoder, CustomModule, width_of
from asyncrl.policies.heads import Head
from asyncrl.policies.lstm import CONTINUES, STATE, Lstm
from asyncrl.policies.weights import PolicySpec
from asyncrl.seeding import derive_seed

_LARGE_CNN = (32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)
"""Channels, kernel, stride and padding, as in Mnih et al. (2015)."""
_CNNS = {36: _LARGE_CNN, 12: ((16, 3, 2, 1), (32, 3, 2, 1)), 0: ((16, 3, 1, 1), (32, 3, 1, 0))}
"""By the shortest side that each is for."""
_PIXELS_AT_ONCE = 4 << 20
_IMAGES_MEASURED, _OFTEN = 127, 0.9
_RETURN_BATCHES = 30
_SMALLEST_VARIANCE = 1e-8
"""Of returns, which come in units of the rewards' own scale."""


class Network(nn.Module):
    """The head's layers, and a critic's if it has a value, over one encoder and any LSTM."""

    critic: "Critic"

    def __init__(self, space: Space, policy_spec: PolicySpec, head: Head, outputs: int, seed: int) -> None:
        super().__init__()
        model = policy_spec.model
        self.encoder = build_encoder(space, policy_spec, seed)
        self.lstm = Lstm(self.encoder.size, model.memory_size, model.sequence_steps) if model.memory else None
        features = self.encoder.size + (self.lstm.size if self.lstm else 0)
        with nullcontext() if policy_spec.has_built_in_head else seeded_global_generator(derive_seed(seed)):
            self.actor = head.layers(features, outputs, model)
        if not policy_spec.has_built_in_head:
            example = self.actor.eval()(torch.zeros(2, features))
            width_of(example, "the head's layers must return outputs", outputs)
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
        first = self.example[0] if self._has_values else self.example
        width_of(first, "model.network must return outputs", outputs)
        if self._has_values:
            width_of(self.example[1].reshape(len(first), -1), "model.network must return values", 1)
            self.critic = Critic(1, replace(policy_spec.model, hidden=()))

    def forward(self, inputs: Tensors, *, with_values: bool = False, with_state: bool = False) -> Any:
        outputs, values = self.call(inputs) if self._has_values else (self.call(inputs), None)
        if with_values:
            return outputs.float(), self.critic(values.float().reshape(-1, 1))  # type: ignore[union-attr]
        return (outputs.float(), {}) if with_state else outputs.float()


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


class Encoder(nn.Module):
    def __init__(self, space: Space, policy_spec: PolicySpec) -> None:
        super().__init__()
        self._names = [leaf.name for leaf in space.leaves]
        parts = [_encoder_for(leaf, policy_spec) for leaf in space.leaves]
        self.parts = nn.ModuleList(parts)
        self.size = sum(part.size for part in parts)

    def forward(self, inputs: Tensors) -> Tensor:
        features = [part(inputs[name]) for name, part in zip(self._names, self.parts, strict=True)]
        joined: Tensor = features[0] if len(features) == 1 else torch.cat(features, 1)
        return joined


class Flat(nn.Module):
    def __init__(self, leaf: BoxLeaf) -> None:
        super().__init__()
        self.size = leaf.size

    def forward(self, x: Tensor) -> Tensor:
        x = x if x.ndim == 2 else x.reshape(x.shape[0], self.size)
        return x if x.dtype is torch.float32 else x.float()


class OneHot(nn.Module):
    offsets: Tensor

    def __init__(self, leaf: DiscreteLeaf) -> None:
        super().__init__()
        self.size = sum(leaf.sizes)
        offsets = np.cumsum([0, *leaf.sizes[:-1]]) - leaf.starts
        self.register_buffer("offsets", torch.as_tensor(offsets), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        hot = x.reshape(x.shape[0], len(self.offsets)).long() + self.offsets
        return torch.zeros(x.shape[0], self.size, dtype=torch.float32, device=x.device).scatter_(1, hot, 1.0)


class Cnn(nn.Module):
    """Takes pixels as the env gives them: any dtype, either channel order, grey, or a stack of frames."""

    scale: Tensor
    brightest: Tensor

    def __init__(self, leaf: ImageLeaf, policy_spec: PolicySpec) -> None:
        super().__init__()
        self._name, self._measures = leaf.name, _is_measured(leaf, policy_spec)
        self.register_buffer("scale", torch.tensor(1 / (leaf.peak or 1), dtype=torch.float32), self._measures)
        self.register_buffer("brightest", torch.zeros((), dtype=torch.float32), self._measures)
        self._channels_last = len(leaf.shape) > 2 and channels_last(leaf.shape)
        self._sides = leaf.sides
        self._channels = channels = leaf.size // math.prod(self._sides)
        sides, layers = self._sides, nn.Sequential()
        plan = next(plan for side, plan in _CNNS.items() if min(sides) >= side)
        for outputs, kernel, stride, padding in plan:
            layers.append(Conv2d(channels, outputs, kernel, stride, padding, dtype=torch.float32))
            layers.append(nn.ReLU(inplace=True))
            channels, sides = outputs, tuple((side + 2 * padding - kernel) // stride + 1 for side in sides)
        self.size = 512 if plan is _LARGE_CNN else 128
        dense = Linear(channels * math.prod(sides), self.size, activation="relu")
        self.layers = layers.extend([nn.Flatten(), dense])

    def forward(self, x: Tensor) -> Tensor:
        # Memory for larger tensors comes fresh from the system each time, which takes a fifth of a step.
        if x.is_cpu and not torch.compiler.is_exporting() and x.numel() > _PIXELS_AT_ONCE:
            return torch.cat([self._encode(part) for part in x.chunk(math.ceil(x.numel() / _PIXELS_AT_ONCE))])
        return self._encode(x)

    def _encode(self, x: Tensor) -> Tensor:
        if self._channels_last:
            x = x.movedim(-1, -3)
        x = x.reshape(x.shape[0], self._channels, *self._sides)
        pixels = x.to(torch.float32, memory_format=torch.channels_last, copy=True)
        features: Tensor = self.layers(pixels.mul_(self.scale))
        return features

    def measure(self, columns: Columns) -> None:
        """Scale the pixels by the brightest that images often have. Many use a fraction of their range."""
        if not self._measures:
            return
        images = columns[self._name]
        images = images[:: math.ceil(len(images) / _IMAGES_MEASURED)]
        images = images.reshape(len(images), -1)
        peaks = np.maximum(images.max(1), -images.min(1).astype(float))
        if peaks.any():
            self.brightest.clamp_(min=np.quantile(peaks[peaks > 0], _OFTEN, method="lower"))
            self.scale.copy_(1 / self.brightest)


def build_encoder(space: Space, policy_spec: PolicySpec, seed: int) -> Encoder | CustomEncoder:
    own = policy_spec.model.encoder
    return Encoder(space, policy_spec) if own is None else CustomEncoder(own, space, seed)


def cnns(network: nn.Module) -> list[Cnn]:
    return [module for module in network.modules() if isinstance(module, Cnn)]


def describe_encoder(leaf: Leaf, policy_spec: PolicySpec) -> str:
    if not isinstance(leaf, ImageLeaf):
        return "one-hot, MLP" if isinstance(leaf, DiscreteLeaf) else "flattened, MLP"
    if leaf.peak is None:
        return "CNN"
    divisor = "the brightest pixel seen" if _is_measured(leaf, policy_spec) else f"{leaf.peak:g}"
    return f"divided by {divisor}, CNN"


def _encoder_for(leaf: Leaf, policy_spec: PolicySpec) -> Flat | OneHot | Cnn:
    if isinstance(leaf, ImageLeaf):
        return Cnn(leaf, policy_spec)
    return OneHot(leaf) if isinstance(leaf, DiscreteLeaf) else Flat(leaf)


def _is_measured(leaf: ImageLeaf, policy_spec: PolicySpec) -> bool:
    return policy_spec.measures_scales and leaf.peak is not None
