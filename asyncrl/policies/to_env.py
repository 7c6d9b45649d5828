"""The connectors from policy to env that every policy ends with: they fit an action to its space."""

import numpy as np
import torch
from torch import Tensor

from asyncrl.compute.tensors import Tensors
from asyncrl.envs.spaces import BoxLeaf, ChoiceLeaf, Space
from asyncrl.episodes.chunks import Array
from asyncrl.policies.connectors import Connector

_LARGEST_BOUND = 1e9


def is_bounded(leaf: BoxLeaf) -> Array:
    """Bounds that only stand in for infinity, such as the dtype's own, say nothing about the scale."""
    bounded: Array = np.maximum(np.abs(leaf.low), np.abs(leaf.high)) < _LARGEST_BOUND
    return bounded


class ScaleBox(Connector):
    """Policy to env: stretches [-1, 1] over the bounds, where there are two, and clips to them."""

    centre: Tensor
    radius: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, leaf: BoxLeaf) -> None:
        super().__init__()
        self._leaf, self._dtype = leaf, getattr(torch, leaf.dtype)
        low, high = np.array(leaf.low), np.array(leaf.high)
        bounded = is_bounded(leaf)
        centre = np.where(bounded, low, 0) / 2 + np.where(bounded, high, 0) / 2
        centre = np.where(bounded, centre, centre.clip(low, high))
        # Whole numbers each get an equal share of the range, the two at its ends included.
        radius = np.where(bounded, high - centre + (0 if self._dtype.is_floating_point else 0.5), 1)
        working = torch.float32 if self._dtype is torch.float32 else torch.float64
        for name, values in {"centre": centre, "radius": radius, "low": low, "high": high}.items():
            self.register_buffer(name, torch.from_numpy(values).to(working), persistent=False)

    def forward(self, columns: Tensors) -> Tensors:
        actions = torch.addcmul(self.centre, columns[self._leaf.name], self.radius).clamp_(
            self.low, self.high
        )
        if not self._dtype.is_floating_point:
            actions = actions.round_()
        if len(self._leaf.shape) != 1:
            actions = actions.reshape(actions.shape[0], *self._leaf.shape)
        return {self._leaf.name: actions if actions.dtype is self._dtype else actions.to(self._dtype)}

    def inverse(self, actions: Tensors) -> Tensors:
        flat = actions[self._leaf.name].reshape(-1, self._leaf.size).double().clamp(self.low, self.high)
        return {self._leaf.name: ((flat - self.centre) / self.radius.clamp(min=1e-30)).float()}


class OffsetChoices(Connector):
    """Policy to env: counts each choice from its space's `start`, in its space's dtype."""

    starts: Tensor

    def __init__(self, leaf: ChoiceLeaf) -> None:
        super().__init__()
        self._leaf, self._dtype = leaf, getattr(torch, leaf.dtype)
        self.register_buffer("starts", torch.tensor(leaf.starts).reshape(leaf.shape), persistent=False)

    def forward(self, columns: Tensors) -> Tensors:
        return {self._leaf.name: (columns[self._leaf.name] + self.starts).to(self._dtype)}

    def inverse(self, actions: Tensors) -> Tensors:
        return {self._leaf.name: actions[self._leaf.name].long() - self.starts}


def fitters(actions: Space) -> list[ScaleBox | OffsetChoices]:
    boxes = [ScaleBox(leaf) for leaf in actions.leaves if isinstance(leaf, BoxLeaf)]
    return [
        *boxes,
        *(OffsetChoices(leaf) for leaf in actions.choices if any(leaf.starts) or leaf.dtype != "int64"),
    ]
