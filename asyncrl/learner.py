"""The learner: it takes batches off the queue, updates the policies in a thread, and publishes them."""

import asyncio
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Container
from contextlib import asynccontextmanager, nullcontext
from typing import Any

import torch
from msgspec import Struct
from msgspec.structs import replace

from asyncrl.actors.channel import Channel, Gate, Stopwatch
from asyncrl.actors.memory_trim import trim_heap
from asyncrl.actors.thread import WorkerThread
from asyncrl.algorithms.algorithm import Algorithm, Setup
from asyncrl.algorithms.replay import ReplayAlgorithm
from asyncrl.algorithms.reward_scale import REWARD_STATE
from asyncrl.compute.compiler import Compiler
from asyncrl.compute.devices import (
    choose_device,
    claim_thread,
    repeatable_convolutions,
    seeded_global_generator,
)
from asyncrl.compute.tensors import Tensors, cache_attributes, copy_out
from asyncrl.compute.thread_count import ThreadCount
from asyncrl.config import AlgorithmSettings, Config
from asyncrl.episodes.buffer import EpisodesBuffer
from asyncrl.episodes.chunks import LARGE_BATCH_BYTES, Chunks, drain
from asyncrl.episodes.codec import decode
from asyncrl.errors import ConfigError, TrainingError
from asyncrl.events import Event, RunWarning
from asyncrl.machine import usable_cores
from asyncrl.policies.builtin_connectors import ToLearner
from asyncrl.policies.mapping import policy_seed
from asyncrl.policies.policy import Policy
from asyncrl.policies.weights import Opponent, PolicyWeights, source_of
from asyncrl.runners.collector import EncodedRollout
from asyncrl.seeding import Stream, derive_seed

_MOST_STALLED_BATCHES = 5
_GRADIENT_STEPS = "gradient_steps"
_TO_LEARNER = "connectors.to_learner."
_POLICIES_REPORTED = 8


class PolicyLearner:
    def __init__(self, setup: Setup) -> None:
        config, policy, device = setup.config, setup.policy, setup.device
        self.policy, self._emit = policy, setup.emit
        policy.unfreeze(device)
        with nullcontext() if config.algorithm.is_built_in else seeded_global_generator(setup.seed):
            self.algorithm: Algorithm = config.algorithm.algorithm_class()(setup)
        for name, value in vars(self.algorithm).items():  # `__init__` may have added to a list of its own
            self.algorithm.part_registry.add(name, value)
        if self.algorithm.is_built_in:
            for module in self.algorithm.part_registry.modules():
                cache_attributes(module)
        first, second = self.algorithm.state(), self.algorithm.state()
        for name, value in first.items():
            if not isinstance(value, torch.Tensor) or value.data_ptr() != second[name].data_ptr():
                raise ConfigError(f"state() must return live tensors to restore into, and {name} is not one")
        self.metrics: dict[str, float | None] = {}
        self._to_learner = ToLearner(config)

    def learn(self, chunks: Chunks, env_steps: int, new_steps: int) -> int:
        """Return the updates made. Raises `TrainingError` if gradients stay non-finite."""
        updates, metrics = self.algorithm.learn(self._to_learner.transform(chunks), env_steps, new_steps)
        if vectors := [name for name, value in metrics.items() if value.numel() != 1]:
            raise ConfigError(f"the algorithm's metric {vectors[0]!r} must be one number")
        values = {name: float(value) for name, value in metrics.items()}  # the first wait for the device
        self.metrics |= {name: value if math.isfinite(value) else None for name, value in values.items()}
        if updates:
            self._check_gradients()
        return updates

    def state(self) -> Tensors:
        """A copy of all but the policy. It stays on the device, since few are ever saved."""
        live = self.algorithm.part_registry.state() | self._unregistered_state()
        copies = {name: tensor.detach().clone() for name, tensor in live.items()}
        return copies | {_GRADIENT_STEPS: torch.tensor(self.algorithm.step_executor.steps)}

    def restore(self, state: Tensors) -> None:
        """Raises `ConfigError` if the algorithm has changed."""
        stored = copy_out(state)
        registry, is_format_1 = self.algorithm.part_registry, _GRADIENT_STEPS not in stored
        if is_format_1:
            stored = registry.from_format_1(stored)
        self.algorithm.step_executor.earlier_steps = int(stored.get(_GRADIENT_STEPS, stored.get("steps", 0)))
        registry.restore_torch_optimizers(stored)
        registered = registry.state()
        live = registered | self._unregistered_state()
        for name, tensor in live.items():
            # A connector may have been added since, and the rewards' scale may be due to be measured again.
            is_optional = name.startswith((_TO_LEARNER, REWARD_STATE)) or (is_format_1 and name in registered)
            if name in stored and stored[name].shape == tensor.shape:
                tensor.detach().copy_(torch.from_numpy(stored[name]))
            elif name in stored or not is_optional:
                raise ConfigError(
                    f"the stored run has no {name} of shape {tuple(tensor.shape)}: use another run_dir"
                )
        lost = {name.partition(".")[0] for name in stored.keys() - live.keys()} - {
            "connectors",
            _GRADIENT_STEPS,
        }
        if lost and not is_format_1:
            message = f"the stored {min(lost)} is not restored: the algorithm's __init__ does not assign it"
            self._emit(RunWarning(message=message))

    def _unregistered_state(self) -> Tensors:
        connectors = self._to_learner.state_dict(prefix=_TO_LEARNER)
        return self.algorithm.state() | self.algorithm.reward_scale.state() | connectors

    def _check_gradients(self) -> None:
        stalled_batches = self.algorithm.part_registry.count_stalled_batches()
        if 1 in stalled_batches:
            self._emit(RunWarning(message="an update was skipped: its gradients were not finite"))
        if _MOST_STALLED_BATCHES in stalled_batches:
            raise TrainingError(
                f"the gradients of {_MOST_STALLED_BATCHES} updates in a row were not finite: "
                "look for huge observations, or lower algorithm.learning_rate"
            )


