"""The built-in connectors from env to policy."""

import torch
from msgspec.structs import replace

from asyncrl.compute.tensors import Tensors
from asyncrl.envs.spaces import ChoiceLeaf, Space
from asyncrl.errors import ConfigError
from asyncrl.policies.connectors import REWARD, Connector
from asyncrl.policies.normalizer import Normalize

_MOST_FRAMES = 256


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
            if isinstance(stacked, ChoiceLeaf):
                stacked = replace(
                    stacked, sizes=stacked.sizes * self._frames, starts=stacked.starts * self._frames
                )
            self.memory[f"stack of {leaf.name}"] = torch.zeros(
                stacked.shape, dtype=getattr(torch, leaf.dtype)
            )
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
            if isinstance(leaf, ChoiceLeaf):
                seen = ChoiceLeaf(name, (), leaf.shape, "int64", leaf.sizes, (0,) * len(leaf.sizes))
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


BUILT_IN = {
    "normalize": Normalize,
    "frame_stack": FrameStack,
    "previous_action": PreviousAction,
    "previous_reward": PreviousReward,
}
