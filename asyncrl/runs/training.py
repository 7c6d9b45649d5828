"""Wires the runners to the learner, and runs them until a stop rule is met."""

import asyncio
import math
import time
from collections.abc import Callable

import anyio
from msgspec.structs import replace

from asyncrl.actors.thread import run_in_thread
from asyncrl.algorithms.devices import choose_device, single_threaded
from asyncrl.config import Config
from asyncrl.config.files import name_of
from asyncrl.envs.hosts.launcher import Launcher
from asyncrl.envs.spaces import EnvSpec
from asyncrl.events import Event, Progress, RunStart, RunWarning, StopReason, Summary
from asyncrl.learner import Learner, open_learner
from asyncrl.policies.networks import hidden_widths
from asyncrl.policies.policy import Policy
from asyncrl.runners.pacing import Pacer
from asyncrl.runs.crew import Crew
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.hub import EventHub
from asyncrl.runs.tally import RECENT_EPISODES, Tally

_REPORT_S = 1.0


class Training:
    def __init__(self, config: Config, launcher: Launcher, folder: RunFolder, hub: EventHub) -> None:
        self.config = config = replace(config, stop=config.stop.resolved())
        self.stop_reason: StopReason | None = None
        self._launcher, self._folder, self._hub = launcher, folder, hub
        self._device = choose_device(config.device)
        self._tally = Tally(self._check_return)
        batch_steps, budget = config.algorithm.batch_steps, config.stop.env_steps
        self._total_updates = None if budget is None else math.ceil(budget / batch_steps)
        max_lag = 0 if config.deterministic else config.algorithm.max_policy_lag
        self._pacer = Pacer(batch_steps, max_lag, self._total_updates)
        self._crew = Crew(config, launcher, self._device, self._pacer, self._tally, self._emit)
        self._learner: Learner | None = None
        self._policy: Policy | None = None
        self._loop, self._scope = asyncio.get_running_loop(), anyio.CancelScope()
        self._began = self._ended = 0.0
        self._last_report = (0.0, 0)

    @property
    def policy(self) -> Policy:
        weights, spec = self._crew.weights.value, self._crew.spec.value
        assert weights is not None and spec is not None
        if self._policy is None or self._policy.version != weights.version:
            self._policy = Policy(spec, self.config.model, weights)
        return self._policy

    def stop(self, reason: StopReason) -> None:
        if self.stop_reason is None:
            self.stop_reason, self._ended = reason, time.monotonic()
            if self._learner is not None:
                self._report(self._learner)
        self._scope.cancel()

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Return once stopped, with every env closed. `on_ready` is called when `policy` works."""
        with single_threaded(), self._scope:
            async with anyio.create_task_group() as group:
                group.start_soon(self._crew.run)
                group.start_soon(self._report_regularly)
                spec = await self._crew.spec.get()
                self.config = self._resolved(spec)
                await run_in_thread(self._folder.write_config, self.config)
                async with open_learner(self.config, spec, self._device, self._warn) as learner:
                    self._begin(learner)
                    on_ready()
                    await self._learn(learner)

    def summary(self) -> Summary:
        assert self.stop_reason is not None
        return Summary(
            stop_reason=self.stop_reason,
            env_steps=self._pacer.env_steps,
            updates=self._updates,
            seconds=self._seconds,
            episode_return=self._tally.episode_return,
            env_restarts=self._tally.env_restarts,
            run_dir=str(self._folder.path),
        )

    @property
    def _updates(self) -> int:
        return self._crew.weights.value.version if self._crew.weights.value else 0

    @property
    def _seconds(self) -> float:
        return (self._ended or time.monotonic()) - self._began if self._began else 0.0

    def _resolved(self, spec: EnvSpec) -> Config:
        config = self.config
        return replace(
            config,
            algorithm=config.algorithm.resolved(
                images=spec.observation.has_images, atari=self._launcher.source.is_atari
            ),
            model=replace(config.model, hidden=hidden_widths(config.model, spec)),
        )

    def _begin(self, learner: Learner) -> None:
        self._learner, self._began = learner, time.monotonic()
        self._crew.weights.publish(learner.weights)
        start = RunStart(
            env=name_of(self.config.env),
            algorithm=self.config.algorithm.name,
            device=str(self._device),
            parameters=learner.policy.parameter_count,
            run_dir=str(self._folder.path),
        )
        self._emit(start)

    async def _learn(self, learner: Learner) -> None:
        with anyio.move_on_after(self.config.stop.seconds):
            while self._updates != self._total_updates:
                self._crew.weights.publish(await learner.learn(self._crew.queue))
                self._pacer.advance()
                if self._updates == 1 and self._total_updates != 1:
                    self._report(learner)
            self.stop("env_steps")
        self.stop("seconds")

    def _check_return(self) -> None:
        target, tally = self.config.stop.episode_return, self._tally
        if (
            target is not None
            and tally.episodes >= RECENT_EPISODES
            and (tally.episode_return or 0.0) >= target
        ):
            self.stop("episode_return")

    async def _report_regularly(self) -> None:
        while True:
            await anyio.sleep(_REPORT_S)
            self._hub.flush()
            if self._learner is not None and self._updates:
                self._report(self._learner)

    def _report(self, learner: Learner) -> None:
        tally, seconds, env_steps = self._tally, self._seconds, self._pacer.env_steps
        (then, steps_then), self._last_report = self._last_report, (seconds, env_steps)
        progress = Progress(
            env_steps=env_steps,
            updates=self._updates,
            seconds=seconds,
            steps_per_s=(env_steps - steps_then) / max(seconds - then, 1e-9),
            episodes=tally.episodes,
            episode_return=tally.episode_return,
            episode_length=tally.episode_length,
            lost_episodes=tally.lost_episodes,
            fault_rate=tally.fault_rate,
            env_faults=tally.env_faults,
            env_timeouts=tally.env_timeouts,
            env_restarts=tally.env_restarts,
            healthy_envs=sum(pool.healthy for pool in self._crew.pools),
            healthy_runners=len(self._crew.pools),
            runner_restarts=tally.runner_restarts,
            policy_lag=learner.policy_lag,
            late_steps=learner.late_steps,
            paced_s=self._pacer.held_back.seconds,
            queue=self._crew.queue.statistics(),
            metrics=learner.metrics,
        )
        self._emit(progress)

    def _emit(self, event: Event) -> None:
        self._tally.count(event)
        self._hub.emit(event)

    def _warn(self, message: str) -> None:
        """Safe to call from any thread."""
        self._loop.call_soon_threadsafe(self._emit, RunWarning(message=message))
