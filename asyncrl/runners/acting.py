"""A runner's own copy of a policy, on the right device and thread."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar, TypeVarTuple

import numpy as np
import torch
from torch import Tensor

from asyncrl.actors.thread import WorkerThread
from asyncrl.compute.devices import claim_thread
from asyncrl.compute.tensors import Tensors, cache_attributes, send, to_tensors
from asyncrl.envs.results import Results
from asyncrl.envs.shared_memory import STARTED
from asyncrl.episodes.chunks import Array, Columns
from asyncrl.policies.batched import BatchedPolicy, PolicyOutput
from asyncrl.policies.policy import Policy
from asyncrl.policies.weights import Weights

T = TypeVar("T")
Args = TypeVarTuple("Args")


@dataclass
class Stage:
    """Where one runner's large nets act."""

    device: torch.device
    thread: WorkerThread
    claimed: bool = False


class Actor:
    """A small net acts on the event loop, on the CPU, which is quicker than any hand-over.

    A large one acts in a thread, on the learner's device and its own stream. Meanwhile the slots that
    it is not acting for go on stepping, so groups of slots take turns by themselves.
    """

    def __init__(
        self, weights: Weights, slots: int, stage: Stage, random: np.random.Generator | None
    ) -> None:
        """With no `random`, it takes the most likely actions."""
        self.weights, self.policy = weights, Policy.restore(weights)
        self.players, self._random = BatchedPolicy(self.policy, slots), random
        self._stage = stage if self.policy.is_large else None
        self._placed = False
        if self._stage is None:
            cache_attributes(self.policy)

    async def load(self, weights: Weights) -> None:
        if weights is not self.weights:
            await self._call(self.policy.load, weights)
            self.weights = weights

    def connect(self, results: Results) -> Columns:
        if self.players.remembers:
            self.players.forget(results.slots[results.outcomes == STARTED])
        return self.players.connect(results.slots, results.observations, results.rewards)

    async def decide(self, slots: Array, inputs: Columns, masks: Array) -> PolicyOutput:
        return await self._call(self.players.decide, slots, inputs, masks, self._random)

    def log_probs(self, decisions: PolicyOutput) -> Array:
        """For decisions that were made with the current weights."""
        outputs = torch.from_numpy(decisions.outputs)
        return self.policy.distribution.log_prob(outputs, to_tensors(decisions.samples)).numpy()

    async def _call(self, function: Callable[[*Args], T], *args: *Args) -> T:
        if self._stage is None:
            return function(*args)
        if not self._placed:
            await self._stage.thread.run(self._place, self._stage)
        return await self._stage.thread.run(function, *args)

    def _place(self, stage: Stage) -> None:
        if not stage.claimed:
            claim_thread(stage.device, 1)
        network = self.policy.network.to(stage.device)
        cache_attributes(self.policy)

        def advance(inputs: Tensors) -> tuple[Tensor, Tensors]:
            outputs, memory = network(
                {name: send(v, stage.device) for name, v in inputs.items()}, with_state=True
            )
            return outputs.cpu(), {name: value.cpu() for name, value in memory.items()}

        self.players.advance, self._placed, stage.claimed = advance, True, True
