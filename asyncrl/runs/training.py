"""One run from start to stop: it wires the runners, the learner, the evaluator and the checkpoints."""

import asyncio
import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from asyncrl.actors.heap import trim_heap_regularly
from asyncrl.actors.thread import run_in_thread
from asyncrl.callbacks import Hooks
from asyncrl.compute.devices import choose_device, single_threaded
from asyncrl.config import Config
from asyncrl.envs.fault_reports import fatal
from asyncrl.envs.spaces import EnvSpec
from asyncrl.episodes.results import EvaluationRank
from asyncrl.errors import AsyncRLError, EnvError
from asyncrl.evaluation.evaluator import Evaluator
from asyncrl.events import EvaluationResult, Event, Note, RunWarning, StopReason, Summary
from asyncrl.learner import Learner, LearnerState, open_learner
from asyncrl.live import Command
from asyncrl.policies.policy import Policy
from asyncrl.policies.team import Team, for_users
from asyncrl.runners.collector import EncodedRollout
from asyncrl.runs.checkpoints.checkpointer import Checkpointer
from asyncrl.runs.checkpoints.files import Checkpoints, StoredRun
from asyncrl.runs.checkpoints.resuming import History
from asyncrl.runs.checkpoints.saving import store
from asyncrl.runs.control_server import ControlServer
from asyncrl.runs.episode_stats import Counts, EpisodeStats
from asyncrl.runs.evaluations import EvaluationScheduler, EvaluationTimer
from asyncrl.runs.event_bus import EventBus
from asyncrl.runs.folder import RunFolder, is_disk_full
from asyncrl.runs.launchers import Launchers
from asyncrl.runs.plan import RunPlan, plan_run
from asyncrl.runs.progress import ProgressReporter, RunCounters
from asyncrl.runs.runner_group import RunnerGroup
from asyncrl.runs.usage import UsageMeter
from asyncrl.runs.writers import Recordings

_REPORT_S = 1.0
_ROOM_FOR_LOGS_BYTES = 1 << 20
_SHORTEST_SLEEP_S = 0.01
_RULES = ("env_steps", "seconds", "episode_return", "eval_return")


