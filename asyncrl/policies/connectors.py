"""The steps between an env and a network, as ordered pipelines."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.envs.spaces import BoxLeaf, ChoiceLeaf, ImageLeaf
from asyncrl.episodes.chunks import Chunks
from asyncrl.policies.encoders import Tensors
from asyncrl.policies.moments import RunningMoments

REWARD = "reward"
_NORMALIZED_LIMIT = 10.0
_SMALLEST_VARIANCE = 1e-8


class Connector(nn.Module):
    """Changes columns on their way from env to policy, from policy to env, or from episodes to learner.

    Its buffers are its state. Only the learner's copy changes them, in `learn`, and they travel with
    the weights, so they are versioned, saved, and frozen wherever the weights are.
    """

    def forward(self, columns: Tensors) -> Tensors:
        """Return the columns that this connector replaces. Leave the ones given unchanged."""
        raise NotImplementedError

    def learn(self, chunks: Chunks) -> None:
        """Update the state from a batch of experience."""


class Pipeline(Connector):
    def __init__(self, connectors: Iterable[Connector]) -> None:
        super().__init__()
        self._connectors = list(connectors)
        self.connectors = nn.ModuleList(self._connectors)

    def forward(self, columns: Tensors) -> Tensors:
        changed: Tensors = {}
        for connector in self._connectors:
            changed |= connector.forward(columns | changed)
        return changed

    def learn(self, chunks: Chunks) -> None:
        for connector in self._connectors:
            connector.learn(chunks)


class Normalize(Connector):
    """Env to policy: brings one leaf to mean 0 and deviation 1, in float64, before narrowing it."""

    scale: Tensor
    offset: Tensor

    def __init__(self, leaf: BoxLeaf | ImageLeaf) -> None:
        super().__init__()
        self._name = leaf.name
        self.moments = RunningMoments(leaf.shape)
        # With a batch axis, since a tensor with no axes would not widen the observation to float64.
        self.register_buffer("scale", torch.ones(1, *leaf.shape, dtype=torch.float64))
        self.register_buffer("offset", torch.zeros(1, *leaf.shape, dtype=torch.float64))

    def forward(self, columns: Tensors) -> Tensors:
        normalized = torch.addcmul(self.offset, columns[self._name], self.scale)
        return {self._name: normalized.clamp_(-_NORMALIZED_LIMIT, _NORMALIZED_LIMIT).float()}

    def learn(self, chunks: Chunks) -> None:
        # The observations that were acted on: one that lies on a chunk boundary counts once.
        self.moments.update(torch.from_numpy(chunks.observations[self._name].take(chunks.step_rows, 0)))
        self.scale.copy_((self.moments.variance + _SMALLEST_VARIANCE).rsqrt())
        self.offset.copy_(-self.moments.mean * self.scale)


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
        # Bounds that only stand in for infinity, such as the dtype's own, say nothing about the scale.
        bounded = np.maximum(np.abs(low), np.abs(high)) < 1e9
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


class OffsetChoices(Connector):
    """Policy to env: counts each choice from its space's `start`, in its space's dtype."""

    starts: Tensor

    def __init__(self, leaf: ChoiceLeaf) -> None:
        super().__init__()
        self._leaf, self._dtype = leaf, getattr(torch, leaf.dtype)
        self.register_buffer("starts", torch.tensor(leaf.starts).reshape(leaf.shape), persistent=False)

    def forward(self, columns: Tensors) -> Tensors:
        return {self._leaf.name: (columns[self._leaf.name] + self.starts).to(self._dtype)}


class ClipRewards(Connector):
    """Episodes to learner: limits rewards to [-1, 1]."""

    def forward(self, columns: Tensors) -> Tensors:
        return {REWARD: columns[REWARD].clamp(-1, 1)}
