"""A runner's own copy of the policy, working on arrays."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace

from asyncrl.actors.thread import WorkerThread
from asyncrl.algorithms.devices import claim_thread, send
from asyncrl.envs.spaces import EnvSpec
from asyncrl.episodes.chunks import Array, Columns
from asyncrl.errors import ConfigError
from asyncrl.policies.policy import Policy, Weights, mask_tensor, to_arrays, to_tensors

_CPU = torch.device("cpu")


class Decisions(Struct):
    actions: Columns
    samples: Columns
    outputs: Array
    """What the samples were drawn from."""


class Actor:
    """A small net acts on the event loop, on the CPU, which is quicker than any hand-over.

    A large one acts in a thread, on the learner's device and its own stream. Meanwhile the slots that
    it is not acting for go on stepping, so groups of slots take turns by themselves.
    """

    def __init__(
        self, policy: Policy, device: torch.device, thread: WorkerThread | None, seed: int | None
    ) -> None:
        """With no `seed`, it takes the most likely actions."""
        self._policy, self._device, self._thread = policy, device, thread
        policy.settle()
        self._random = None if seed is None else np.random.default_rng(seed)

    @property
    def version(self) -> int:
        return self._policy.version

    async def load(self, weights: Weights) -> None:
        if self._thread:
            await self._thread.run(self._policy.load, weights)
        else:
            self._policy.load(weights)

    def connect(self, observations: Columns) -> Columns:
        """Pass new observations through the env-to-policy connectors, and return what those change."""
        return to_arrays(self._policy.from_env.forward(to_tensors(observations)))

    async def decide(self, inputs: Columns, masks: Array) -> Decisions:
        return (
            await self._thread.run(self._decide, inputs, masks)
            if self._thread
            else self._decide(inputs, masks)
        )

    def log_probs(self, decisions: Decisions) -> Array:
        """For decisions that were made with the current weights."""
        outputs = torch.from_numpy(decisions.outputs)
        return self._policy.distribution.log_prob(outputs, to_tensors(decisions.samples)).numpy()

    def _decide(self, inputs: Columns, masks: Array) -> Decisions:
        policy = self._policy
        tensors = to_tensors(inputs)
        if self._device is _CPU:
            outputs = policy.network.forward(tensors)
        else:
            outputs = policy.network.forward({k: send(v, self._device) for k, v in tensors.items()}).cpu()
        outputs = policy.distribution.masked(outputs, mask_tensor(masks))
        samples = policy.choose(outputs, self._random)
        return Decisions(policy.actions_from(samples), samples, outputs.numpy())


@asynccontextmanager
async def open_actor(
    original: Policy, spec: EnvSpec, device: torch.device, seed: int | None
) -> AsyncIterator[Actor]:
    """Act with a copy of `original`. Raises `ConfigError` if it was made for other spaces than `spec`."""
    if difference := replace(original.spec, width=spec.width).difference(spec):
        raise ConfigError(f"the env does not suit the policy: {difference}")
    policy = Policy(spec, original.model, original.snapshot())
    if not policy.is_large:
        yield Actor(policy, _CPU, None, seed)
        return
    with WorkerThread("actor") as thread:
        await thread.run(claim_thread, device, 1)
        await thread.run(policy.network.to, device)
        yield Actor(policy, device, thread, seed)
