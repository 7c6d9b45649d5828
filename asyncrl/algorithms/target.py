"""A copy of a network that follows it from behind."""

import copy
from typing import Generic, TypeVar

from torch import Tensor, nn

from asyncrl.algorithms.optimizer import flatten
from asyncrl.policies.encoders import cnns
from asyncrl.policies.layers import settle
from asyncrl.policies.own_modules import own_modules

M = TypeVar("M", bound=nn.Module)


class Target(Generic[M]):
    def __init__(self, original: M, weights: Tensor) -> None:
        """`weights` is the flat vector that an `Optimizer` has made of the original's parameters."""
        self.network = copy.deepcopy(original).requires_grad_(False).eval()
        self.weights, self._followed = flatten(list(self.network.parameters())), weights
        # Users' modules may keep running statistics, as batch norm does. Of ours, only a CNN has any.
        pairs = zip(*([*own_modules(net), *cnns(net)] for net in (self.network, original)), strict=True)
        self._buffers = [
            both for ours, theirs in pairs for both in zip(ours.buffers(), theirs.buffers(), strict=True)
        ]
        settle(self.network)

    def follow(self, share: float) -> None:
        """Move this share of the way to the original."""
        self.weights.lerp_(self._followed, share)
        for ours, theirs in self._buffers:
            ours.copy_(theirs)
