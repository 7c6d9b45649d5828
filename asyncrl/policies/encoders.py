"""Observations to one flat vector of features. The space chooses the encoder of each leaf."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.config import Model
from asyncrl.envs.spaces import BoxLeaf, ChoiceLeaf, ImageLeaf, Leaf, Space, channels_last
from asyncrl.policies.layers import Conv2d, Linear, Tensors
from asyncrl.policies.own_modules import OwnEncoder

# Channels, kernel, stride and padding. The first is the network of Mnih et al. (2015).
_LARGE_CNN = ((32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0))
_MEDIUM_CNN = ((16, 3, 2, 1), (32, 3, 2, 1))
_SMALL_CNN = ((16, 3, 1, 1), (32, 3, 1, 0))
_LARGE_SIDE, _MEDIUM_SIDE = 36, 12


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

    def __init__(self, leaf: ImageLeaf) -> None:
        super().__init__()
        self._scale = 1 / (leaf.peak or 1)
        self._channels_last = len(leaf.shape) > 2 and channels_last(leaf.shape)
        self._sides = leaf.shape[-3:-1] if self._channels_last else leaf.shape[-2:]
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
        features: Tensor = self.layers(pixels.mul_(self._scale))
        return features


class Encoder(nn.Module):
    def __init__(self, space: Space) -> None:
        super().__init__()
        self._names = [leaf.name for leaf in space.leaves]
        parts = [_encoder_for(leaf) for leaf in space.leaves]
        self.parts = nn.ModuleList(parts)
        self.size = sum(part.size for part in parts)

    def forward(self, inputs: Tensors) -> Tensor:
        features = [part.forward(inputs[name]) for name, part in zip(self._names, self.parts, strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, 1)


def build_encoder(space: Space, model: Model, seed: int) -> Encoder | OwnEncoder:
    return Encoder(space) if model.encoder is None else OwnEncoder(model.encoder, space, seed)


def _encoder_for(leaf: Leaf) -> Flat | OneHot | Cnn:
    if isinstance(leaf, ImageLeaf):
        return Cnn(leaf)
    return OneHot(leaf) if isinstance(leaf, ChoiceLeaf) else Flat(leaf)
