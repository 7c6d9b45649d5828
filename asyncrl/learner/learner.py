"""The learner's turn: one batch in, and new weights out."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext

import torch
from msgspec import Struct
from msgspec.structs import replace

from asyncrl.actors.channel import Channel
from asyncrl.actors.heap import trim_heap
from asyncrl.actors.stopwatch import Stopwatch
from asyncrl.actors.thread import WorkerThread
from asyncrl.algorithms.algorithm import Setup
from asyncrl.algorithms.replay import ReplayAlgorithm
from asyncrl.compute.devices import claim_thread, repeatable_convolutions
from asyncrl.config import Config
from asyncrl.episodes.buffer import EpisodesBuffer
from asyncrl.episodes.chunks import LARGE_BATCH_BYTES, Chunks, Columns, drain
from asyncrl.episodes.codec import decode
from asyncrl.errors import ConfigError
from asyncrl.events import Event
from asyncrl.learner.pupil import Pupil
from asyncrl.learner.snapshots import with_snapshot
from asyncrl.machine import usable_cores
from asyncrl.policies.policy import Policy
from asyncrl.policies.weights import SNAPSHOT_MARK, Lineup
from asyncrl.runners.casting import policy_seed
from asyncrl.runners.collector import Delivery
from asyncrl.seeding import Stream, derive_seed

_POLICIES_REPORTED = 8


class LearnerState(Struct, frozen=True):
    """The learner between two batches, on the CPU. Nobody changes it."""

    lineup: Lineup
    algorithms: dict[str, Columns] = {}
    """By policy."""
    env_steps: int = 0
    """The steps trained on, which is where the schedules stand."""
    updates: int = 0

    @property
    def nbytes(self) -> int:
        """Nearly all of a checkpoint."""
        states = *(weights.state for weights in self.lineup.weights.values()), *self.algorithms.values()
        return sum(array.nbytes for state in states for array in state.values())


class Learner:
    """Everything that touches the policies happens in one thread, so the event loop never waits for it."""

    def __init__(
        self,
        config: Config,
        state: LearnerState,
        device: torch.device,
        thread: WorkerThread,
        spare: Executor | None,
        emit: Callable[[Event], None],
    ) -> None:
        """Call this in `thread`. `emit` must be safe to call from it."""
        claim_thread(device, 1)
        self.thread, self.busy = thread, Stopwatch()
        self.policy_lag, self.late_steps = 0.0, 0
        self.metrics: dict[str, float | None] = {}
        self._config, self._device, self._spare, self._emit = config, device, spare, emit
        self._pupils: dict[str, Pupil] = {}
        self.state = state
        """As of the last whole batch. One that is cancelled halfway leaves no mark on it."""
        for name, weights in state.lineup.weights.items():
            if SNAPSHOT_MARK not in name and name not in config.multi_agent.frozen:
                self._add_policy(name, Policy.restore(weights))
        self.state = self._next_state(list(self._pupils), batches=0, env_steps=0, updates=0)

    @property
    def parameter_count(self) -> int:
        return sum(pupil.policy.parameter_count for pupil in list(self._pupils.values()))

    def encoders(self) -> dict[str, str]:
        """In words, how each input reaches the network. With several policies, each is named."""
        return {
            leaf if len(self._pupils) == 1 else f"{name}/{leaf}": words
            for name, pupil in list(self._pupils.items())[:_POLICIES_REPORTED]
            for leaf, words in pupil.policy.encoders().items()
        }

    @property
    def buffers(self) -> dict[str, EpisodesBuffer]:
        """The replay of each policy that has one. Use them only in `thread`."""
        algorithms = {name: pupil.algorithm for name, pupil in list(self._pupils.items())}
        return {name: a.buffer for name, a in algorithms.items() if isinstance(a, ReplayAlgorithm)}

    async def next_batch(self, queue: Channel[Delivery]) -> list[Delivery]:
        batch, steps = [], 0
        while steps < self._config.algorithm.steps_in_batch:
            batch.append(await queue.receive())
            steps += batch[-1].env_steps
        return batch

    async def update(self, batch: list[Delivery]) -> None:
        """Train on a batch, and move `state` on. Raises `TrainingError` if gradients stay non-finite."""
        self.busy.set(True)
        try:
            self.state = await self.thread.run(self._update, batch)
        finally:
            self.busy.set(False)

    def close(self) -> None:
        for pupil in self._pupils.values():
            pupil.algorithm.executor.close()

    def _update(self, batch: list[Delivery]) -> LearnerState:
        new_steps = sum(rollout.env_steps for rollout in batch)
        release = trim_heap if sum(rollout.size for rollout in batch) > LARGE_BATCH_BYTES else lambda: None
        parts = self._decoded(batch)
        batch.clear()
        joined = {name: drain(pieces, release) for name, pieces in parts.items()}
        experience = {name: chunks for name, chunks in joined.items() if chunks.steps}
        lags = [self.state.lineup.version - chunks.versions for chunks in experience.values()]
        if (steps := sum(map(len, lags))) and not self._config.algorithm.plays_back:
            self.policy_lag = sum(int(lag.sum()) for lag in lags) / steps
            self.late_steps += sum(int((lag > self._config.algorithm.max_policy_lag).sum()) for lag in lags)
        with repeatable_convolutions() if self._config.deterministic else nullcontext():
            updates = [
                self._pupils[name].learn(chunks, self.state.env_steps, new_steps)
                for name, chunks in experience.items()
            ]
        self.metrics = {
            key if len(self._pupils) == 1 else f"{name}/{key}": value
            for name, pupil in list(self._pupils.items())[:_POLICIES_REPORTED]
            for key, value in pupil.metrics.items()
        }
        changed = list(experience)
        del joined, experience
        release()
        return self._next_state(changed, batches=1, env_steps=new_steps, updates=max(updates, default=0))

    def _decoded(self, batch: list[Delivery]) -> dict[str, list[Chunks]]:
        parts = defaultdict(list)
        for name, spec, message in (item for rollout in batch for item in rollout.messages):
            if name not in self._pupils:
                self._add_policy(
                    name, Policy(spec, self.state.lineup.design, policy_seed(self._config.seed, name))
                )
            elif difference := replace(self._pupils[name].policy.spec, width=spec.width).difference(spec):
                raise ConfigError(
                    f"the agents of the policy {name!r} must have the same spaces: {difference}"
                )
            parts[name].append(decode(message))
        return parts

    def _add_policy(self, name: str, policy: Policy) -> None:
        seed = derive_seed(policy_seed(self._config.seed, name), Stream.LEARNER)
        self._pupils[name] = pupil = Pupil(
            Setup(self._config, policy, self._device, seed, self.state.env_steps, self._emit, self._spare)
        )
        if name in self.state.algorithms:
            pupil.restore(self.state.algorithms[name])
        if pupil.algorithm.wants_every_core and self._device.type == "cpu":
            torch.set_num_threads(usable_cores())

    def _next_state(self, changed: list[str], *, batches: int, env_steps: int, updates: int) -> LearnerState:
        before, settings = self.state, self._config.multi_agent
        version, env_steps = before.lineup.version + batches, before.env_steps + env_steps
        weights, algorithms = before.lineup.weights.copy(), before.algorithms.copy()
        for name in changed:
            pupil = self._pupils[name]
            pupil.algorithm.prepare_to_act(env_steps)
            weights[name], algorithms[name] = pupil.policy.snapshot(), pupil.state()
        has_pool = any(SNAPSHOT_MARK in name for name in weights)
        if settings.self_play and (not has_pool or (batches and version % settings.snapshot_batches == 0)):
            weights = with_snapshot(
                weights, [name for name in self._pupils if name in weights], version, settings.pool_size
            )
        lineup = replace(before.lineup, version=version, weights=weights)
        return LearnerState(lineup, algorithms, env_steps, before.updates + updates)


@asynccontextmanager
async def open_learner(
    config: Config, state: LearnerState, device: torch.device, emit: Callable[[Event], None]
) -> AsyncIterator[Learner]:
    spare = ThreadPoolExecutor(1, "asyncrl-spare", claim_thread, (device, 1))
    with spare, WorkerThread("learner") as thread:
        has_core = device.type == "cpu" and usable_cores() > 1
        learner = await thread.run(Learner, config, state, device, thread, spare if has_core else None, emit)
        try:
            yield learner
        finally:
            learner.close()
