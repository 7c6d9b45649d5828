"""Observations to one flat vector of features. The space chooses the encoder of each leaf."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.compute.tensors import Tensors
from asyncrl.envs.spaces import BoxLeaf, ChoiceLeaf, ImageLeaf, Leaf, Space, channels_last
from asyncrl.episodes.chunks import Columns
from asyncrl.policies.custom import CustomEncoder
from asyncrl.policies.layers import Conv2d, Linear
from asyncrl.policies.weights import PolicySpec

# Channels, kernel, stride and padding. The first is the network of Mnih et al. (2015).
_LARGE_CNN = ((32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0))
_MEDIUM_CNN = ((16, 3, 2, 1), (32, 3, 2, 1))
_SMALL_CNN = ((16, 3, 1, 1), (32, 3, 1, 0))
_LARGE_SIDE, _MEDIUM_SIDE = 36, 12
_IMAGES_MEASURED, _OFTEN = 127, 0.9


class Flat(nn.Module):
    def __init__(self, leaf: BoxLeaf) -> None:
        super().__init__()
        self.size = leaf.size

    def forward(self, x: Tensor) -> Tensor:
        x = x if x.ndim == 2 else x.reshape(x.shape[0], self.size)
        return x if x.dtype is torch.float32 else x.float()


class OneHot(nn.Module):
    offsets: Tensor

    def __init__(self, leaf: ChoiceLeaf) -> None:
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
        plan = (
            _LARGE_CNN
            if min(sides) >= _LARGE_SIDE
            else _MEDIUM_CNN
            if min(sides) >= _MEDIUM_SIDE
            else _SMALL_CNN
        )
        for outputs, kernel, stride, padding in plan:
            layers.extend(
                [
                    Conv2d(channels, outputs, kernel, stride, padding, dtype=torch.float32),
                    nn.ReLU(inplace=True),
                ]
            )
            channels, sides = outputs, tuple((side + 2 * padding - kernel) // stride + 1 for side in sides)
        self.size = 512 if plan is _LARGE_CNN else 128
        self.layers = layers.extend(
            [nn.Flatten(), Linear(channels * math.prod(sides), self.size, activation="relu")]
        )

    def forward(self, x: Tensor) -> Tensor:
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


def build_encoder(space: Space, policy_spec: PolicySpec, seed: int) -> Encoder | CustomEncoder:
    own = policy_spec.model.encoder
    return Encoder(space, policy_spec) if own is None else CustomEncoder(own, space, seed)


def cnns(network: nn.Module) -> list[Cnn]:
    return [module for module in network.modules() if isinstance(module, Cnn)]


def describe_encoder(leaf: Leaf, policy_spec: PolicySpec) -> str:
    if not isinstance(leaf, ImageLeaf):
        return "one-hot, MLP" if isinstance(leaf, ChoiceLeaf) else "flattened, MLP"
    if leaf.peak is None:
        return "CNN"
    divisor = "the brightest pixel seen" if _is_measured(leaf, policy_spec) else f"{leaf.peak:g}"
    return f"divided by {divisor}, CNN"


def _encoder_for(leaf: Leaf, policy_spec: PolicySpec) -> Flat | OneHot | Cnn:
    if isinstance(leaf, ImageLeaf):
        return Cnn(leaf, policy_spec)
    return OneHot(leaf) if isinstance(leaf, ChoiceLeaf) else Flat(leaf)


def _is_measured(leaf: ImageLeaf, policy_spec: PolicySpec) -> bool:
    return policy_spec.measures_scales and leaf.peak is not None
