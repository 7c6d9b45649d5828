"""Evaluation as part of a training run: when it happens, and what follows from a result."""

from collections.abc import Awaitable, Callable

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from asyncrl.episodes.episode import EvaluationRank
from asyncrl.events import EvaluationResult, RunWarning
from asyncrl.learner import LearnerState
from asyncrl.runs.plan import RunPlan
from asyncrl.runs.run import Run

_SHARE_OF_TIME = 0.05
_FREE_COST_S = 0.3
"""Evaluation time that is not counted, so that a short run gets early results too."""
_SHORTEST_GAP_S = 1.0
_LEAST_COST = 0.1
"""Of an evaluation's time. Even one that slows nothing should not keep its envs busy for ever."""


class EvaluationScheduler:
    """Starts evaluations beside the training, and keeps track of the best result."""

    def __init__(
        self,
        run: Run,
        plan: RunPlan,
        on_best: Callable[[LearnerState, EvaluationRank], Awaitable[None]],
        on_target: Callable[[], None],
    ) -> None:
        self.last: EvaluationResult | None = None
        """The latest that was complete."""
        self._run = run
        self._config = plan.config
        self._on_best = on_best
        self._on_target = on_target
        self._timer = EvaluationTimer(plan.config.evaluation.interval_steps, run.counters.earlier_steps)
        # Returns of another task must not be compared with this one's.
        self._best = None if plan.trains_new_task else run.history.best
        self._may_replace_best = plan.trains or not plan.changes.of_task
        self._evaluated_version: int | None = None
        self._background: _BackgroundEvaluation | None = None
        run.evaluator.opponents = plan.opponents

    async def evaluate(self, state: LearnerState) -> EvaluationResult:
        result, rank = await self._run.evaluator.evaluate(state.policies, state.env_steps)
        self._evaluated_version = state.policies.version
        if rank is not None:
            self.last = result
            # On a tie the later policy wins: a return at its ceiling hides that it has grown more robust.
            if self._may_replace_best and (self._best is None or rank.is_at_least(self._best)):
                self._best = rank
                result = replace(result, best=True)
        self._run.emit(result)
        if result.problem:
            self._run.emit(RunWarning(message=result.problem))
        target = self._config.stop.eval_return
        if rank is not None and target is not None and rank.mean >= target:
            self._on_target()
        if rank is not None and result.best:
            await self._on_best(state, rank)
        await self._run.hooks.fire("on_evaluation_end", result)
        return result

    def start_if_due(self, group: TaskGroup, state: LearnerState) -> None:
        """Call this after each update. The evaluation runs in `group`."""
        runners, clock = self._run.runner_group, self._run.counters.clock
        is_due = self._timer.due(state.env_steps, clock.seconds)
        if not is_due or self._background is not None or self._run.evaluator.busy:
            return
        if not self._config.evaluation.parallel:
            runners.gate.hold("evaluation")
        self._timer.begin(runners.rate_limiter.env_steps, clock.seconds)
        self._background = background = _BackgroundEvaluation(state.policies.version)

        async def evaluate() -> None:
            try:
                with background.scope:
                    await self.evaluate(state)
                    self._timer.end(runners.rate_limiter.env_steps, clock.seconds)
                    runners.gate.release("evaluation")
            finally:
                self._background = None
                background.done.set()

        group.start_soon(evaluate)

    async def evaluate_final(self, state: LearnerState) -> None:
        """Evaluate the final weights, unless that is done. An evaluation of older ones is cancelled."""
        if background := self._background:
            if background.version != state.policies.version:
                background.scope.cancel()
            await background.done.wait()
        if self._evaluated_version != state.policies.version:
            await self.evaluate(state)


class _BackgroundEvaluation:
    def __init__(self, version: int) -> None:
        self.version = version
        self.scope = anyio.CancelScope()
        self.done = anyio.Event()


class EvaluationTimer:
    """By steps if an interval is given. Otherwise evaluations cost the training a twentieth of its time.

    Early on they come more often than that allows: whenever the run's age has doubled.
    """

    def __init__(self, interval_steps: int | None, env_steps: int) -> None:
        self._interval = interval_steps
        self._env_steps = env_steps
        self._began_steps, self._began_s = 0, 0.0
        self._steps_during, self._seconds_during = 0, 0.0
        self._due_s = 0.0

    def due(self, env_steps: int, seconds: float) -> bool:
        """Ask once after each update. An evaluation that is due and not started is skipped."""
        if self._interval is None:
            return seconds >= self._due_s
        before, self._env_steps = self._env_steps, env_steps
        return self._interval > 0 and env_steps // self._interval > before // self._interval

    def begin(self, steps: int, seconds: float) -> None:
        """An evaluation begins, after so many training steps and seconds of this launch."""
        self._began_steps, self._began_s = steps, seconds

    def end(self, steps: int, seconds: float) -> None:
        """Its cost is the time that training would need to make up for the steps that it lost meanwhile."""
        self._steps_during += steps - self._began_steps
        self._seconds_during += seconds - self._began_s
        seconds_per_step = (seconds - self._seconds_during) / max(1, steps - self._steps_during)
        lost_s = self._seconds_during - self._steps_during * seconds_per_step
        cost_s = max(lost_s, _LEAST_COST * self._seconds_during)
        affordable_s = (cost_s - _FREE_COST_S) / _SHARE_OF_TIME
        self._due_s = max(seconds + _SHORTEST_GAP_S, min(affordable_s, 2 * seconds))
