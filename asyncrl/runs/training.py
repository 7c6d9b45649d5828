"""One run from start to stop: it wires the runners, the learner, the evaluator and the checkpoints."""

import asyncio
import itertools
import os
import socket
from collections.abc import Callable
from functools import partial

import anyio
import psutil
from anyio.abc import TaskGroup
from msgspec.structs import asdict, replace

from asyncrl.actors.thread import run_in_thread
from asyncrl.algorithms.devices import choose_device, single_threaded
from asyncrl.config import Config
from asyncrl.config.files import name_of
from asyncrl.envs.spaces import EnvSpec
from asyncrl.errors import AsyncRLError
from asyncrl.evaluation.evaluator import Evaluator
from asyncrl.evaluation.schedule import Schedule
from asyncrl.events import EvaluationResult, Event, RunStart, RunWarning, StopReason, Summary
from asyncrl.learner import Learner, open_learner
from asyncrl.live import Command, Stage, Status
from asyncrl.policies.policy import Policy
from asyncrl.runs.checkpoints import Stored
from asyncrl.runs.crew import Crew
from asyncrl.runs.desk import Desk
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.hub import EventHub
from asyncrl.runs.keeper import Keeper
from asyncrl.runs.launchers import Launchers
from asyncrl.runs.odometer import Odometer
from asyncrl.runs.progress import Gauge
from asyncrl.runs.resuming import History, check_spaces
from asyncrl.runs.reviews import Reviews
from asyncrl.runs.saving import learner_state_from, store_learner, store_policy
from asyncrl.runs.tally import Counts, Tally
from asyncrl.runs.usage import UsageMeter

_REPORT_S = 1.0
_SHORTEST_SLEEP_S = 0.01
_RULES = ("env_steps", "seconds", "episode_return", "eval_return")


