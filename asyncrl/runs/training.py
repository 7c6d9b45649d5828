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
from asyncrl.envs.incidents import fatal
from asyncrl.envs.spaces import EnvSpec
from asyncrl.episodes.score import Standing
from asyncrl.errors import AsyncRLError, EnvError
from asyncrl.evaluation.evaluator import Evaluator
from asyncrl.evaluation.schedule import Schedule
from asyncrl.events import EvaluationResult, Event, Note, RunWarning, StopReason, Summary
from asyncrl.learner.learner import Learner, LearnerState, open_learner
from asyncrl.live import Command
from asyncrl.policies.policy import Policy
from asyncrl.policies.team import Team, for_users
from asyncrl.runners.collector import Delivery
from asyncrl.runs.checkpoints.files import Checkpoints, Stored
from asyncrl.runs.checkpoints.keeper import Keeper
from asyncrl.runs.checkpoints.resuming import History
from asyncrl.runs.checkpoints.saving import store
from asyncrl.runs.crew import Crew
from asyncrl.runs.desk import Desk
from asyncrl.runs.folder import RunFolder, is_disk_full
from asyncrl.runs.hub import EventHub
from asyncrl.runs.launchers import Launchers
from asyncrl.runs.odometer import Odometer
from asyncrl.runs.progress import Gauge
from asyncrl.runs.recordings import Recordings
from asyncrl.runs.reviews import Reviews
from asyncrl.runs.starting import Start, prepare_start
from asyncrl.runs.tally import Counts, Tally
from asyncrl.runs.usage import UsageMeter

_REPORT_S = 1.0
_ROOM_FOR_LOGS_BYTES = 1 << 20
_SHORTEST_SLEEP_S = 0.01
_RULES = ("env_steps", "seconds", "episode_return", "eval_return")