class LearnerState(Struct, frozen=True):
    """The learner between two batches. Nobody changes it."""

    policies: PolicyWeights
    algorithms: dict[str, Tensors] = {}
    """By policy. They may be on a GPU."""
    env_steps: int = 0
    """The steps trained on, which is where the schedules stand."""
    updates: int = 0

    @property
    def nbytes(self) -> int:
        """Nearly all of a checkpoint."""
        arrays = (array for weights in self.policies.weights.values() for array in weights.state.values())
        tensors = (tensor for state in self.algorithms.values() for tensor in state.values())
        return sum(array.nbytes for array in arrays) + sum(tensor.nbytes for tensor in tensors)


class Learner:
    """Everything that touches the policies happens in one thread, so the event loop never waits for it."""

    def __init__(
        self,
        config: Config,
        state: LearnerState,
        thread: WorkerThread,
        emit: Callable[[Event], None],
    ) -> None:
        """Call this in `thread`. `emit` must be safe to call from it."""
        policies = {
            name: Policy.restore(weights)
            for name, weights in state.policies.own.items()
            if name not in config.multi_agent.frozen
        }
        is_small = config.device == "auto" and _is_quicker_on_cpu(config.algorithm, policies.values())
        self.device = choose_device("cpu" if is_small else config.device, emit)
        claim_thread(self.device)
        self.thread, self.busy, self.updating = thread, Stopwatch(), asyncio.Lock()
        self.policy_lag, self.late_steps = 0.0, 0
        self.metrics: dict[str, float | None] = {}
        self._config, self._emit = config, emit
        is_forced = config.algorithm.compile is True
        self.compiler = None
        if is_forced or not config.deterministic:
            self.compiler = Compiler(emit, is_forced=is_forced, waits=config.deterministic)
        self._thread_count: ThreadCount | None = None
        self._learners: dict[str, PolicyLearner] = {}
        noise_steps = config.algorithm.noise_steps or 1
        self.state = replace(state, policies=replace(state.policies, noise_steps=noise_steps))
        """As of the last whole batch. One that is cancelled halfway leaves no mark on it."""
        for name, policy in policies.items():
            self._add_policy(name, policy)
        self.state = self._next_state(list(self._learners), batches=0, env_steps=0, updates=0)

    @property
    def parameter_count(self) -> int:
        return sum(learner.policy.parameter_count for learner in list(self._learners.values()))

    def encoders(self) -> dict[str, str]:
        """In words, how each input reaches the network."""
        return self._by_policy(lambda learner: learner.policy.encoders())

    @property
    def buffers(self) -> dict[str, EpisodesBuffer]:
        """The replay of each policy that has one. Use them only in `thread`."""
        algorithms = {name: learner.algorithm for name, learner in list(self._learners.items())}
        return {name: a.buffer for name, a in algorithms.items() if isinstance(a, ReplayAlgorithm)}

    async def train_on_next_batch(
        self,
        queue: Channel[EncodedRollout],
        gate: Gate,
        record: Callable[[list[EncodedRollout]], Awaitable[None]],
    ) -> None:
        batch, steps = [], 0
        while steps < self._config.algorithm.steps_in_batch:
            batch.append(await queue.receive())
            steps += batch[-1].env_steps
        if self._config.record:
            await record(batch)
        await gate.wait()
        async with self.updating:
            await self.update(batch)

    async def update(self, batch: list[EncodedRollout]) -> None:
        """Train on a batch, and move `state` on. Raises `TrainingError` if gradients stay non-finite."""
        self.busy.set(True)
        try:
            self.state = await self.thread.run(self._update, batch)
        finally:
            self.busy.set(False)

    def close(self) -> None:
        for learner in self._learners.values():
            learner.algorithm.step_executor.close()

    def _update(self, batch: list[EncodedRollout]) -> LearnerState:
        new_steps = sum(rollout.env_steps for rollout in batch)
        release = trim_heap if sum(rollout.size for rollout in batch) > LARGE_BATCH_BYTES else lambda: None
        parts = self._decoded(batch)
        batch.clear()
        joined = {name: drain(pieces, release) for name, pieces in parts.items()}
        experience = {name: chunks for name, chunks in joined.items() if chunks.steps}
        lags = [self.state.policies.version - chunks.versions for chunks in experience.values()]
        if (steps := sum(map(len, lags))) and not self._config.algorithm.plays_back:
            self.policy_lag = sum(int(lag.sum()) for lag in lags) / steps
            self.late_steps += sum(int((lag > self._config.algorithm.max_policy_lag).sum()) for lag in lags)
        with repeatable_convolutions() if self._config.deterministic else nullcontext():
            env_steps = self.state.env_steps
            updates = [self._learners[name].learn(c, env_steps, new_steps) for name, c in experience.items()]
        self.metrics = self._by_policy(lambda learner: learner.metrics)
        if self._thread_count and self.compiler and not self._config.deterministic:
            self._thread_count.note_batch(is_compiling=self.compiler.is_running)
        changed = list(experience)
        del joined, experience
        release()
        return self._next_state(changed, batches=1, env_steps=new_steps, updates=max(updates, default=0))

    def _by_policy(self, read: Callable[[PolicyLearner], dict[str, Any]]) -> dict[str, Any]:
        """With several policies, each key begins with the name of one."""
        return {
            key if len(self._learners) == 1 else f"{name}/{key}": value
            for name, learner in list(self._learners.items())[:_POLICIES_REPORTED]
            for key, value in read(learner).items()
        }

    def _decoded(self, batch: list[EncodedRollout]) -> dict[str, list[Chunks]]:
        parts = defaultdict(list)
        for name, spec, message in (item for rollout in batch for item in rollout.messages):
            if name not in self._learners:
                seed = policy_seed(self._config.seed, name)
                self._add_policy(name, Policy(spec, self.state.policies.policy_spec, seed))
            elif difference := self._learners[name].policy.spec.of_one_env.difference(spec.of_one_env):
                raise ConfigError(
                    f"the agents of the policy {name!r} must have the same spaces: {difference}"
                )
            parts[name].append(decode(message))
        return parts

    def _add_policy(self, name: str, policy: Policy) -> None:
        seed = derive_seed(policy_seed(self._config.seed, name), Stream.LEARNER)
        env_steps = self.state.env_steps
        setup = Setup(self._config, policy, self.device, seed, env_steps, self._emit, self.compiler)
        self._learners[name] = learner = PolicyLearner(setup)
        if name in self.state.algorithms:
            learner.restore(self.state.algorithms[name])
        if learner.algorithm.wants_every_core and self.device.type == "cpu":
            learner.algorithm.step_executor.is_parallel = True
            self._thread_count = self._thread_count or ThreadCount(usable_cores())

    def _next_state(self, changed: list[str], *, batches: int, env_steps: int, updates: int) -> LearnerState:
        before, settings = self.state, self._config.multi_agent
        version, env_steps = before.policies.version + batches, before.env_steps + env_steps
        weights, algorithms = before.policies.weights.copy(), before.algorithms.copy()
        for name in changed:
            learner = self._learners[name]
            learner.algorithm.prepare_to_act(env_steps)
            algorithms[name] = learner.state()
            weights[name] = learner.policy.snapshot()  # which waits for a GPU, so any thread can read both
        policies = replace(before.policies, version=version, weights=weights)
        is_due = batches and version % settings.snapshot_batches == 0
        if settings.self_play and (is_due or not policies.snapshots):
            policies = with_snapshot(policies, self._learners, settings.pool_size)
        return LearnerState(policies, algorithms, env_steps, before.updates + updates)


