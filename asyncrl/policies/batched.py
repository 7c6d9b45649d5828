"""A policy at work on arrays, in many episodes at once."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from asyncrl.compute.tensors import Tensors, to_arrays, to_tensors
from asyncrl.envs.spaces import ChoiceLeaf, Space
from asyncrl.envs.validation import BadData, ValueCheck, find_mask, flat_mask, leaf_value
from asyncrl.episodes.chunks import Array, Columns, take
from asyncrl.policies.connectors import REWARD
from asyncrl.policies.lstm import STATE

if TYPE_CHECKING:
    from asyncrl.policies.policy import Policy

_ONLY_SLOT = np.zeros(1, np.intp)


class PolicyOutput(Struct):
    actions: Columns
    samples: Columns
    outputs: Array
    """What the samples were drawn from."""


class BatchedPolicy:
    """Keeps the policy's memory of each slot's episode. Runners and `Policy.act` both work through this."""

    def __init__(self, policy: "Policy", slots: int) -> None:
        self.policy = policy
        self.advance: Callable[[Tensors], tuple[Tensor, Tensors]] = partial(policy.network, with_state=True)
        self._initial = to_arrays(policy.initial_memory())
        self._memory = {name: value[None].repeat(slots, 0) for name, value in self._initial.items()}

    def grow(self, slots: int) -> None:
        self._memory = {
            name: np.resize(rows, (slots, *rows.shape[1:])) for name, rows in self._memory.items()
        }

    @property
    def remembers(self) -> bool:
        return bool(self._memory)

    def forget(self, slots: Array) -> None:
        for name, value in self._initial.items():
            self._memory[name][slots] = value

    def connect(self, slots: Array, observations: Columns, rewards: Array) -> Columns:
        """Pass new observations through the env-to-policy connectors, and return what those change.

        A final normaliser is left to `decide`, so that each observation is held and sent only once.
        """
        if not self._memory:
            return to_arrays(self.policy.from_env.to_record(to_tensors(observations)))
        recalled = take(self._memory, slots)
        changed = to_arrays(
            self.policy.from_env.to_record(to_tensors(observations | recalled | {REWARD: rewards}))
        )
        self._remember(slots, {name: changed.pop(name) for name in changed.keys() & recalled.keys()})
        return changed | ({STATE: recalled[STATE]} if STATE in recalled else {})

    def decide(
        self, slots: Array, inputs: Columns, masks: Array, random: np.random.Generator | None
    ) -> PolicyOutput:
        """With no `random`, the most likely actions."""
        policy = self.policy
        outputs, memory = self.advance(policy.normalized(to_tensors(inputs)))
        outputs = policy.distribution.masked(outputs, mask_tensor(masks))
        samples = policy.choose(outputs, random)
        if self._memory:
            self._remember(slots, to_arrays(memory) | samples)
        actions = samples | to_arrays(policy.to_env.forward(to_tensors(samples)))
        return PolicyOutput(actions, samples, outputs.numpy())

    def follow(self, slots: Array, samples: Columns) -> None:
        """Remember actions that somebody else chose."""
        self._remember(slots, samples)

    def _remember(self, slots: Array, columns: Columns) -> None:
        for name in columns.keys() & self._memory.keys():
            self._memory[name][slots] = columns[name]


class Player:
    """Plays one episode at a time, and keeps what the policy remembers of it. See `Policy.player`."""

    def __init__(self, policy: "Policy") -> None:
        self._players, self._spec = BatchedPolicy(policy, 1), policy.spec
        self._check, self._random = ValueCheck(policy.spec), np.random.default_rng()
        self._mask_size = policy.spec.mask_size

    def reset(self) -> None:
        """Call this before the first observation of each episode."""
        self._players.forget(_ONLY_SLOT)

    def act(
        self,
        observation: Any,
        info: Any = None,
        *,
        action_mask: Any = None,
        reward: float = 0.0,
        greedy: bool = True,
    ) -> Any:
        """See `Policy.act`."""
        spec, rewards = self._spec, np.array([reward], float)
        columns = {
            leaf.name: leaf_value(leaf, observation, leaf.shape)[None].copy()
            for leaf in spec.observation.leaves
        }
        mask = find_mask(observation, info) if action_mask is None else action_mask
        masks = np.ones((1, self._mask_size), bool)
        if mask is not None and self._mask_size:
            masks[0] = flat_mask(spec, mask)
        for problem in self._check.problems(columns, rewards, masks, np.ones(1, bool)).values():
            raise BadData(problem)
        inputs = columns | self._players.connect(_ONLY_SLOT, columns, rewards)
        actions = self._players.decide(_ONLY_SLOT, inputs, masks, None if greedy else self._random).actions
        return spec.action.nest({name: column[0] for name, column in actions.items()})


def blank_samples(actions: Space) -> Columns:
    """One row of zeros, in the shapes and dtypes that samples have."""
    return {
        leaf.name: np.zeros((1, *leaf.shape), np.int64)
        if isinstance(leaf, ChoiceLeaf)
        else np.zeros((1, leaf.size), "f")
        for leaf in actions.leaves
    }


def mask_tensor(masks: Array) -> Tensor | None:
    """None where nothing is masked, which saves the work of masking."""
    return None if np.count_nonzero(masks) == masks.size else torch.from_numpy(masks)
