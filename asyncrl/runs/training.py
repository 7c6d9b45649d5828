"""The training loop, and the controls of a run that has begun."""

import asyncio
import itertools
import math
from collections.abc import Callable
from functools import partial

import anyio
from anyio.abc import TaskGroup

from asyncrl.actors.memory_trim import trim_heap_regularly
from asyncrl.actors.thread import run_in_thread
from asyncrl.compute.devices import single_threaded
from asyncrl.errors import AsyncRLError
from asyncrl.events import EvaluationResult, Event, Note, RunWarning, StopReason, Summary
from asyncrl.learner import Learner, open_learner
from asyncrl.live import Command
from asyncrl.policies.policy import Policy
from asyncrl.policies.team import Team, policy_or_team
from asyncrl.runs.checkpoints.checkpointer import Checkpointer
from asyncrl.runs.control_server import ControlServer
from asyncrl.runs.evaluations import EvaluationScheduler
from asyncrl.runs.plan import RunPlan
from asyncrl.runs.progress import ProgressReporter
from asyncrl.runs.run import Run
from asyncrl.runs.writers import TrainingRecordings

_REPORT_S = 1.0
_SHORTEST_SLEEP_S = 0.01
_STOP_RULES = ("env_steps", "seconds", "episode_return", "eval_return")


async def train(run: Run, on_ready: Callable[["Training"], None]) -> None:
    """Return once stopped and saved, with every env closed. `on_ready` is called as the learning begins."""
    loop = asyncio.get_running_loop()

    def emit_from_thread(event: Event) -> None:
        loop.call_soon_threadsafe(run.emit, event)

    with single_threaded(), run.scope:
        async with anyio.create_task_group() as background:
            background.start_soon(run.evaluator.serve)
            background.start_soon(trim_heap_regularly)
            with run.learning_scope:
                async with anyio.create_task_group() as learning:
                    learning.start_soon(run.runner_group.run)
                    plan = await run.plan()
                    async with open_learner(plan.config, plan.state, emit_from_thread) as learner:
                        training = Training(run, plan, learner)
                        await training.start(learning, background)
                        on_ready(training)
                        await training.learn(background)
            await training.finish()
            background.cancel_scope.cancel()
    if (problem := training.checkpointer.problem) is not None:
        raise AsyncRLError(f"the run's end is not saved, only its earlier checkpoints: {problem}")