@asynccontextmanager
async def open_learner(
    config: Config, state: LearnerState, emit: Callable[[Event], None]
) -> AsyncIterator[Learner]:
    with WorkerThread("learner") as thread:
        learner = await thread.run(Learner, config, state, thread, emit)
        try:
            yield learner
        finally:
            learner.close()


def _is_quicker_on_cpu(settings: AlgorithmSettings, policies: Collection[Policy]) -> bool:
    """A small net's step is mostly overhead, of which a GPU has more. An own algorithm may have larger."""
    rows = getattr(settings, "batch_size", None) or getattr(settings, "minibatch_size", None)
    if not (settings.is_built_in and rows and policies):
        return False
    return not any(policy.is_large_for(rows) or policy.policy_spec.model.memory for policy in policies)


def with_snapshot(policies: PolicyWeights, names: Container[str], pool_size: int) -> PolicyWeights:
    """Add a snapshot of these policies. If the pool is full, the one whose neighbours are closest leaves.

    So the pool stays spread over the whole run, and the policy cannot forget how to beat its early selves.
    """
    added = {Opponent(name, policies.version): w for name, w in policies.own.items() if name in names}
    versions = sorted({*policies.snapshots, policies.version})
    while len(versions) > pool_size:
        _, place = min((versions[i + 1] - versions[i - 1], i) for i in range(1, len(versions) - 1))
        del versions[place]
    weights = {key: w for key, w in (policies.weights | added).items() if source_of(key) in (None, *versions)}
    return replace(policies, weights=weights)
