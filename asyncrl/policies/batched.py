"""Running a policy on arrays: in many episodes at once for runners, and in one for `Policy.act`."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from asyncrl.compute.executor import Executor
from asyncrl.compute.tensors import Tensors, cache_attributes, to_arrays, to_tensors
from asyncrl.envs.results import ValueCheck
from asyncrl.envs.spaces import Space
from asyncrl.envs.validation import BadData, find_mask, flat_mask, leaf_value
from asyncrl.episodes.chunks import Array, Columns, take
from asyncrl.policies.connectors import REWARD
from asyncrl.policies.lstm import STATE
from asyncrl.policies.noise import Noise
from asyncrl.policies.weights import Weights

if TYPE_CHECKING:
    from asyncrl.policies.policy import Policy

_ONLY_SLOT = np.zeros(1, np.intp)
_OUTPUTS = "outputs"
_FEWEST_ROWS = 32


class PolicyOutput(Struct):
    actions: Columns
    samples: Columns
    outputs: Array
    """The parameters of the distribution that was sampled."""


class BatchedPolicy:
    """A policy, and the recurrent state of each slot's episode: its network's and its connectors'."""

    def __init__(self, policy: "Policy", slots: int) -> None:
        self.policy = policy
        self._advance: Callable[[Tensors], tuple[Tensor, Tensors]] = partial(policy.network, with_state=True)
        self._normalized: Callable[[Columns], Columns] = policy.normalized
        self._initial_state = to_arrays(policy.initial_state())
        self._states = {name: value[None].repeat(slots, 0) for name, value in self._initial_state.items()}

    def load(self, weights: Weights) -> None:
        """From now on, the policy must change in no other way."""
        self.policy.load(weights)
        self._normalized = self.policy.frozen_normalizer()

    def grow(self, slots: int) -> None:
        for name, rows in self._states.items():
            self._states[name] = np.resize(rows, (slots, *rows.shape[1:]))

    def move_to(self, device: torch.device, executor: Executor) -> None:
        """Run the network on `device`. Inputs and outputs stay on the CPU."""
        network = self.policy.network.to(device)
        cache_attributes(self.policy)

        def forward(inputs: Tensors) -> Tensors:
            outputs, states = network(inputs, with_state=True)
            return {_OUTPUTS: outputs, **states}

        def advance(inputs: Tensors) -> tuple[Tensor, Tensors]:
            rows = len(next(iter(inputs.values())))
            # A graph has one shape, so each serves a range of sizes.
            padding = max(_FEWEST_ROWS, 1 << (rows - 1).bit_length()) - rows if executor.compiles else 0
            # Not through pinned memory: that costs one more copy, and the result is waited for anyway.
            sent = {name: _padded(column.to(device), padding) for name, column in inputs.items()}
            results = {name: column[:rows].cpu() for name, column in executor.run(forward, sent).items()}
            return results.pop(_OUTPUTS), results

        self._advance = advance

    @property
    def is_stateful(self) -> bool:
        return bool(self._states)

    def reset(self, slots: Array) -> None:
        for name, value in self._initial_state.items():
            self._states[name][slots] = value

    def connect(self, slots: Array, observations: Columns, rewards: Array) -> Columns:
        """Pass new observations through the env-to-policy connectors, and return what those change.

        A final normaliser is left to `act`, so that each observation is held and sent only once.
        """
        connectors = self.policy.from_env
        if not self._states:
            return to_arrays(connectors.to_record(to_tensors(observations))) if connectors.recorded else {}
        states = take(self._states, slots)
        inputs = to_tensors(observations | states | {REWARD: rewards})
        changed = to_arrays(connectors.to_record(inputs))
        self._update_states(slots, {name: changed.pop(name) for name in changed.keys() & states.keys()})
        return changed | ({STATE: states[STATE]} if STATE in states else {})

    def act(self, slots: Array, inputs: Columns, masks: Array, noise: Noise | None) -> PolicyOutput:
        """With no `noise`, the most likely actions."""
        policy = self.policy
        outputs, states = self._advance(to_tensors(self._normalized(inputs)))
        outputs = policy.distribution.masked(outputs, mask_tensor(masks))
        samples = policy.choose(outputs, None if noise is None else noise.next(slots, policy.noise))
        if self._states:
            self._update_states(slots, to_arrays(states) | samples)
        actions = samples | (to_arrays(policy.to_env(to_tensors(samples))) if policy.to_env.steps else {})
        return PolicyOutput(actions, samples, outputs.numpy())

    def log_probs(self, output: PolicyOutput) -> Array:
        """`output` must come from the current weights."""
        outputs = torch.from_numpy(output.outputs)
        return self.policy.distribution.log_prob(outputs, to_tensors(output.samples)).numpy()

    def set_previous_actions(self, slots: Array, samples: Columns) -> None:
        """In place of `act`, where the actions come from a recording."""
        self._update_states(slots, samples)

    def _update_states(self, slots: Array, columns: Columns) -> None:
        for name in columns.keys() & self._states.keys():
            self._states[name][slots] = columns[name]


class Player:
    """Acts in one episode at a time, and keeps its recurrent state. See `Policy.player`."""

    def __init__(self, policy: "Policy") -> None:
        self._batched = BatchedPolicy(policy, 1)
        self._spec = policy.spec
        self._check = ValueCheck(policy.spec)
        self._noise = Noise(np.random.default_rng())
        self._mask_size = policy.spec.mask_size

    def reset(self) -> None:
        """Call this before the first observation of each episode."""
        self._batched.reset(_ONLY_SLOT)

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
        spec = self._spec
        rewards = np.array([reward], float)
        leaves = spec.observation.leaves
        columns = {leaf.name: leaf_value(leaf, observation, leaf.shape)[None].copy() for leaf in leaves}
        mask = find_mask(observation, info) if action_mask is None else action_mask
        masks = np.ones((1, self._mask_size), bool)
        if mask is not None and self._mask_size:
            masks[0] = flat_mask(spec, mask)
        if problems := self._check.problems(columns, rewards, masks, np.ones(1, bool)):
            raise BadData(problems[0])
        inputs = columns | self._batched.connect(_ONLY_SLOT, columns, rewards)
        actions = self._batched.act(_ONLY_SLOT, inputs, masks, None if greedy else self._noise).actions
        return spec.action.nest({name: column[0] for name, column in actions.items()})


def _padded(column: Tensor, rows: int) -> Tensor:
    """With copies of the last row, since zeros may be outside a discrete space."""
    return torch.cat([column, column[-1:].expand(rows, *column.shape[1:])]) if rows else column


def blank_samples(actions: Space) -> Columns:
    """One row of zeros, in the shapes and dtypes that samples have."""
    blank = {leaf.name: np.zeros((1, leaf.size), np.float32) for leaf in actions.leaves}
    return blank | {leaf.name: np.zeros((1, *leaf.shape), np.int64) for leaf in actions.discrete_leaves}


def mask_tensor(masks: Array) -> Tensor | None:
    """None where nothing is masked, which saves the work of masking."""
    return None if np.count_nonzero(masks) == masks.size else torch.from_numpy(masks)