class Training:
    def __init__(
        self, config: Config, launchers: Launchers, folder: RunFolder, history: History, hub: EventHub
    ):
        self.config = config = replace(config, stop=config.stop.resolved())
        self.stop_reason: StopReason | None = None
        self._is_atari, self._folder, self._hub = launchers.training.source.is_atari, folder, hub
        self._device = device = choose_device(config.device)
        self._loop, self._updating = asyncio.get_running_loop(), asyncio.Lock()
        self._learning, self._whole_run = anyio.CancelScope(), anyio.CancelScope()
        self._learner: Learner | None = None
        self._gauge: Gauge | None = None
        self._policy: Policy | None = None

        self._launcher, self._meter = launchers.training, UsageMeter(device)
        self._resumed = stored = history.latest
        self._odometer = odometer = Odometer(config, stored)
        self._clock, seed = odometer.clock, odometer.seed
        self._tally = Tally(
            stored.counts if stored else Counts(),
            config.stop.episode_return,
            partial(self.stop, "episode_return"),
        )
        self.crew = Crew(
            config, launchers.training, device, seed, odometer.updates_to_do, self._tally, self._emit
        )
        self.crew.curriculum.restore(stored.env_values if stored else {})
        self.keeper = Keeper(folder.path, config.checkpoint, self._capture, self._emit)
        evaluator = Evaluator(config, launchers.evaluation, device, seed, self._emit)
        self._reviews = Reviews(
            config, evaluator, self._emit, self._save_best, partial(self.stop, "eval_return")
        )
        self._reviews.best_return = history.best_return

    @property
    def policy(self) -> Policy:
        assert self._learner is not None
        weights = self._learner.state.weights
        if self._policy is None or self._policy.version != weights.version:
            self._policy = Policy(self._learner.policy.spec, self.config.model, weights)
        return self._policy

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Return once stopped and saved, with every env closed. `on_ready` is called when `policy` works."""
        with single_threaded(), self._whole_run:
            async with anyio.create_task_group() as background:
                background.start_soon(self._reviews.evaluator.serve)
                background.start_soon(self._report_regularly)
                with self._learning:
                    async with anyio.create_task_group() as group:
                        group.start_soon(self.crew.run)
                        await self._train(group, background, on_ready)
                # The evaluation that met `stop.eval_return` is the final one.
                if self.stop_reason != "eval_return" and self.config.evaluation.interval_steps != 0:
                    await self._reviews.conclude(self.policy, self.snapshot_steps)
                background.cancel_scope.cancel()
        if self.keeper.problem is not None:
            raise AsyncRLError(
                f"the run's end is not saved, only its earlier checkpoints: {self.keeper.problem}"
            )

    def stop(self, reason: StopReason) -> None:
        """End the learning. Anything but a stop rule also ends or skips the final evaluation."""
        if self.stop_reason is None:
            self.stop_reason = reason
            self._clock.set(False)
            self._tally.freeze()
            self.crew.pacer.finish()
            if self._gauge is not None:
                self._emit(self._gauge.read(final=True))
        self._learning.cancel()
        if reason not in _RULES:
            self._whole_run.cancel()

    async def pause(self) -> None:
        self.crew.gate.hold("pause")
        async with self._updating:
            self._clock.set(self.stop_reason is None and "pause" not in self.crew.gate.reasons)
        await self.crew.come_to_rest()

    def resume(self) -> None:
        self.crew.gate.release("pause")
        self._clock.set(self.stop_reason is None)

    async def evaluate(self) -> EvaluationResult:
        return await self._reviews.review(self.policy, self.snapshot_steps)

    def status(self) -> Status:
        slots = [
            slot for pool in self.crew.pools for slot in pool.vitals.read()
        ] + self._reviews.evaluator.slots()
        stage: Stage = "training" if self._updates > self._odometer.earlier_updates else "starting"
        stage = "finishing" if self.stop_reason else "paused" if "pause" in self.crew.gate.reasons else stage
        return Status(stage=stage, env_steps=self._env_steps, slots=[*map(self._tally.with_history, slots)])

    async def _obey(self, command: Command) -> None:
        match command:
            case "pause":
                await self.pause()
            case "resume":
                self.resume()
            case "checkpoint":
                await self.keeper._try_to_save()
            case "stop":
                self.stop("stopped")

    def summary(self) -> Summary:
        assert self.stop_reason is not None
        return Summary(
            stop_reason=self.stop_reason,
            env_steps=self._env_steps,
            updates=self._updates,
            seconds=self._odometer.seconds,
            episode_return=self._tally.counts.episode_return,
            eval_return=self._reviews.last_return,
            env_restarts=self._tally.counts.env_restarts,
            run_dir=str(self._folder.path),
        )

    async def _train(self, group: TaskGroup, background: TaskGroup, on_ready: Callable[[], None]) -> None:
        spec = await self.crew.spec.get()
        if self._resumed:
            check_spaces(self._resumed, spec)
        self.config = self._resolved(spec)
        await run_in_thread(self._folder.begin, self.config)
        state = learner_state_from(self._resumed) if self._resumed else None
        async with open_learner(self.config, spec, state, self._device, self._warn) as learner:
            self._begin(learner)
            group.start_soon(self.keeper.save_regularly)
            group.start_soon(self._watch_clock)
            background.start_soon(Desk(self._folder.path, self._meter).serve, self.status, self._obey)
            on_ready()
            try:
                await self._learn(learner, background)
            finally:
                with anyio.CancelScope(shield=True):
                    await self.keeper.close()

    def _resolved(self, spec: EnvSpec) -> Config:
        config, observation = self.config, spec.observation
        algorithm = config.algorithm.resolved(images=observation.has_images, atari=self._is_atari)
        return replace(
            config, algorithm=algorithm, model=config.model.resolved(only_images=observation.only_images)
        )

    def _begin(self, learner: Learner) -> None:
        self._learner = learner
        self._gauge = Gauge(self.crew, learner, self._tally.counts, self._odometer, self._meter)
        self._clock.set(True)
        self.crew.weights.publish(learner.state.weights)
        start = RunStart(
            env=name_of(self.config.env),
            algorithm=self.config.algorithm.name,
            device=str(self._device),
            parameters=learner.policy.parameter_count,
            env_steps=self._odometer.earlier_steps,
            seconds=self._odometer.seconds,
            run_dir=str(self._folder.path),
            stop={key: limit for key, limit in asdict(self.config.stop).items() if limit is not None},
            num_envs=self.config.runners.num_envs,
            env_mode=self._launcher.mode,
            placement=self.config.runners.placement,
            max_policy_lag=self.config.algorithm.max_policy_lag,
            host=socket.gethostname(),
            pid=os.getpid(),
            process_start=psutil.Process().create_time(),
        )
        self._emit(start)

    async def _learn(self, learner: Learner, background: TaskGroup) -> None:
        schedule = Schedule(self.config.evaluation.interval_steps, self._odometer.earlier_steps)
        total = self._odometer.updates_to_do
        for update in itertools.count(1) if total is None else range(1, total + 1):
            batch = await learner.next_batch(self.crew.queue)
            await self.crew.gate.wait()
            async with self._updating:
                await learner.update(batch)
                self.crew.weights.publish(learner.state.weights)
                self.crew.pacer.advance()
            if update == total:
                break
            if update == 1 and self._gauge is not None:
                self._emit(self._gauge.read())
            if schedule.due(self.snapshot_steps, self._clock.seconds) and not self._reviews.busy:
                self._start_review(schedule, background)
        self.stop("env_steps")

    def _start_review(self, schedule: Schedule, background: TaskGroup) -> None:
        def on_done(result: EvaluationResult) -> None:
            schedule.spent(result.seconds, self._clock.seconds)
            self.crew.gate.release("evaluation")

        if not self.config.evaluation.parallel:
            self.crew.gate.hold("evaluation")
        self._reviews.start(background, self.policy, self.snapshot_steps, on_done)

    async def _watch_clock(self) -> None:
        if (limit := self.config.stop.seconds) is not None:
            while (left := limit - self._clock.seconds) > 0:
                await anyio.sleep(max(left, _SHORTEST_SLEEP_S))
            self.stop("seconds")

    async def _report_regularly(self) -> None:
        while True:
            await anyio.sleep(_REPORT_S)
            self._hub.flush()
            if (
                self._gauge is not None
                and self._updates > self._odometer.earlier_updates
                and self.stop_reason is None
            ):
                self._emit(self._gauge.read())

    @property
    def _updates(self) -> int:
        return self._learner.state.weights.version if self._learner else self._odometer.earlier_updates

    @property
    def _env_steps(self) -> int:
        return self._odometer.env_steps(self.crew.pacer.env_steps)

    @property
    def snapshot_steps(self) -> int:
        """The steps behind the newest weights."""
        assert self._learner is not None
        return self._learner.state.env_steps

    def _capture(self) -> Stored:
        assert self._learner is not None
        return store_learner(
            self.config,
            self._learner.policy.spec,
            self._learner.state,
            reported_steps=self._env_steps if self.stop_reason else 0,
            seconds=self._odometer.seconds,
            resumes=self._odometer.resumes,
            counts=replace(self._tally.counts),
            env_values=self.crew.curriculum.plain_values(),
        )

    async def _save_best(self, policy: Policy, result: EvaluationResult) -> None:
        fields = {"env_steps": result.env_steps, "eval_return": result.return_mean}
        await self.keeper.save_best(store_policy(self.config, policy.spec, policy.snapshot(), **fields))

    def _emit(self, event: Event) -> None:
        self._tally.count(event)
        self._hub.emit(event)

    def _warn(self, message: str) -> None:
        """Safe to call from any thread."""
        self._loop.call_soon_threadsafe(self._emit, RunWarning(message=message))
