"""The learner: it takes batches off the queue, updates the policy in a thread, and publishes weights."""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import torch

from asyncrl.actors.channel import Channel
from asyncrl.actors.thread import WorkerThread
from asyncrl.algorithms.batch import Batch
from asyncrl.algorithms.devices import claim_thread
from asyncrl.algorithms.ppo import PPO
from asyncrl.config import Config
from asyncrl.envs.spaces import EnvSpec
from asyncrl.episodes.chunks import Chunks, concatenate
from asyncrl.episodes.codec import decode
from asyncrl.errors import TrainingError
from asyncrl.machine import usable_cores
from asyncrl.policies.connectors import ClipRewards, Pipeline
from asyncrl.policies.policy import Policy, Weights
from asyncrl.seeding import Stream, derive_seed

_FRUITLESS_UPDATES = 5


class Learner:
    """Everything that touches the policy happens in one thread, so the event loop never waits for it."""

    def __init__(
        self,
        config: Config,
        spec: EnvSpec,
        device: torch.device,
        thread: WorkerThread,
        warn: Callable[[str], None],
    ) -> None:
        """Call this in `thread`."""
        claim_thread(device, 1)
        self.policy = policy = Policy(spec, config.model, derive_seed(config.seed, Stream.LEARNER, 0))
        if policy.is_large and device.type == "cpu":  # the envs will mostly be waiting for it
            torch.set_num_threads(usable_cores())
        policy.requires_grad_()
        policy.network.to(device)
        policy.distribution.to(device)
        policy.settle()
        self.algorithm = PPO(config, policy, device, derive_seed(config.seed, Stream.LEARNER, 1), warn)
        self.weights = policy.snapshot()
        """The newest weights."""
        self.metrics: dict[str, float | None] = {}
        self.policy_lag, self.late_steps = 0.0, 0
        self._settings, self._device, self._thread, self._warn = config.algorithm, device, thread, warn
        self._to_learner = Pipeline([ClipRewards()] if config.algorithm.clip_rewards else [])
        self._env_steps = 0
        self._gradient_steps, self._fruitless_updates = 0.0, 0

    async def learn(self, queue: Channel[bytes]) -> Weights:
        """Update on the next batch, and return the new weights. Raises `TrainingError` if it cannot."""
        parts, steps = [], 0
        while steps < self._settings.batch_steps:
            parts.append(decode(await queue.receive()))
            steps += parts[-1].steps
        self.weights = await self._thread.run(self._update, parts)
        self._check_progress()
        return self.weights

    def _update(self, parts: list[Chunks]) -> Weights:
        chunks = concatenate(parts)
        parts.clear()
        lags = self.policy.version - chunks.versions
        self.policy_lag = float(lags.mean())
        self.late_steps += int((lags > self._settings.max_policy_lag).sum())

        metrics = self.algorithm.update(
            Batch.from_chunks(chunks, self._to_learner, self._device), self._env_steps
        )
        self.policy.from_env.learn(chunks)
        self.policy.version += 1
        self._env_steps += chunks.steps

        # The one wait for the device in an update.
        *values, gradient_steps = torch.stack([*metrics.values(), self.algorithm.optimizer.steps]).tolist()
        self.metrics = {
            name: v if math.isfinite(v) else None for name, v in zip(metrics, values, strict=True)
        }
        self._fruitless_updates = 0 if gradient_steps > self._gradient_steps else self._fruitless_updates + 1
        self._gradient_steps = gradient_steps
        return self.policy.snapshot()

    def _check_progress(self) -> None:
        if self._fruitless_updates == 1:
            self._warn(f"update {self.weights.version} was skipped: its gradients were not finite")
        if self._fruitless_updates >= _FRUITLESS_UPDATES:
            raise TrainingError(
                f"the gradients of {_FRUITLESS_UPDATES} updates in a row were not finite: "
                "look for huge observations, or lower algorithm.learning_rate"
            )


@asynccontextmanager
async def open_learner(
    config: Config, spec: EnvSpec, device: torch.device, warn: Callable[[str], None]
) -> AsyncIterator[Learner]:
    with WorkerThread("learner") as thread:
        yield await thread.run(Learner, config, spec, device, thread, warn)