class Training:
    def __init__(
        self, config: Config, launchers: Launchers, folder: RunFolder, history: History, bus: EventBus
    ):
        self.config = config = replace(config, stop=config.stop.resolved())
        self.stop_reason: StopReason | None = None
        self._launchers, self._folder, self._bus = launchers, folder, bus
        self._device = device = choose_device(config.device, bus.emit)
        self._hooks = hooks = Hooks(config.callbacks)
        self._loop, self._updating = asyncio.get_running_loop(), asyncio.Lock()
        self._learning, self._whole_run = anyio.CancelScope(), anyio.CancelScope()
        self._learner: Learner | None = None
        self._gauge: ProgressReporter | None = None
        self._policy: Policy | Team | None = None

        self._history, stored = history, history.latest
        self._record = history.settings
        """The settings that the weights were last trained with."""
        self._counters = counters = RunCounters(config, stored)
        self._clock, seed = counters.clock, counters.seed
        counts = stored.counts if stored else Counts()
        self._stats = EpisodeStats(counts, config.stop.episode_return, partial(self.stop, "episode_return"))
        self.runner_group = RunnerGroup(config, launchers, device, seed, self._stats, hooks, self._emit)
        self.runner_group.curriculum.restore(stored.env_values if stored else {})
        self._recordings = Recordings(folder.path / "training.episodes", config.env)
        self.checkpointer = Checkpointer(
            folder.path, config.checkpoint, self._capture, self._make_room, hooks, self._emit
        )
        evaluator = Evaluator(config, launchers.evaluation, device, seed, hooks, self._emit)
        self._reviews = EvaluationScheduler(
            config, evaluator, self._emit, self._save_best, partial(self.stop, "eval_return")
        )
        self._reviews.best = history.best

    @property
    def state(self) -> LearnerState:
        assert self._learner is not None
        return self._learner.state

    @property
    def policy(self) -> Policy | Team:
        if self._policy is None or self._policy.version != self.state.policies.version:
            self._policy = for_users(self.state.policies, multi_agent=self._spec.agents is not None)
        return self._policy

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Return once stopped and saved, with every env closed. `on_ready` is called when `policy` works."""
        with single_threaded(), self._whole_run:
            async with anyio.create_task_group() as background:
                background.start_soon(self._reviews.evaluator.serve)
                background.start_soon(self._report_regularly)
                background.start_soon(trim_heap_regularly)
                with self._learning:
                    async with anyio.create_task_group() as group:
                        group.start_soon(self.runner_group.run)
                        await self._train(group, background, on_ready)
                if self.stop_reason == "seconds":
                    self._check_for_progress()
                # The evaluation that met `stop.eval_return` is the final one.
                if self.stop_reason != "eval_return" and self.config.evaluation.interval_steps != 0:
                    await self._reviews.conclude(self.state)
                background.cancel_scope.cancel()
        if self.checkpointer.problem is not None:
            raise AsyncRLError(
                f"the run's end is not saved, only its earlier checkpoints: {self.checkpointer.problem}"
            )

    def stop(self, reason: StopReason) -> None:
        """End the learning. Anything but a stop rule also ends or skips the final evaluation."""
        if self.stop_reason is None:
            self.stop_reason = reason
            self._clock.set(False)
            if self._gauge is not None:
                self._gauge.status(stopped=True)  # which passes on the episodes that wait for a broken env
            self._stats.freeze()
            self.runner_group.rate_limiter.finish()
            if self._gauge is not None:
                self._emit(self._gauge.progress(final=True))
        self._learning.cancel()
        if reason not in _RULES:
            self._whole_run.cancel()

    async def pause(self) -> None:
        self.runner_group.gate.hold("pause")
        async with self._updating:
            self._clock.set(self.stop_reason is None and not self.runner_group.paused)
        await self.runner_group.come_to_rest()

    def resume(self) -> None:
        self.runner_group.gate.release("pause")
        self._clock.set(self.stop_reason is None)

    async def evaluate(self) -> EvaluationResult | None:
        """None once the evaluator has been told to stop."""
        return None if self._whole_run.cancel_called else await self._reviews.review(self.state)

    def summary(self) -> Summary:
        assert self.stop_reason is not None
        evaluation = self._reviews.last
        return Summary(
            stop_reason=self.stop_reason,
            env_steps=self._env_steps,
            updates=self.state.updates if self._learner else self._counters.earlier_updates,
            seconds=self._counters.seconds,
            episode_return=self._stats.counts.episode_return,
            eval_return=evaluation.return_mean if evaluation else None,
            eval_crash_rate=evaluation.crash_rate if evaluation else None,
            fault_rate=self._stats.counts.fault_rate,
            env_restarts=self._stats.counts.env_restarts,
            run_dir=str(self._folder.path),
        )

    async def _train(self, group: TaskGroup, background: TaskGroup, on_ready: Callable[[], None]) -> None:
        spec, atari = await self.runner_group.spec.get(), self._launchers.training.source.is_atari
        start = await run_in_thread(
            partial(plan_run, self.config, spec, self.runner_group.traits, self._history, atari=atari)
        )
        self.config, self._reviews.evaluator.opponents = start.config, start.opponents
        async with open_learner(self.config, start.state, self._device, self._emit_from_thread) as learner:
            if start.trains:
                await self.checkpointer.attend(learner, self.config, same_env=not start.changes.of_env)
            await run_in_thread(partial(self._folder.begin, start.record, trains=start.trains))
            retired = await self._take_up_task(start)
            gauge = self._begin(learner, start, background)
            if retired is not None:
                self._emit(
                    Note(message=f"the task has changed, so the best policy so far is kept as {retired}")
                )
            group.start_soon(self.checkpointer.save_regularly)
            group.start_soon(self._watch_clock)
            on_ready()
            with self._recordings:
                try:
                    await self._learn(learner, gauge, start.batches, background)
                finally:
                    with anyio.CancelScope(shield=True):
                        await self.checkpointer.close()

    async def _take_up_task(self, start: RunPlan) -> Path | None:
        """Returns of another task must not be compared with this one's. Return where its best policy went."""
        is_new = start.changes.of_task
        if not start.trains:
            self._reviews.may_replace_best = not is_new
            return None
        self._record = start.record
        if not is_new:
            return None
        self._stats.forget_returns()
        self._reviews.best = None
        return await run_in_thread(Checkpoints(self._folder.path).retire_best)

    def _begin(self, learner: Learner, start: RunPlan, background: TaskGroup) -> ProgressReporter:
        meter, path = UsageMeter(self._device), self._folder.path
        gauge = ProgressReporter(
            self.runner_group, learner, self._reviews.evaluator, self._stats, self._counters, meter
        )
        self._learner, self._gauge = learner, gauge
        self._clock.set(True)
        self.runner_group.start(
            learner.state.policies, self.config.algorithm.steps_in_batch, start.batches, start.step_bytes
        )
        mode = self._launchers.training.mode
        self._emit(gauge.start(self.config, device=str(self._device), env_mode=mode, run_dir=str(path)))
        for remark in start.remarks():
            self._emit(remark)
        desk = ControlServer(path, meter)
        background.start_soon(
            desk.serve, lambda: gauge.status(stopped=self.stop_reason is not None), self._obey
        )
        return gauge

    async def _learn(
        self, learner: Learner, gauge: ProgressReporter, total: int | None, background: TaskGroup
    ) -> None:
        schedule = EvaluationTimer(self.config.evaluation.interval_steps, self._counters.earlier_steps)
        announced = False
        for turn in itertools.count(1) if total is None else range(1, total + 1):
            batch = await learner.next_batch(self.runner_group.queue)
            if self.config.record:
                await self._write_episodes(learner, batch)
            await self.runner_group.gate.wait()
            async with self._updating:
                await learner.update(batch)
                self.runner_group.policies.publish(learner.state.policies)
                self.runner_group.rate_limiter.advance()
            await self._hooks.fire("on_update_end", gauge.update())
            if turn == total or not gauge.has_updated:
                continue
            if not announced:
                self._emit(gauge.progress())
                announced = True
            if schedule.due(self.state.env_steps, self._clock.seconds) and not self._reviews.busy:
                self._start_review(schedule, background)
        self.stop("env_steps")

    async def _write_episodes(self, learner: Learner, batch: list[EncodedRollout]) -> None:
        try:
            await learner.thread.run(self._recordings.write, batch)
        except OSError as error:  # it costs the rest of the recording, not the run
            if is_disk_full(error):
                await self._make_room(str(error))
            else:
                self._recordings.has_stopped = True
                self._emit(RunWarning(message=f"the recording has stopped: {error}"))

    async def _make_room(self, cause: str = "the disk has no room for a checkpoint") -> bool:
        """The recording gives way to the weights. Return whether it had anything to give."""
        if not self.config.record or self._learner is None:
            return False
        if not self._recordings.has_stopped:
            self._emit(RunWarning(message=f"the recording has stopped, and has given up its end: {cause}"))
        size = _ROOM_FOR_LOGS_BYTES + (self.config.checkpoint.keep + 2) * self.state.nbytes
        return await self._learner.thread.run(self._recordings.give_way, size)

    def _start_review(self, schedule: EvaluationTimer, background: TaskGroup) -> None:
        def on_done() -> None:
            schedule.end(self.runner_group.rate_limiter.env_steps, self._clock.seconds)
            self.runner_group.gate.release("evaluation")

        if not self.config.evaluation.parallel:
            self.runner_group.gate.hold("evaluation")
        schedule.begin(self.runner_group.rate_limiter.env_steps, self._clock.seconds)
        self._reviews.start(background, self.state, on_done)

    def _check_for_progress(self) -> None:
        """The time may have run out before the envs could be given up on."""
        failed_steps = self._stats.lost_in_launch * (self.config.faults.interrupted_episodes == "terminate")
        if self.runner_group.rate_limiter.env_steps <= failed_steps:
            reason = f"no env completed a step within stop.seconds = {self.config.stop.seconds:g}"
            raise (
                EnvError(reason) if self._stats.last_fault is None else fatal(reason, self._stats.last_fault)
            )
        if self.state.updates == self._counters.earlier_updates:
            self._emit(
                RunWarning(message="nothing was trained: stop.seconds ran out before the first update")
            )

    async def _obey(self, command: Command) -> None:
        match command:
            case "pause":
                await self.pause()
            case "resume":
                self.resume()
            case "checkpoint":
                await self.checkpointer.try_to_save()
            case "stop":
                self.stop("stopped")

    async def _watch_clock(self) -> None:
        if (limit := self.config.stop.seconds) is not None:
            while (left := limit - self._clock.seconds) > 0:
                await anyio.sleep(max(left, _SHORTEST_SLEEP_S))
            self.stop("seconds")

    async def _report_regularly(self) -> None:
        while True:
            await anyio.sleep(_REPORT_S)
            self._bus.flush()
            if self._gauge is not None and self._gauge.has_updated and self.stop_reason is None:
                self._emit(self._gauge.progress())

    @property
    def _spec(self) -> EnvSpec:
        assert self.runner_group.spec.value is not None
        return self.runner_group.spec.value

    @property
    def _env_steps(self) -> int:
        return self._counters.env_steps(self.runner_group.rate_limiter.env_steps)

    def _capture(self) -> StoredRun:
        return store(
            self.config,
            self._spec,
            self.state,
            reported_steps=self._env_steps if self.stop_reason else 0,
            seconds=self._counters.seconds,
            resumes=self._counters.resumes,
            counts=replace(self._stats.counts),
            settings=self._record,
            env_values=self.runner_group.curriculum.plain_values(),
        )

    async def _save_best(self, state: LearnerState, standing: EvaluationRank) -> None:
        state = replace(state, algorithms={})
        await self.checkpointer.save_best(
            store(self.config, self._spec, state, eval_return=standing.mean, standing=standing)
        )

    def _emit(self, event: Event) -> None:
        self._stats.count(event)
        self._bus.emit(event)

    def _emit_from_thread(self, event: Event) -> None:
        self._loop.call_soon_threadsafe(self._emit, event)
