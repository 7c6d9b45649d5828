"""The training runners, each under a supervisor, and the calls that reach their envs."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from statistics import fmean
from typing import Any

import anyio
import msgspec
import numpy as np

from asyncrl.actors.channel import Channel, Gate, Latest, Stopwatch
from asyncrl.actors.supervisor import supervise
from asyncrl.actors.thread import run_in_thread
from asyncrl.callbacks import Hooks
from asyncrl.config import Config, ReplaySettings
from asyncrl.envs.calls import EnvCall, set_attribute
from asyncrl.envs.hosts.launcher import Launchers
from asyncrl.envs.hosts.messages import EnvTraits
from asyncrl.envs.identities import EnvIdentities
from asyncrl.envs.pool import open_pool
from asyncrl.envs.spaces import EnvSpec
from asyncrl.episodes.chunks import LARGE_BATCH_BYTES
from asyncrl.errors import ConfigError, EnvError, RunnerLost
from asyncrl.events import Event, RunnerRestart, RunWarning
from asyncrl.policies.weights import PolicyWeights
from asyncrl.remote import cluster
from asyncrl.remote.dispatcher import Dispatcher, OpenLink
from asyncrl.remote.processes import open_process
from asyncrl.runners.channels import RunnerChannels, RunnerHandle
from asyncrl.runners.collector import EncodedRollout
from asyncrl.runners.factory import run_training_runner, runner_class
from asyncrl.runners.playback import check_recording, play_back
from asyncrl.runners.rate_limiter import RateLimiter
from asyncrl.runs.episode_stats import EpisodeStats
from asyncrl.seeding import Stream, derive_seed

_ATTEMPTS = 3
_IDLE_TIMEOUT_S = 1.0
_POLL_S = 0.005

RunRunner = Callable[[EnvIdentities, RunnerChannels], Awaitable[None]]


class RunnerGroup:
    """A runner that fails starts again, with new envs and the current weights, while the others go on."""

    def __init__(
        self,
        config: Config,
        launchers: Launchers,
        seed: int,
        stats: EpisodeStats,
        hooks: Hooks,
        emit: Callable[[Event], None],
    ) -> None:
        self.spec: Latest[EnvSpec] = Latest()
        """Known once the first env is built."""
        self.policies: Latest[PolicyWeights] = Latest()
        """The runners wait for the first weights, and then pick up each new version."""
        self.gate = Gate()
        self.traits = EnvTraits()
        self.rate_limiter = RateLimiter()
        self.queue: Channel[EncodedRollout] = Channel(steps=math.inf, size=config.runners.queue_mb * 1e6)
        self.runners: list[RunnerHandle] = []
        """One for each healthy runner."""
        self._config = config
        self._launchers = launchers
        self._seed = seed
        self._emit = emit
        self._order = stats.order
        by_runner = EnvIdentities.for_training(config, seed)
        shared = self.policies, self.rate_limiter, self.queue, self.gate, stats, hooks, emit
        self._channels = {
            identities: RunnerChannels(*shared, partial(self._join, identities), Stopwatch())
            for identities in by_runner
        }
        self._active_runners = len(by_runner)
        self.curriculum = Curriculum(by_runner, self.runners)
        runner_class(config)  # so that a bad one is refused before any env is built

    @property
    def paused(self) -> bool:
        return "pause" in self.gate.reasons

    @property
    def acting_s(self) -> float:
        return fmean(channels.busy.seconds for channels in self._channels.values())

    def start(self, policies: PolicyWeights, batch_steps: int, batches: int | None, step_bytes: int) -> None:
        """Let the runners step. The size of a batch may depend on the env, so it comes only now."""
        config = self._config
        max_lag = 0 if config.deterministic else config.algorithm.max_policy_lag
        # A large batch waits in the runners, who hold it anyway, so that it is not held twice.
        usual_steps = 1 if batch_steps * step_bytes > LARGE_BATCH_BYTES else (max_lag + 1) * batch_steps
        self.queue.set_limits(steps=config.runners.queue_steps or usual_steps)
        self.policies.publish(policies)
        self.rate_limiter.start(batch_steps, max_lag, batches)

    async def run(self) -> None:
        """Runs until it is cancelled. Raises once no runner can go on."""
        config, launcher = self._config, self._launchers.training
        if isinstance(config.algorithm, ReplaySettings) and config.algorithm.plays_back:
            await self._play_back(config.algorithm)
        run_runner: RunRunner = partial(run_training_runner, config, launcher)
        on_ray = config.runners.placement == "ray"
        if config.runners.placement != "task":
            open_link: OpenLink = cluster.open_actor if on_ray else open_process
            run_runner = Dispatcher(config, launcher, open_link).run_training_runner
        async with cluster.connected() if on_ray else nullcontext(), anyio.create_task_group() as group:
            for identities in self._channels:
                group.start_soon(self._supervise, identities, run_runner)

    async def wait_until_idle(self) -> None:
        """With the gate closed, wait for the env calls in progress, but not for one that is stuck."""
        with anyio.move_on_after(_IDLE_TIMEOUT_S):
            while not all(runner.is_idle for runner in self.runners):
                await anyio.sleep(_POLL_S)

    async def _supervise(self, identities: EnvIdentities, run_runner: RunRunner) -> None:
        worker_index = identities[0].worker_index

        def on_restart(error: Exception) -> None:
            identities.renew_all()
            self._emit(RunnerRestart.after(error, worker_index=worker_index))

        try:
            channels = self._channels[identities]
            run = partial(run_runner, identities, channels)
            await supervise(run, progress=lambda: channels.sent, on_restart=on_restart, attempts=_ATTEMPTS)
        except RunnerLost as error:
            raise RunnerLost(f"runner {worker_index} was lost {_ATTEMPTS} times in a row: {error}") from None
        except EnvError as error:
            self._active_runners -= 1
            if not self._active_runners or not self._config.faults.restart_envs:
                raise
            if identities[0].recreated_worker:
                message = f"the run goes on without runner {worker_index}, where {error}"
                self._emit(RunWarning(message=message))
                return
            # If another runner's envs work, this was an outage and not a bug, so it is tried again.
            while not self.rate_limiter.env_steps:
                await anyio.sleep(_POLL_S)
            self._active_runners += 1
            on_restart(error)
            await self._supervise(identities, run_runner)

    async def _play_back(self, settings: ReplaySettings) -> None:
        """One evaluation env is built first, since only an env knows its spaces."""
        config = self._config.for_evaluation()
        identities = EnvIdentities.for_evaluation(1, self._config.runners, self._seed)
        async with open_pool(config, identities, self._launchers.evaluation, self._emit) as pool:
            spec = pool.spec
            self.traits = pool.traits
        if spec.agents is not None:
            raise ConfigError("algorithm.recording needs an env with one agent")
        await run_in_thread(check_recording, settings, spec)
        self.spec.publish(spec)
        first_id = derive_seed(self._seed, Stream.EPISODE_IDS) << 32
        await play_back(settings, first_id, next(iter(self._channels.values())))

    @contextmanager
    def _join(self, identities: EnvIdentities, runner: RunnerHandle) -> Iterator[None]:
        if difference := (self.spec.value or runner.spec).difference(runner.spec):
            raise ConfigError(f"all sub-envs must have the same spaces and size: {difference}")
        self.traits = runner.traits
        self.spec.publish(runner.spec)
        self.runners.append(runner)
        self._order.join(slots := identities.slots(runner.spec.slot_map))
        try:
            yield
        finally:
            self.runners.remove(runner)
            self._order.leave(slots)


class Curriculum:
    """Calls and values that reach the live training envs, and their replacements."""

    def __init__(self, by_runner: Sequence[EnvIdentities], runners: Collection[RunnerHandle]) -> None:
        """`runners` is the live collection of the healthy runners."""
        self._setup: dict[str, EnvCall] = {}
        self._values: dict[str, Any] = {}
        self._runners = runners
        self._changing = asyncio.Lock()
        for identities in by_runner:
            identities.setup = self._setup

    async def run(self, call: EnvCall, *, keep_as: str | None = None) -> list[Any]:
        """Run `call` on each live env. With `keep_as`, new envs get the last one of that name too."""
        if keep_as is None:
            return await self._call_all(call)
        async with self._changing:
            before = self._setup.copy()
            self._setup.pop(keep_as, None)
            self._setup[keep_as] = call  # first, so that no env that is built meanwhile misses it
            try:
                return await self._call_all(call)
            except BaseException:  # cancelled too: a call that may not work would break every new env
                self._setup.clear()
                self._setup.update(before)
                raise

    async def _call_all(self, call: EnvCall) -> list[Any]:
        return [result for runner in list(self._runners) for result in await runner.call_envs(call)]

    async def set_value(self, name: str, value: Any) -> None:
        await self.run(partial(set_attribute, name, value), keep_as=name)
        self._values[name] = value

    def restore(self, values: dict[str, Any]) -> None:
        self._values |= values
        self._setup |= {name: partial(set_attribute, name, value) for name, value in values.items()}

    def plain_values(self) -> dict[str, Any]:
        """The values that come back from a checkpoint unchanged."""
        plain = {}
        for name, value in self._values.items():
            value = value.item() if isinstance(value, np.generic) else value
            with suppress(TypeError, ValueError, OverflowError):
                if msgspec.msgpack.decode(msgspec.msgpack.encode(value)) == value:
                    plain[name] = value
        return plain
