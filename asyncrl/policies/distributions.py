"""Action distributions, over the network's `outputs` for a batch of B.

Sampling is done on arrays, since it happens on every tick, where each torch call costs a hand-over of
the GIL. Log-probabilities are worked out only here, in torch, and for many ticks at a time.
"""

import math
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, softplus

from asyncrl.compute.tensors import Tensors
from asyncrl.envs.spaces import DiscreteLeaf, Leaf, Space
from asyncrl.episodes.chunks import Array, Columns

_FORBIDDEN = -1e9  # finite, so that 0 * log(0) is 0
_LEAST_LOG_STD, _MOST_LOG_STD = -10.0, 2.0
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Distribution(nn.Module):
    """Of one part of an action space. Samples are in the policy's units: -1 to 1, or counted from 0."""

    size: int
    """The outputs that it takes for each row."""

    def mode(self, outputs: Tensor, /) -> Tensor:
        raise NotImplementedError

    def noise(self, rows: int, random: np.random.Generator, /) -> Array:
        """All that is random in a sample. The same noise may serve for several steps."""
        return random.standard_normal((rows, self.size), "f")

    def sample(self, outputs: Tensor, noise: Array, /) -> Array:
        raise NotImplementedError

    def uniform(self, outputs: Tensor, noise: Array, /) -> Array:
        """Any action that is allowed, as in the warm-up."""
        return torch.from_numpy(noise / math.sqrt(2)).erf_().numpy()

    def log_prob(self, outputs: Tensor, samples: Tensor, /) -> Tensor:
        raise NotImplementedError

    def entropy(self, outputs: Tensor, /) -> Tensor:
        raise NotImplementedError


class Gaussian(Distribution):
    """Independent normals, with learned deviations that do not depend on the observation.

    Samples are (B, size).
    """

    def __init__(self, leaf: Leaf, initial_std: float) -> None:
        super().__init__()
        self.size = leaf.size
        self.log_std = nn.Parameter(torch.full((leaf.size,), math.log(initial_std), dtype=torch.float32))

    def mode(self, mean: Tensor) -> Tensor:
        return mean

    def sample(self, mean: Tensor, noise: Array) -> Array:
        samples: Array = mean.numpy() + np.exp(self.log_std.numpy()) * noise
        return samples

    def log_prob(self, mean: Tensor, samples: Tensor) -> Tensor:
        noise = (samples - mean) / self.log_std.exp()
        return torch.addcmul(-_LOG_SQRT_2PI - self.log_std, noise, noise, value=-0.5).sum(1)

    def entropy(self, mean: Tensor) -> Tensor:
        return (self.log_std + (0.5 + _LOG_SQRT_2PI)).sum().expand(len(mean))


