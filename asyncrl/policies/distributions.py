"""Action distributions, over the network's `outputs` for a batch of B.

Drawing is done on arrays, since it happens on every tick, where each torch call costs a hand-over of
the GIL. Log-probabilities are worked out only here, in torch, and for many ticks at a time.
"""

import math
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, softplus

from asyncrl.envs.spaces import BoxLeaf, ChoiceLeaf, Leaf, Space
from asyncrl.episodes.chunks import Array, Columns
from asyncrl.errors import ConfigError
from asyncrl.policies.layers import Tensors
from asyncrl.policies.to_env import is_bounded
from asyncrl.policies.weights import Design

_FORBIDDEN = -1e9  # finite, so that 0 * log(0) is 0
_LEAST_LOG_STD, _MOST_LOG_STD = -10.0, 2.0
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Gaussian(nn.Module):
    """Independent normals, with learned deviations that do not depend on the observation.

    Samples are (B, size).
    """

    def __init__(self, leaf: Leaf, initial_std: float) -> None:
        super().__init__()
        self.size = leaf.size
        self.log_std = nn.Parameter(torch.full((leaf.size,), math.log(initial_std), dtype=torch.float32))

    def mode(self, mean: Tensor) -> Tensor:
        return mean

    def sample(self, mean: Tensor, random: np.random.Generator) -> Array:
        samples: Array = mean.numpy() + np.exp(self.log_std.numpy()) * random.standard_normal(mean.shape, "f")
        return samples

    def uniform(self, mean: Tensor, random: np.random.Generator) -> Array:
        return random.uniform(-1, 1, mean.shape).astype("f")

    def log_prob(self, mean: Tensor, samples: Tensor) -> Tensor:
        noise = (samples - mean) / self.log_std.exp()
        return torch.addcmul(-_LOG_SQRT_2PI - self.log_std, noise, noise, value=-0.5).sum(1)

    def entropy(self, mean: Tensor) -> Tensor:
        return (self.log_std + (0.5 + _LOG_SQRT_2PI)).sum().expand(len(mean))


