"""Choosing the actions of a runner's slots, and recording what comes of them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Protocol, TypeVar, TypeVarTuple
from weakref import WeakSet

import numpy as np
import torch
from msgspec import Struct

from asyncrl.actors.thread import WorkerThread
from asyncrl.compute.cuda_graphs import Capturer
from asyncrl.compute.devices import choose_device, claim_thread
from asyncrl.compute.executor import Executor
from asyncrl.compute.tensors import cache_attributes
from asyncrl.config import Config
from asyncrl.envs.results import Results
from asyncrl.envs.shared_memory import STARTED
from asyncrl.envs.spaces import EnvSpec
from asyncrl.episodes.chunks import Array, Chunks, Columns, concatenate
from asyncrl.episodes.codec import encode
from asyncrl.episodes.episode import End, Episode, EpisodeResult
from asyncrl.policies.batched import BatchedPolicy, PolicyOutput
from asyncrl.policies.noise import Noise
from asyncrl.policies.policy import Policy
from asyncrl.policies.weights import PolicyKey, PolicyWeights, Weights, source_of
from asyncrl.runners.recorder import Recorder

T = TypeVar("T")
Args = TypeVarTuple("Args")


class EncodedRollout(Struct):
    """What goes on the learner's queue."""

    env_steps: int
    messages: list[tuple[str, EnvSpec, bytes]]
    """A policy's name, its spaces, and its chunks in the wire format."""

    @property
    def size(self) -> int:
        return sum(len(message) for _, _, message in self.messages)


class Rollout(Struct):
    """Recorded steps that have been removed from a runner."""

    env_steps: int
    chunks: list[tuple[str, EnvSpec, Chunks]]
    """For each policy that learns."""
    episodes: list[Episode]
    """The same steps as users see them, if they were asked for."""

    def encoded(self) -> EncodedRollout:
        messages = [(name, spec, encode(chunks)) for name, spec, chunks in self.chunks]
        return EncodedRollout(self.env_steps, messages)


class Collector(Protocol):
    """Chooses the actions of a runner's slots, and records what comes of them."""

    recorder: Recorder
    """Has a row for each result of each slot."""

    async def load(self, policies: PolicyWeights) -> None: ...

    def record(self, results: Results) -> None: ...

    async def choose_actions(self, slots: Array) -> Columns: ...

    def complete_result(self, slot: int, result: EpisodeResult, penalty: float | None) -> None:
        """Add what only the collector knows to an episode's result.

        One that a fault has interrupted has a `penalty` for each agent still in it, and is yet to be ended.
        """

    def end(self, slots: Array, end: End, *, drop: bool = False) -> None:
        """End these slots' episodes where they stand. `drop` discards their steps that are still held."""

    def terminate(self, slots: Array, reward: float) -> None:
        """Complete these slots' failed steps as terminal ones that lead nowhere."""

    def pop_rollouts(self, steps: int, *, as_episodes: bool) -> Iterator[Rollout]:
        """Remove the oldest `steps` env steps. The iterator must be exhausted."""


class InferenceThread:
    """The thread and the device that one runner's large networks share."""

    def __init__(self, config: Config, worker: WorkerThread) -> None:
        self.worker, self._config = worker, config
        self._device: torch.device | None = None
        self._executors: WeakSet[Executor] = WeakSet()

    def adopt(self, batched: BatchedPolicy, *, may_capture: bool) -> None:
        """Call it in `worker`. Envs wait for actions, so on a GPU these go before the learner's work."""
        if self._device is None:
            self._device = choose_device(self._config.device)
            claim_thread(self._device, is_urgent=True)
        # During a capture, no thread can use torch's own generator, as the user's code may.
        settings, capturer = self._config.algorithm, None
        is_built_in = settings.is_built_in and batched.policy.is_built_in
        if may_capture and is_built_in and settings.compile is not False and self._device.type == "cuda":
            capturer = Capturer(self._device, lambda _: None)  # if that fails, acting just stays eager
        self._executors.add(executor := Executor(capturer))
        batched.move_to(self._device, executor)

    def close(self) -> None:
        """Free the graphs' memory."""
        for executor in self._executors:
            executor.close()


