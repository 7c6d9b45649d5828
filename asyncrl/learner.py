"""The learner: it takes batches off the queue, updates the policy in a thread, and publishes weights."""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import torch
from msgspec import Struct

from asyncrl.actors.channel import Channel
from asyncrl.actors.stopwatch import Stopwatch
from asyncrl.actors.thread import WorkerThread
from asyncrl.algorithms.batch import Batch
from asyncrl.algorithms.devices import claim_thread, repeatable
from asyncrl.algorithms.ppo import PPO
from asyncrl.config import Config
from asyncrl.envs.spaces import EnvSpec
from asyncrl.episodes.chunks import Chunks, concatenate
from asyncrl.episodes.codec import decode
from asyncrl.errors import TrainingError
from asyncrl.machine import usable_cores
from asyncrl.policies.connectors import ClipRewards, Pipeline
from asyncrl.policies.encoders import Tensors
from asyncrl.policies.policy import Policy, Weights
from asyncrl.seeding import Stream, derive_seed

_FRUITLESS_UPDATES = 5


class LearnerState(Struct, frozen=True):
    """The learner between two updates, on the CPU. Nobody changes it."""

    weights: Weights
    algorithm: Tensors
    env_steps: int
    """The steps trained on, which is where the schedules stand."""


class Learner:
    """Everything that touches the policy happens in one thread, so the event loop never waits for it."""

    def __init__(
        self,
        config: Config,
        spec: EnvSpec,
        resumed: LearnerState | None,
        device: torch.device,
        thread: WorkerThread,
        warn: Callable[[str], None],
    ) -> None:
        """Call this in `thread`."""
        claim_thread(device, 1)
        weights = resumed.weights if resumed else derive_seed(config.seed, Stream.LEARNER, 0)
        self.policy = policy = Policy(spec, config.model, weights).requires_grad_()
        if policy.is_large and device.type == "cpu":  # the envs will mostly be waiting for it
            torch.set_num_threads(usable_cores())
        policy.network.to(device)
        policy.distribution.to(device)
        policy.settle()
        self.algorithm = PPO(config, policy, device, derive_seed(config.seed, Stream.LEARNER, 1), warn)
        if resumed:
            for name, tensor in self.algorithm.state().items():
                tensor.copy_(resumed.algorithm[name])
        self.state = self._snapshot(resumed.env_steps if resumed else 0)
        """As of the last whole update. An update that is cancelled halfway leaves no mark on it."""
        self.metrics: dict[str, float | None] = {}
        self.busy = Stopwatch()
        self.policy_lag, self.late_steps = 0.0, 0
        self._settings, self._device, self._thread, self._warn = config.algorithm, device, thread, warn
        self._to_learner = Pipeline([ClipRewards()] if config.algorithm.clip_rewards else [])
        self._deterministic = config.deterministic
        self._fruitless_updates = 0

    async def next_batch(self, queue: Channel[bytes]) -> list[Chunks]:
        parts, steps = [], 0
        while steps < self._settings.batch_steps:
            parts.append(decode(await queue.receive()))
            steps += parts[-1].steps
        return parts

    async def update(self, batch: list[Chunks]) -> None:
        """Train on a batch, and move `state` on. Raises `TrainingError` if gradients stay non-finite."""
        self.busy.set(True)
        before, self.state = self.state, await self._thread.run(self._update, batch)
        self.busy.set(False)
        stepped = self.state.algorithm["steps"] > before.algorithm["steps"]
        self._fruitless_updates = 0 if stepped else self._fruitless_updates + 1
        if self._fruitless_updates == 1:
            self._warn(f"update {self.state.weights.version} was skipped: its gradients were not finite")
        if self._fruitless_updates >= _FRUITLESS_UPDATES:
            raise TrainingError(
                f"the gradients of {_FRUITLESS_UPDATES} updates in a row were not finite: "
                "look for huge observations, or lower algorithm.learning_rate"
            )

    def _update(self, parts: list[Chunks]) -> LearnerState:
        chunks = concatenate(parts)
        parts.clear()
        lags = self.policy.version - chunks.versions
        self.policy_lag = float(lags.mean())
        self.late_steps += int((lags > self._settings.max_policy_lag).sum())

        batch = Batch.from_chunks(chunks, self._to_learner, self._device)
        with repeatable(self._device, self._deterministic):
            metrics = self.algorithm.update(batch, self.state.env_steps)
        self.policy.learn(chunks)
        self.policy.version += 1

        values = torch.stack(list(metrics.values())).tolist()  # the first wait for the device
        self.metrics = {
            name: v if math.isfinite(v) else None for name, v in zip(metrics, values, strict=True)
        }
        return self._snapshot(self.state.env_steps + chunks.steps)

    def _snapshot(self, env_steps: int) -> LearnerState:
        algorithm = {name: tensor.to("cpu", copy=True) for name, tensor in self.algorithm.state().items()}
        return LearnerState(self.policy.snapshot(), algorithm, env_steps)


@asynccontextmanager
async def open_learner(
    config: Config,
    spec: EnvSpec,
    resumed: LearnerState | None,
    device: torch.device,
    warn: Callable[[str], None],
) -> AsyncIterator[Learner]:
    with WorkerThread("learner") as thread:
        yield await thread.run(Learner, config, spec, resumed, device, thread, warn)