class Training:
    def __init__(
        self, config: Config, launchers: Launchers, folder: RunFolder, history: History, hub: EventHub
    ):
        self.config = config = replace(config, stop=config.stop.resolved())
        self.stop_reason: StopReason | None = None
        self._launchers, self._folder, self._hub = launchers, folder, hub
        self._device = device = choose_device(config.device, hub.emit)
        self._hooks = hooks = Hooks(config.callbacks)
        self._loop, self._updating = asyncio.get_running_loop(), asyncio.Lock()
        self._learning, self._whole_run = anyio.CancelScope(), anyio.CancelScope()
        self._learner: Learner | None = None
        self._gauge: Gauge | None = None
        self._policy: Policy | Team | None = None

        self._history, stored = history, history.latest
        self._record = history.settings
        """The settings that the weights were last trained with."""
        self._odometer = odometer = Odometer(config, stored)
        self._clock, seed = odometer.clock, odometer.seed
        counts = stored.counts if stored else Counts()
        self._tally = Tally(counts, config.stop.episode_return, partial(self.stop, "episode_return"))
        self.crew = Crew(config, launchers, device, seed, self._tally, hooks, self._emit)
        self.crew.curriculum.restore(stored.env_values if stored else {})
        self._recordings = Recordings(folder.path / "training.episodes", config.env)
        self.keeper = Keeper(
            folder.path, config.checkpoint, self._capture, self._make_room, hooks, self._emit
        )
        evaluator = Evaluator(config, launchers.evaluation, device, seed, hooks, self._emit)
        self._reviews = Reviews(
            config, evaluator, self._emit, self._save_best, partial(self.stop, "eval_return")
        )
        self._reviews.best = history.best

    @property
    def state(self) -> LearnerState:
        assert self._learner is not None
        return self._learner.state

    @property
    def policy(self) -> Policy | Team:
        if self._policy is None or self._policy.version != self.state.lineup.version:
            self._policy = for_users(self.state.lineup, multi_agent=self._spec.agents is not None)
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
                        group.start_soon(self.crew.run)
                        await self._train(group, background, on_ready)
                if self.stop_reason == "seconds":
                    self._check_for_progress()
                # The evaluation that met `stop.eval_return` is the final one.
                if self.stop_reason != "eval_return" and self.config.evaluation.interval_steps != 0:
                    await self._reviews.conclude(self.state)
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
            if self._gauge is not None:
                self._gauge.status(stopped=True)  # which passes on the episodes that wait for a broken env
            self._tally.freeze()
            self.crew.pacer.finish()
            if self._gauge is not None:
                self._emit(self._gauge.progress(final=True))
        self._learning.cancel()
        if reason not in _RULES:
            self._whole_run.cancel()

    async def pause(self) -> None:
        self.crew.gate.hold("pause")
        async with self._updating:
            self._clock.set(self.stop_reason is None and not self.crew.paused)
        await self.crew.come_to_rest()

    def resume(self) -> None:
        self.crew.gate.release("pause")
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
            updates=self.state.updates if self._learner else self._odometer.earlier_updates,
            seconds=self._odometer.seconds,
            episode_return=self._tally.counts.episode_return,
            eval_return=evaluation.return_mean if evaluation else None,
            eval_crash_rate=evaluation.crash_rate if evaluation else None,
            fault_rate=self._tally.counts.fault_rate,
            env_restarts=self._tally.counts.env_restarts,
            run_dir=str(self._folder.path),
        )

    async def _train(self, group: TaskGroup, background: TaskGroup, on_ready: Callable[[], None]) -> None:
        spec, atari = await self.crew.spec.get(), self._launchers.training.source.is_atari
        start = await run_in_thread(
            partial(prepare_start, self.config, spec, self.crew.traits, self._history, atari=atari)
        )
        self.config, self._reviews.evaluator.opponents = start.config, start.opponents
        async with open_learner(self.config, start.state, self._device, self._emit_from_thread) as learner:
            if start.trains:
                await self.keeper.attend(learner, self.config, same_env=not start.changes.of_env)
            await run_in_thread(partial(self._folder.begin, start.record, trains=start.trains))
            retired = await self._take_up_task(start)
            gauge = self._begin(learner, start, background)
            if retired is not None:
                self._emit(
                    Note(message=f"the task has changed, so the best policy so far is kept as {retired}")
                )
            group.start_soon(self.keeper.save_regularly)
            group.start_soon(self._watch_clock)
            on_ready()
            with self._recordings:
                try:
                    await self._learn(learner, gauge, start.batches, background)
                finally:
                    with anyio.CancelScope(shield=True):
                        await self.keeper.close()

    async def _take_up_task(self, start: Start) -> Path | None:
        """Returns of another task must not be compared with this one's. Return where its best policy went."""
        is_new = start.changes.of_task
        if not start.trains:
            self._reviews.may_replace_best = not is_new
            return None
        self._record = start.record
        if not is_new:
            return None
        self._tally.forget_returns()
        self._reviews.best = None
        return await run_in_thread(Checkpoints(self._folder.path).retire_best)

    def _begin(self, learner: Learner, start: Start, background: TaskGroup) -> Gauge:
        meter, path = UsageMeter(self._device), self._folder.path
        gauge = Gauge(self.crew, learner, self._reviews.evaluator, self._tally, self._odometer, meter)
        self._learner, self._gauge = learner, gauge
        self._clock.set(True)
        self.crew.start(
            learner.state.lineup, self.config.algorithm.steps_in_batch, start.batches, start.step_bytes
        )
        mode = self._launchers.training.mode
        self._emit(gauge.start(self.config, device=str(self._device), env_mode=mode, run_dir=str(path)))
        for remark in start.remarks():
            self._emit(remark)
        desk = Desk(path, meter)
        background.start_soon(
            desk.serve, lambda: gauge.status(stopped=self.stop_reason is not None), self._obey
        )
        return gauge

    async def _learn(self, learner: Learner, gauge: Gauge, total: int | None, background: TaskGroup) -> None:
        schedule = Schedule(self.config.evaluation.interval_steps, self._odometer.earlier_steps)
        announced = False
        for turn in itertools.count(1) if total is None else range(1, total + 1):
            batch = await learner.next_batch(self.crew.queue)
            if self.config.record:
                await self._write_episodes(learner, batch)
            await self.crew.gate.wait()
            async with self._updating:
                await learner.update(batch)
                self.crew.lineup.publish(learner.state.lineup)
                self.crew.pacer.advance()
            await self._hooks.fire("on_update_end", gauge.update())
            if turn == total or not gauge.has_updated:
                continue
            if not announced:
                self._emit(gauge.progress())
                announced = True
            if schedule.due(self.state.env_steps, self._clock.seconds) and not self._reviews.busy:
                self._start_review(schedule, background)
        self.stop("env_steps")

    async def _write_episodes(self, learner: Learner, batch: list[Delivery]) -> None:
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

    def _start_review(self, schedule: Schedule, background: TaskGroup) -> None:
        def on_done() -> None:
            schedule.end(self.crew.pacer.env_steps, self._clock.seconds)
            self.crew.gate.release("evaluation")

        if not self.config.evaluation.parallel:
            self.crew.gate.hold("evaluation")
        schedule.begin(self.crew.pacer.env_steps, self._clock.seconds)
        self._reviews.start(background, self.state, on_done)

    def _check_for_progress(self) -> None:
        """The time may have run out before the envs could be given up on."""
        failed_steps = self._tally.lost_in_launch * (self.config.faults.interrupted_episodes == "terminate")
        if self.crew.pacer.env_steps <= failed_steps:
            reason = f"no env completed a step within stop.seconds = {self.config.stop.seconds:g}"
            raise (
                EnvError(reason) if self._tally.last_fault is None else fatal(reason, self._tally.last_fault)
            )
        if self.state.updates == self._odometer.earlier_updates:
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
                await self.keeper.try_to_save()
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
            self._hub.flush()
            if self._gauge is not None and self._gauge.has_updated and self.stop_reason is None:
                self._emit(self._gauge.progress())

    @property
    def _spec(self) -> EnvSpec:
        assert self.crew.spec.value is not None
        return self.crew.spec.value

    @property
    def _env_steps(self) -> int:
        return self._odometer.env_steps(self.crew.pacer.env_steps)

    def _capture(self) -> Stored:
        return store(
            self.config,
            self._spec,
            self.state,
            reported_steps=self._env_steps if self.stop_reason else 0,
            seconds=self._odometer.seconds,
            resumes=self._odometer.resumes,
            counts=replace(self._tally.counts),
            settings=self._record,
            env_values=self.crew.curriculum.plain_values(),
        )

    async def _save_best(self, state: LearnerState, standing: Standing) -> None:
        policies = replace(state, algorithms={})
        await self.keeper.save_best(
            store(self.config, self._spec, policies, eval_return=standing.mean, standing=standing)
        )

    def _emit(self, event: Event) -> None:
        self._tally.count(event)
        self._hub.emit(event)

    def _emit_from_thread(self, event: Event) -> None:
        self._loop.call_soon_threadsafe(self._emit, event)