class PolicyCollector:
    """The `Collector` of a single-agent runner. A multi-agent runner has one for each policy.

    A small network runs on the event loop and the CPU, which is quicker than any switch of threads. A large
    one runs in `thread`, on the learner's device and its own stream, while the other slots go on stepping.
    """

    def __init__(
        self,
        key: PolicyKey,
        weights: Weights,
        version: int,
        recorder: Recorder,
        thread: InferenceThread,
        noise: Noise | None,
    ) -> None:
        """With no `noise`, it takes the most likely actions."""
        policy = Policy.restore(weights)
        self._key, self.name, self.recorder = key, str(key), recorder
        self._weights, self._version = weights, version
        self._batched = BatchedPolicy(policy, len(recorder.latest))
        self._batched.load(weights)
        self._noise = noise
        self._thread = thread if policy.is_large else None
        self._is_on_device = False
        self._unrecorded: list[tuple[Array, PolicyOutput]] = []
        if self._thread is None:
            cache_attributes(policy)

    def grow(self, slots: int) -> None:
        self.recorder.grow(slots)
        self._batched.grow(slots)

    async def load(self, policies: PolicyWeights) -> None:
        self._record_actions()
        if (weights := policies.weights.get(self._key, self._weights)) is not self._weights:
            await self._call(self._batched.load, weights)
        self._weights, self._version = weights, policies.version

    def record(self, results: Results) -> None:
        batched = self._batched
        if batched.is_stateful:
            batched.reset(results.slots[results.outcomes == STARTED])
        self.recorder.add(results, batched.connect(results.slots, results.observations, results.rewards))

    async def choose_actions(self, slots: Array) -> Columns:
        rows = self.recorder.latest[slots]
        inputs, masks = self.recorder.inputs(rows)
        output = await self._call(self._batched.act, slots, inputs, masks, self._noise)
        self._unrecorded.append((rows, output))
        if self.recorder.callback_episodes is not None:
            self.recorder.callback_episodes.add_actions(slots, output.actions)
        return output.actions

    def complete_result(self, slot: int, result: EpisodeResult, penalty: float | None) -> None:
        result.episode_return += penalty or 0

    def end(self, slots: Array, end: End, *, drop: bool = False) -> None:
        self.recorder.end(slots, end, drop=drop)

    def terminate(self, slots: Array, reward: float) -> None:
        self.record(self.recorder.failed_steps(slots, reward))

    def pop_rollouts(self, steps: int, *, as_episodes: bool) -> Iterator[Rollout]:
        self._record_actions()
        spec = self._weights.spec
        for chunks in self.recorder.pop_chunks(steps):
            episodes = chunks.episodes(spec.observation.nest, spec.action.nest) if as_episodes else []
            yield Rollout(chunks.steps, [(self.name, spec, chunks)], episodes)

    def _record_actions(self) -> None:
        """Done for many ticks at once, which keeps the log-probabilities out of each tick's time."""
        if self._unrecorded:
            rows, outputs = zip(*self._unrecorded, strict=True)
            self._unrecorded = []
            output = concatenate(outputs)
            log_probs = self._batched.log_probs(output)
            self.recorder.add_actions(np.concatenate(rows), output, log_probs, self._version)

    async def _call(self, function: Callable[[*Args], T], *args: *Args) -> T:
        if self._thread is None:
            return function(*args)
        if not self._is_on_device:
            # Opponents come and go, and their graphs would stay until the run ends.
            adopt = partial(self._thread.adopt, self._batched, may_capture=source_of(self._key) is None)
            await self._thread.worker.run(adopt)
            self._is_on_device = True
        return await self._thread.worker.run(function, *args)