class Squashed(Distribution):
    """The tanh of normals whose means and log deviations are both outputs. Samples are (B, size)."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.size = 2 * leaf.size

    def mode(self, outputs: Tensor) -> Tensor:
        return outputs.chunk(2, 1)[0].tanh()

    def noise(self, rows: int, random: np.random.Generator) -> Array:
        return random.standard_normal((rows, self.size // 2), "f")

    def sample(self, outputs: Tensor, noise: Array) -> Array:
        return self._unsquashed(outputs, torch.from_numpy(noise))[0].tanh_().numpy()

    def rsample(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Samples that gradients pass through, given standard normal noise, and their log-probabilities."""
        x, log_std = self._unsquashed(outputs, noise)
        return x.tanh(), self._log_density(x, noise, log_std)

    def log_prob(self, outputs: Tensor, samples: Tensor) -> Tensor:
        mean, log_std = self._unsquashed(outputs, torch.zeros_like(samples))
        x = samples.clamp(-1 + 1e-6, 1 - 1e-6).atanh()
        return self._log_density(x, (x - mean) / log_std.exp(), log_std)

    def _unsquashed(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = outputs.chunk(2, 1)
        log_std = log_std.clamp(_LEAST_LOG_STD, _MOST_LOG_STD)
        return torch.addcmul(mean, log_std.exp(), noise), log_std

    def _log_density(self, x: Tensor, noise: Tensor, log_std: Tensor) -> Tensor:
        # log(1 - tanh(x)^2) is 2 * (log 2 - x - softplus(-2x)), which does not overflow.
        constant = -0.5 * noise.square() - (_LOG_SQRT_2PI + 2 * math.log(2))
        return torch.add(constant - log_std, x + softplus(-2 * x), alpha=2).sum(1)


class Categorical(Distribution):
    """Independent discrete actions, padded to one length so that many take no more calls than one.

    Samples are (B, *leaf.shape), and count from 0.
    """

    columns: Tensor
    padding: Tensor

    def __init__(self, leaf: DiscreteLeaf) -> None:
        super().__init__()
        self.size, self._shape = sum(leaf.sizes), (*leaf.shape, max(leaf.sizes))
        self._ragged = len(set(leaf.sizes)) > 1
        real = torch.arange(max(leaf.sizes)) < torch.tensor(leaf.sizes)[:, None]
        self.register_buffer("columns", real.flatten().cumsum(0) - 1, persistent=False)
        self.register_buffer("padding", ~real.flatten(), persistent=False)

    def mode(self, logits: Tensor) -> Tensor:
        return self._by_action(logits).argmax(-1)

    def noise(self, rows: int, random: np.random.Generator) -> Array:
        return random.gumbel(size=(rows, *self._shape))

    def sample(self, logits: Tensor, noise: Array) -> Array:
        samples: Array = (self._by_action(logits).numpy() + noise).argmax(-1)
        return samples

    def uniform(self, logits: Tensor, noise: Array) -> Array:
        samples: Array = np.where(self._by_action(logits).numpy() > _FORBIDDEN, noise, -np.inf).argmax(-1)
        return samples

    def log_prob(self, logits: Tensor, samples: Tensor) -> Tensor:
        if samples.ndim == 1:
            return -cross_entropy(logits, samples, reduction="none")
        losses = cross_entropy(self._by_action(logits).movedim(-1, 1), samples, reduction="none")
        return -losses.flatten(1).sum(1)

    def entropy(self, logits: Tensor) -> Tensor:
        log_probs = self._by_action(logits).log_softmax(-1)
        return -(log_probs.exp() * log_probs).flatten(1).sum(1)

    def _by_action(self, logits: Tensor) -> Tensor:
        if self._ragged:
            logits = logits.index_select(1, self.columns).masked_fill(self.padding, 2 * _FORBIDDEN)
        return logits if len(self._shape) == 1 else torch.unflatten(logits, 1, self._shape)


class Greedy(Categorical):
    """Over Q-values. Exploring is left to the policy's `randomness`."""

    def sample(self, logits: Tensor, noise: Array) -> Array:
        samples: Array = logits.numpy().argmax(1)
        return samples


class ActionDistribution(nn.Module):
    """One distribution for each leaf of an action space, independent given the observation."""

    def __init__(self, space: Space, parts: list[Distribution]) -> None:
        super().__init__()
        self._names = [leaf.name for leaf in space.leaves]
        self._parts = parts
        self.parts = nn.ModuleList(self._parts)
        self._sizes = [part.size for part in self._parts]
        self.size = sum(self._sizes)
        stops = accumulate(sum(leaf.sizes) for leaf in space.discrete_leaves)
        self._mask_columns = {
            leaf.name: slice(stop - sum(leaf.sizes), stop)
            for leaf, stop in zip(space.discrete_leaves, stops, strict=True)
        }

    def masked(self, outputs: Tensor, masks: Tensor | None) -> Tensor:
        """Rule out the discrete actions that `masks`, which is (B, mask_size), forbids. None allows all."""
        if masks is None:
            return outputs
        pieces = {name: piece for name, _, piece in self._split(outputs)}
        for name, columns in self._mask_columns.items():
            pieces[name] = torch.where(masks[:, columns], pieces[name], _FORBIDDEN)
        return pieces[self._names[0]] if len(pieces) == 1 else torch.cat(list(pieces.values()), 1)

    def mode(self, outputs: Tensor) -> Tensors:
        """The most likely action."""
        return {name: part.mode(piece) for name, part, piece in self._split(outputs)}

    def noise(self, rows: int, random: np.random.Generator) -> Columns:
        return {name: part.noise(rows, random) for name, part in zip(self._names, self._parts, strict=True)}

    def sample(self, outputs: Tensor, noise: Columns) -> Columns:
        """A random action. This needs a policy that is on the CPU and has no gradients."""
        return {name: part.sample(piece, noise[name]) for name, part, piece in self._split(outputs)}

    def uniform(self, outputs: Tensor, noise: Columns) -> Columns:
        """Any action that the masks allow."""
        return {name: part.uniform(piece, noise[name]) for name, part, piece in self._split(outputs)}

    def rsample(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """For the squashed head: `Squashed.rsample` for all the leaves, side by side."""
        noises = noise.split_with_sizes([size // 2 for size in self._sizes], 1)
        parts: Any = self._split(outputs)
        pairs = [part.rsample(piece, own) for (_, part, piece), own in zip(parts, noises, strict=True)]
        samples, log_probs = zip(*pairs, strict=True)
        return samples[0] if len(samples) == 1 else torch.cat(samples, 1), _total(list(log_probs))

    def log_prob(self, outputs: Tensor, samples: Tensors) -> Tensor:
        return _total([part.log_prob(piece, samples[name]) for name, part, piece in self._split(outputs)])

    def entropy(self, outputs: Tensor) -> Tensor:
        return _total([part.entropy(piece) for _, part, piece in self._split(outputs)])

    def _split(self, outputs: Tensor) -> "zip[tuple[str, Distribution, Tensor]]":
        pieces = outputs.split_with_sizes(self._sizes, 1) if len(self._sizes) > 1 else (outputs,)
        return zip(self._names, self._parts, pieces, strict=True)


def _total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])