class Squashed(nn.Module):
    """The tanh of normals whose means and log deviations are both outputs. Samples are (B, size)."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.size = 2 * leaf.size

    def mode(self, outputs: Tensor) -> Tensor:
        return outputs.chunk(2, 1)[0].tanh()

    def sample(self, outputs: Tensor, random: np.random.Generator) -> Array:
        noise = torch.from_numpy(random.standard_normal((len(outputs), self.size // 2), "f"))
        return self._unsquashed(outputs, noise)[0].tanh_().numpy()

    def uniform(self, outputs: Tensor, random: np.random.Generator) -> Array:
        return random.uniform(-1, 1, (len(outputs), self.size // 2)).astype("f")

    def draw(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Samples that gradients pass through, given standard normal noise, and their log-probabilities."""
        x, log_std = self._unsquashed(outputs, noise)
        return x.tanh(), self._log_density(x, noise, log_std)

    def log_prob(self, outputs: Tensor, samples: Tensor) -> Tensor:
        mean, log_std = self._unsquashed(outputs, torch.zeros_like(samples))
        x = samples.clamp(-1 + 1e-6, 1 - 1e-6).atanh()
        return self._log_density(x, (x - mean) / log_std.exp(), log_std)

    def entropy(self, outputs: Tensor) -> Tensor:
        raise NotImplementedError("it has no closed form: use the log-probabilities from `draw`")

    def _unsquashed(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = outputs.chunk(2, 1)
        log_std = log_std.clamp(_LEAST_LOG_STD, _MOST_LOG_STD)
        return torch.addcmul(mean, log_std.exp(), noise), log_std

    def _log_density(self, x: Tensor, noise: Tensor, log_std: Tensor) -> Tensor:
        # log(1 - tanh(x)^2) is 2 * (log 2 - x - softplus(-2x)), which does not overflow.
        constant = -0.5 * noise.square() - (_LOG_SQRT_2PI + 2 * math.log(2))
        return torch.add(constant - log_std, x + softplus(-2 * x), alpha=2).sum(1)


class Categorical(nn.Module):
    """Independent choices, padded to one length so that many take no more calls than one.

    Samples are (B, *leaf.shape), and count from 0.
    """

    layout: Tensor
    padding: Tensor

    def __init__(self, leaf: ChoiceLeaf) -> None:
        super().__init__()
        self.size, self._shape = sum(leaf.sizes), (*leaf.shape, max(leaf.sizes))
        self._ragged = len(set(leaf.sizes)) > 1
        real = torch.arange(max(leaf.sizes)) < torch.tensor(leaf.sizes)[:, None]
        self.register_buffer("layout", real.flatten().cumsum(0) - 1, persistent=False)
        self.register_buffer("padding", ~real.flatten(), persistent=False)

    def mode(self, logits: Tensor) -> Tensor:
        return self._by_choice(logits).argmax(-1)

    def sample(self, logits: Tensor, random: np.random.Generator) -> Array:
        scores = self._by_choice(logits).numpy()
        samples: Array = (scores + random.gumbel(size=scores.shape)).argmax(-1)
        return samples

    def uniform(self, logits: Tensor, random: np.random.Generator) -> Array:
        allowed = self._by_choice(logits).numpy() > _FORBIDDEN
        samples: Array = (allowed + random.random(allowed.shape)).argmax(-1)
        return samples

    def log_prob(self, logits: Tensor, samples: Tensor) -> Tensor:
        if samples.ndim == 1:
            return -cross_entropy(logits, samples, reduction="none")
        return (
            -cross_entropy(self._by_choice(logits).movedim(-1, 1), samples, reduction="none")
            .flatten(1)
            .sum(1)
        )

    def entropy(self, logits: Tensor) -> Tensor:
        log_probs = self._by_choice(logits).log_softmax(-1)
        return -(log_probs.exp() * log_probs).flatten(1).sum(1)

    def _by_choice(self, logits: Tensor) -> Tensor:
        if self._ragged:
            logits = logits.index_select(1, self.layout).masked_fill(self.padding, 2 * _FORBIDDEN)
        return logits if len(self._shape) == 1 else torch.unflatten(logits, 1, self._shape)


class Greedy(Categorical):
    """Over Q-values. Exploring is left to the policy's `randomness`."""

    def sample(self, logits: Tensor, random: np.random.Generator) -> Array:
        samples: Array = logits.numpy().argmax(1)
        return samples


Distribution = Gaussian | Squashed | Categorical


class ActionDistribution(nn.Module):
    """One distribution for each leaf of an action space, independent given the observation."""

    def __init__(self, space: Space, design: Design) -> None:
        """Raises `ConfigError` if the design's head cannot put out such actions."""
        super().__init__()
        self._names = [leaf.name for leaf in space.leaves]
        self._parts = [_distribution_for(leaf, space, design) for leaf in space.leaves]
        self.parts = nn.ModuleList(self._parts)
        self._sizes = [part.size for part in self._parts]
        self.size = sum(self._sizes)
        stops = accumulate(sum(leaf.sizes) for leaf in space.choices)
        self._mask_columns = {
            leaf.name: slice(stop - sum(leaf.sizes), stop)
            for leaf, stop in zip(space.choices, stops, strict=True)
        }

    def masked(self, outputs: Tensor, masks: Tensor | None) -> Tensor:
        """Rule out the choices that `masks`, which is (B, mask_size), forbids. None allows all."""
        if masks is None:
            return outputs
        pieces = [
            torch.where(masks[:, self._mask_columns[name]], piece, _FORBIDDEN)
            if name in self._mask_columns
            else piece
            for name, _, piece in self._split(outputs)
        ]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)

    def mode(self, outputs: Tensor) -> Tensors:
        """The most likely action."""
        return {name: part.mode(piece) for name, part, piece in self._split(outputs)}

    def sample(self, outputs: Tensor, random: np.random.Generator) -> Columns:
        """A random action. This needs a policy that is on the CPU and has no gradients."""
        return {name: part.sample(piece, random) for name, part, piece in self._split(outputs)}

    def uniform(self, outputs: Tensor, random: np.random.Generator) -> Columns:
        """Any action that the masks allow."""
        return {name: part.uniform(piece, random) for name, part, piece in self._split(outputs)}

    def draw(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """For the squashed head: `Squashed.draw` for all the leaves, side by side."""
        noises = noise.split_with_sizes([size // 2 for size in self._sizes], 1)
        drawn = [
            part.draw(piece, own)
            for (_, part, piece), own in zip(self._split(outputs), noises, strict=True)
            if isinstance(part, Squashed)
        ]
        samples, log_probs = zip(*drawn, strict=True)
        return samples[0] if len(samples) == 1 else torch.cat(samples, 1), _total(list(log_probs))

    def log_prob(self, outputs: Tensor, samples: Tensors) -> Tensor:
        return _total([part.log_prob(piece, samples[name]) for name, part, piece in self._split(outputs)])

    def entropy(self, outputs: Tensor) -> Tensor:
        return _total([part.entropy(piece) for _, part, piece in self._split(outputs)])

    def _split(self, outputs: Tensor) -> "zip[tuple[str, Distribution, Tensor]]":
        pieces = outputs.split_with_sizes(self._sizes, 1) if len(self._sizes) > 1 else (outputs,)
        return zip(self._names, self._parts, pieces, strict=True)


def _distribution_for(leaf: Leaf, space: Space, design: Design) -> Distribution:
    if design.head == "stochastic":
        return Categorical(leaf) if isinstance(leaf, ChoiceLeaf) else Gaussian(leaf, design.model.initial_std)
    if design.head == "q" and isinstance(leaf, ChoiceLeaf) and not leaf.shape and len(space.leaves) == 1:
        return Greedy(leaf)
    if design.head == "squashed" and _suits_sac(leaf):
        return Squashed(leaf)
    demand = "dqn needs one Discrete action" if design.head == "q" else "sac needs Box actions with bounds"
    if len(space.leaves) > 1 and design.head == "q":
        found = f"there are {len(space.leaves)}"
    else:
        kind = (
            "discrete"
            if isinstance(leaf, ChoiceLeaf)
            else "a Box"
            if _suits_sac(leaf)
            else "an unbounded Box"
        )
        found = f"{leaf.name} is {kind}, of shape {leaf.shape}"
    others = ["sac"] * all(map(_suits_sac, space.leaves)) + ["dqn"] * (
        list(space.leaves) == space.choices == [leaf] and not leaf.shape
    )
    raise ConfigError(f"{demand}, and {found}: set algorithm.name to {', '.join([*others, 'ppo'])} or impala")


def _suits_sac(leaf: Leaf) -> bool:
    return isinstance(leaf, BoxLeaf) and bool(is_bounded(leaf).all())


def _total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])
