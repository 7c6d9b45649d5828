"""The built-in connectors: from env to policy, from policy to env, and from episodes to learner."""

import math
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from asyncrl.compute.tensors import Tensors, to_tensors
from asyncrl.config import Config
from asyncrl.envs.spaces import BoxLeaf, DiscreteLeaf, Space
from asyncrl.episodes.chunks import Array, Chunks, take
from asyncrl.errors import ConfigError
from asyncrl.policies.connectors import REWARD, Connector, build_connectors
from asyncrl.policies.normalizer import Normalize

_MOST_FRAMES = 256
_LARGEST_BOUND = 1e9


class FrameStack(Connector):
    """The last `frames` observations, oldest first, on a new axis. An episode's first one fills the stack."""

    def __init__(self, frames: int = 4) -> None:
        super().__init__()
        if not isinstance(frames, int) or not 1 <= frames <= _MOST_FRAMES:
            raise ConfigError(
                f"frame_stack has frames = {frames!r}: expected a whole number from 1 to {_MOST_FRAMES}"
            )
        self._frames = frames

    def bind(self, observations: Space, actions: Space) -> Space:
        self._leaves = [leaf for leaf in observations.leaves if not leaf.is_mask]
        self.memory["stack is filled"] = torch.tensor(False)
        for leaf in self._leaves:
            stacked = replace(leaf, shape=(self._frames, *leaf.shape))
            if isinstance(stacked, DiscreteLeaf):
                sizes, starts = stacked.sizes * self._frames, stacked.starts * self._frames
                stacked = replace(stacked, sizes=sizes, starts=starts)
            dtype = getattr(torch, leaf.dtype)
            self.memory[f"stack of {leaf.name}"] = torch.zeros(stacked.shape, dtype=dtype)
            observations = observations.with_leaf(stacked)
        return observations

    def forward(self, columns: Tensors) -> Tensors:
        filled = columns["stack is filled"]
        changed = {"stack is filled": torch.ones_like(filled)}
        for leaf in self._leaves:
            earlier = columns[f"stack of {leaf.name}"][:, 1:]
            newest = columns[leaf.name].unsqueeze(1).to(earlier.dtype)
            earlier = torch.where(filled.reshape(-1, *[1] * (earlier.ndim - 1)), earlier, newest)
            changed[leaf.name] = changed[f"stack of {leaf.name}"] = torch.cat([earlier, newest], 1)
        return changed


class PreviousAction(Connector):
    """Adds the action before each observation, in the policy's units. It is 0 at an episode's start."""

    looks_back = True

    def bind(self, observations: Space, actions: Space) -> Space:
        self._names = [leaf.name for leaf in actions.leaves]
        for leaf in actions.leaves:
            name = f"previous {leaf.name}"
            if isinstance(leaf, DiscreteLeaf):
                seen = DiscreteLeaf(name, (), leaf.shape, "int64", leaf.sizes, (0,) * len(leaf.sizes))
                observations = observations.with_leaf(seen)
            else:
                observations = observations.with_box(name, (leaf.size,))
        return observations

    def forward(self, columns: Tensors) -> Tensors:
        return {f"previous {name}": columns[name] for name in self._names}


class PreviousReward(Connector):
    """Adds the reward that came with each observation. It is 0 at an episode's start."""

    looks_back = True

    def bind(self, observations: Space, actions: Space) -> Space:
        return observations.with_box(f"previous {REWARD}", ())

    def forward(self, columns: Tensors) -> Tensors:
        return {f"previous {REWARD}": columns[REWARD].float()}


ENV_TO_POLICY = {
    "normalize": Normalize,
    "frame_stack": FrameStack,
    "previous_action": PreviousAction,
    "previous_reward": PreviousReward,
}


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
        actions = torch.addcmul(self.centre, columns[self._leaf.name], self.radius)
        actions = actions.clamp_(self.low, self.high)
        if not self._dtype.is_floating_point:
            actions = actions.round_()
        if len(self._leaf.shape) != 1:
            actions = actions.reshape(actions.shape[0], *self._leaf.shape)
        return {self._leaf.name: actions if actions.dtype is self._dtype else actions.to(self._dtype)}

    def inverse(self, actions: Tensors) -> Tensors:
        flat = actions[self._leaf.name].reshape(-1, self._leaf.size).double().clamp(self.low, self.high)
        return {self._leaf.name: ((flat - self.centre) / self.radius.clamp(min=1e-30)).float()}


class OffsetDiscrete(Connector):
    """Policy to env: counts each discrete action from its space's `start`, in its space's dtype."""

    starts: Tensor

    def __init__(self, leaf: DiscreteLeaf) -> None:
        super().__init__()
        self._leaf, self._dtype = leaf, getattr(torch, leaf.dtype)
        self.register_buffer("starts", torch.tensor(leaf.starts).reshape(leaf.shape), persistent=False)

    def forward(self, columns: Tensors) -> Tensors:
        return {self._leaf.name: (columns[self._leaf.name] + self.starts).to(self._dtype)}

    def inverse(self, actions: Tensors) -> Tensors:
        return {self._leaf.name: actions[self._leaf.name].long() - self.starts}


def action_scalers(actions: Space) -> list[ScaleBox | OffsetDiscrete]:
    boxes = [ScaleBox(leaf) for leaf in actions.leaves if isinstance(leaf, BoxLeaf)]
    offset = [leaf for leaf in actions.discrete_leaves if any(leaf.starts) or leaf.dtype != "int64"]
    return [*boxes, *map(OffsetDiscrete, offset)]


class ClipRewards(Connector):
    def __init__(self, limit: float = 1.0) -> None:
        super().__init__()
        self._limit = _positive("clip_rewards has limit", limit)

    def forward(self, columns: Tensors) -> Tensors:
        return {REWARD: columns[REWARD].clamp(-self._limit, self._limit)}


class ScaleRewards(Connector):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self._factor = _positive("scale_rewards has factor", factor)

    def forward(self, columns: Tensors) -> Tensors:
        return {REWARD: columns[REWARD] * self._factor}


_TO_LEARNER = {"clip_rewards": ClipRewards, "scale_rewards": ScaleRewards}


class ToLearner(nn.ModuleList):
    """Its columns have a row for each step: the reward, the action, and the observations before and after."""

    def __init__(self, config: Config) -> None:
        parts = [*config.connectors.to_learner, *["clip_rewards"] * bool(config.algorithm.clip_rewards)]
        super().__init__(build_connectors("to_learner", parts, _TO_LEARNER))

    def transform(self, chunks: Chunks) -> Chunks:
        connectors: list[Any] = list(self)
        if not connectors:
            return chunks
        columns = {REWARD: chunks.rewards, "terminated": chunks.is_terminal, **chunks.actions}
        if not set(map(type, connectors)) <= {ClipRewards, ScaleRewards}:  # pixels are expensive to copy
            before, after = (take(chunks.observations, chunks.step_rows + ahead) for ahead in (0, 1))
            columns |= before | {f"next {name}": column for name, column in after.items()}
        tensors = to_tensors(columns)
        for connector in connectors:
            connector.learn(tensors)
            tensors |= connector(tensors)
            if (shape := tuple(tensors[REWARD].shape)) != (chunks.steps,):
                name = type(connector).__name__
                raise ConfigError(
                    f"connectors.to_learner: {name} gave {chunks.steps} steps a reward of shape {shape}"
                )
        return replace(chunks, rewards=tensors[REWARD].detach().double().numpy())


def _positive(what: str, value: float) -> float:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ConfigError(f"{what} = {value!r}: expected a number above 0")
    return value
