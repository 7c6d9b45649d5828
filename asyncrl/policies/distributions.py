"""Action distributions. `torch.distributions` would triple the cost of acting with a small net.

Each takes the network's `outputs` for a batch of B. Samples are (B, n), and the rest is (B,).
"""

import math
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.envs.spaces import BoxLeaf, ChoiceLeaf, Space
from asyncrl.policies.encoders import Tensors

_FORBIDDEN = -1e9  # finite, so that 0 * log(0) is 0
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Gaussian(nn.Module):
    """Independent normals, whose deviations are learned but do not depend on the observation."""

    def __init__(self, leaf: BoxLeaf) -> None:
        super().__init__()
        self.size = leaf.size
        self.log_std = nn.Parameter(torch.zeros(leaf.size))

    def mode(self, mean: Tensor) -> Tensor:
        return mean

    def sample(self, mean: Tensor, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        noise = torch.from_numpy(random.standard_normal(mean.shape, np.float32))
        return torch.addcmul(mean, noise, self.log_std.exp()), self._log_density(noise)

    def evaluate(self, mean: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
        entropy = self.log_std.sum() + self.size * (0.5 + _LOG_SQRT_2PI)
        return self._log_density((samples - mean) / self.log_std.exp()), entropy.expand(len(mean))

    def _log_density(self, noise: Tensor) -> Tensor:
        return torch.addcmul(self.log_std + _LOG_SQRT_2PI, noise, noise, value=0.5).sum(1).neg()


class Categorical(nn.Module):
    """Independent choices. They are padded to one length, so that many cost no more calls than one."""

    layout: Tensor
    padding: Tensor

    def __init__(self, leaf: ChoiceLeaf) -> None:
        super().__init__()
        self.size, self._shape = sum(leaf.sizes), (len(leaf.sizes), max(leaf.sizes))
        self._ragged = len(set(leaf.sizes)) > 1
        real = torch.arange(max(leaf.sizes)) < torch.tensor(leaf.sizes)[:, None]
        self.register_buffer("layout", real.flatten().cumsum(0) - 1, persistent=False)
        self.register_buffer("padding", ~real.flatten(), persistent=False)

    def mode(self, logits: Tensor) -> Tensor:
        return self._by_choice(logits).argmax(2)

    def sample(self, logits: Tensor, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        log_probs = self._by_choice(logits).log_softmax(2)
        samples = (log_probs + torch.from_numpy(random.gumbel(size=log_probs.shape))).argmax(2)
        return samples, self._log_prob(log_probs, samples)

    def evaluate(self, logits: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self._by_choice(logits).log_softmax(2)
        return self._log_prob(log_probs, samples), (log_probs.exp() * log_probs).sum((1, 2)).neg()

    def _by_choice(self, logits: Tensor) -> Tensor:
        if self._ragged:
            logits = logits.index_select(1, self.layout).masked_fill(self.padding, _FORBIDDEN)
        return logits.unflatten(1, self._shape)

    @staticmethod
    def _log_prob(log_probs: Tensor, samples: Tensor) -> Tensor:
        return log_probs.gather(2, samples.unsqueeze(2)).sum((1, 2))


class ActionDistribution(nn.Module):
    """One distribution for each leaf of an action space, independent given the observation.

    `masks` is (B, mask_size), or None where every action is allowed.
    """

    def __init__(self, space: Space) -> None:
        super().__init__()
        self._parts = {
            leaf.name: Gaussian(leaf) if isinstance(leaf, BoxLeaf) else Categorical(leaf)  # type: ignore[arg-type]
            for leaf in space.leaves
        }
        self.parts = nn.ModuleList(self._parts.values())
        self._sizes = [part.size for part in self._parts.values()]
        self.size = sum(self._sizes)
        stops = accumulate(sum(leaf.sizes) for leaf in space.choices)
        self._mask_columns = {
            leaf.name: slice(stop - sum(leaf.sizes), stop)
            for leaf, stop in zip(space.choices, stops, strict=True)
        }

    def mode(self, outputs: Tensor, masks: Tensor | None) -> Tensors:
        """The most likely action."""
        return {name: self._parts[name].mode(part) for name, part in self._split(outputs, masks).items()}

    def sample(
        self, outputs: Tensor, masks: Tensor | None, random: np.random.Generator
    ) -> tuple[Tensors, Tensor]:
        """A random action and its log-probability. The tensors must be on the CPU."""
        drawn = {
            name: self._parts[name].sample(part, random) for name, part in self._split(outputs, masks).items()
        }
        return {name: pair[0] for name, pair in drawn.items()}, _total([pair[1] for pair in drawn.values()])

    def evaluate(self, outputs: Tensor, masks: Tensor | None, samples: Tensors) -> tuple[Tensor, Tensor]:
        """The log-probability of `samples`, and the entropy."""
        pairs = [
            self._parts[name].evaluate(part, samples[name])
            for name, part in self._split(outputs, masks).items()
        ]
        return _total([pair[0] for pair in pairs]), _total([pair[1] for pair in pairs])

    def _split(self, outputs: Tensor, masks: Tensor | None) -> Tensors:
        parts = dict(
            zip(
                self._parts, outputs.split(self._sizes, 1) if len(self._sizes) > 1 else [outputs], strict=True
            )
        )
        if masks is not None:
            for name, columns in self._mask_columns.items():
                parts[name] = torch.where(masks[:, columns], parts[name], _FORBIDDEN)
        return parts


def _total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])