class Training:
    """A run with its resolved config and its learner."""

    def __init__(self, run: Run, plan: RunPlan, learner: Learner) -> None:
        self._run = run
        self._plan = plan
        self._clock = run.counters.clock
        self.learner = learner
        self.runner_group = run.runner_group
        self._reporter = ProgressReporter(run, learner)
        self._recordings = TrainingRecordings(run.folder.path, plan.config, learner, run.emit)
        self.checkpointer = Checkpointer(run, plan, learner, self._recordings)
        on_target = partial(self.stop, "eval_return")
        self._evaluations = EvaluationScheduler(run, plan, self.checkpointer.save_best, on_target)
        run.stats.set_target(plan.config.stop.episode_return, partial(self.stop, "episode_return"))
        self._cached_policy: Policy | Team | None = None

    @property
    def policy(self) -> Policy | Team:
        policies = self.learner.state.policies
        if self._cached_policy is None or self._cached_policy.version != policies.version:
            self._cached_policy = policy_or_team(policies, multi_agent=self._plan.spec.agents is not None)
        return self._cached_policy

    async def start(self, learning: TaskGroup, background: TaskGroup) -> None:
        """Prepare the folder, and let the runners step. `background` outlasts `learning`."""
        run, plan = self._run, self._plan
        await self.checkpointer.load_replay()
        await run_in_thread(partial(run.folder.begin, plan.record, trains=plan.trains))
        old_best = None
        if plan.trains_new_task:
            run.stats.forget_returns()
            old_best = await self.checkpointer.retire_best()

        self._clock.set(True)
        batch_steps = plan.config.algorithm.steps_in_batch
        self.runner_group.start(self.learner.state.policies, batch_steps, plan.batches, plan.step_bytes)
        run.emit(self._reporter.run_start(plan.config))
        for event in plan.notes_and_warnings():
            run.emit(event)
        if old_best is not None:
            run.emit(Note(message=f"the task has changed, so the best policy so far is kept as {old_best}"))
        control_server = ControlServer(run.folder.path, self._reporter.meter)
        background.start_soon(control_server.serve, self._reporter.status, self._handle_command)
        background.start_soon(self._report_regularly)
        learning.start_soon(self.checkpointer.save_regularly)
        learning.start_soon(self._stop_at_time_limit)

    async def learn(self, background: TaskGroup) -> None:
        """Update until the run stops. However that happens, a last checkpoint is saved."""
        with self._recordings:
            try:
                await self._update_loop(background)
            finally:
                with anyio.CancelScope(shield=True):
                    await self.checkpointer.close()

    async def finish(self) -> None:
        """What follows the learning, once a stop rule has ended it."""
        run = self._run
        if run.stop_reason == "seconds":
            run.check_envs_have_stepped()
            if not self._reporter.has_updated:
                message = "nothing was trained: stop.seconds ran out before the first update"
                run.emit(RunWarning(message=message))
        # The evaluation that met `stop.eval_return` is the final one.
        if run.stop_reason != "eval_return" and self._plan.config.evaluation.interval_steps != 0:
            await self._evaluations.evaluate_final(self.learner.state)

    def stop(self, reason: StopReason) -> None:
        """End the learning. Anything but a stop rule also ends or skips the final evaluation."""
        run = self._run
        if run.stop_reason is None:
            run.stop_reason = reason
            self._clock.set(False)
            self._reporter.status()  # which releases the episodes that wait for a broken env
            run.stats.freeze()
            self.runner_group.rate_limiter.finish()
            run.emit(self._reporter.progress(final=True))
        run.learning_scope.cancel()
        if reason not in _STOP_RULES:
            run.scope.cancel()

    async def pause(self) -> None:
        self.runner_group.gate.hold("pause")
        async with self.learner.updating:
            self._clock.set(self._run.stop_reason is None and not self.runner_group.paused)
        await self.runner_group.wait_until_idle()

    def resume(self) -> None:
        self.runner_group.gate.release("pause")
        self._clock.set(self._run.stop_reason is None)

    async def evaluate(self) -> EvaluationResult | None:
        """None once the evaluator has been told to stop."""
        return None if self._run.scope.cancel_called else await self._evaluations.evaluate(self.learner.state)

    def summary(self) -> Summary:
        assert self._run.stop_reason is not None
        return self._run.summary(self._run.stop_reason, self.learner.state.updates, self._evaluations.last)

    async def _update_loop(self, background: TaskGroup) -> None:
        runners, total = self.runner_group, self._plan.batches
        has_reported, warm_up = False, (0, 0.0)
        for number in itertools.count(1) if total is None else range(1, total + 1):
            await self.learner.train_on_next_batch(runners.queue, runners.gate, self._recordings.add)
            if not self._reporter.has_updated:
                warm_up = number, self._clock.seconds
            elif self.learner.compiler:
                self.learner.compiler.seconds_left = self._seconds_left(number, *warm_up)
            runners.policies.publish(self.learner.state.policies)
            runners.rate_limiter.advance()
            await self._run.hooks.fire("on_update_end", self._reporter.update())
            if number == total or not self._reporter.has_updated:
                continue
            if not has_reported:
                self._run.emit(self._reporter.progress())
                has_reported = True
            self._evaluations.start_if_due(background, self.learner.state)
        self.stop("env_steps")

    def _seconds_left(self, batches: int, warm_up_batches: int, warm_up_s: float) -> tuple[float, float]:
        """At least and at most, at the speed of the batches since the warm-up, which is far quicker."""
        seconds, stop = self._clock.seconds, self._plan.config.stop
        batch_s = (seconds - warm_up_s) / (batches - warm_up_batches)
        batches_left = (self._plan.batches or math.inf) - batches
        most = min((stop.seconds or math.inf) - seconds, batch_s * batches_left)
        return most if stop.episode_return is stop.eval_return is None else 0.0, most

    async def _handle_command(self, command: Command) -> None:
        match command:
            case "pause":
                await self.pause()
            case "resume":
                self.resume()
            case "checkpoint":
                await self.checkpointer.try_to_save()
            case "stop":
                self.stop("stopped")

    async def _stop_at_time_limit(self) -> None:
        if (limit := self._plan.config.stop.seconds) is not None:
            while (left := limit - self._clock.seconds) > 0:
                await anyio.sleep(max(left, _SHORTEST_SLEEP_S))
            self.stop("seconds")

    async def _report_regularly(self) -> None:
        while True:
            await anyio.sleep(_REPORT_S)
            if self._reporter.has_updated and self._run.stop_reason is None:
                self._run.emit(self._reporter.progress())
