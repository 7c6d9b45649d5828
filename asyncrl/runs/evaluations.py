"""Evaluation as part of a training run: when it happens, and what follows from a result."""

from collections.abc import Awaitable, Callable

import anyio
from anyio.abc import TaskGroup
from msgspec import Struct
from msgspec.structs import replace

from asyncrl.config import Config
from asyncrl.episodes.results import EvaluationRank
from asyncrl.evaluation.evaluator import Evaluator
from asyncrl.events import EvaluationResult, Event, RunWarning
from asyncrl.learner import LearnerState

_SHARE_OF_TIME = 0.05
_HEAD_START_S = 0.3
"""Training time that is granted at once, so that a short run gets early results too."""
_SHORTEST_GAP_S = 1.0
_LEAST_COST = 0.1
"""Of an evaluation's time. Even one that slows nothing should not keep its envs busy for ever."""


class EvaluationTimer:
    """By steps if an interval is given. Otherwise evaluations cost the training a twentieth of its time.

    Early on they come more often than that allows: whenever the run's age has doubled.
    """

    def __init__(self, interval_steps: int | None, env_steps: int) -> None:
        self._interval, self._env_steps = interval_steps, env_steps
        self._began = 0, 0.0
        self._steps_during, self._seconds_during = 0, 0.0
        self._due_s = 0.0

    def due(self, env_steps: int, seconds: float) -> bool:
        """Ask once after each update. A turn that is not taken is skipped, not owed."""
        if self._interval is None:
            return seconds >= self._due_s
        before, self._env_steps = self._env_steps, env_steps
        return self._interval > 0 and env_steps // self._interval > before // self._interval

    def begin(self, steps: int, seconds: float) -> None:
        """An evaluation begins, after so many training steps and seconds of this launch."""
        self._began = steps, seconds

    def end(self, steps: int, seconds: float) -> None:
        """Its cost is the time that training would need to make up for the steps that it lost meanwhile."""
        self._steps_during += steps - self._began[0]
        self._seconds_during += seconds - self._began[1]
        seconds_a_step = (seconds - self._seconds_during) / max(1, steps - self._steps_during)
        lost_s = self._seconds_during - self._steps_during * seconds_a_step
        cost_s = max(lost_s, _LEAST_COST * self._seconds_during)
        paid_off_s = (cost_s - _HEAD_START_S) / _SHARE_OF_TIME
        self._due_s = max(seconds + _SHORTEST_GAP_S, min(paid_off_s, 2 * seconds))


class _Background(Struct):
    version: int
    scope: anyio.CancelScope
    done: anyio.Event


class EvaluationScheduler:
    def __init__(
        self,
        config: Config,
        evaluator: Evaluator,
        emit: Callable[[Event], None],
        on_best: Callable[[LearnerState, EvaluationRank], Awaitable[None]],
        on_target: Callable[[], None],
    ) -> None:
        self.evaluator = evaluator
        self.last: EvaluationResult | None = None
        """The latest that was complete."""
        self.best: EvaluationRank | None = None
        self.may_replace_best = True
        self._target, self._emit = config.stop.eval_return, emit
        self._on_best, self._on_target = on_best, on_target
        self._reviewed: int | None = None
        self._background: _Background | None = None

    @property
    def busy(self) -> bool:
        return self._background is not None or self.evaluator.busy

    async def review(self, state: LearnerState) -> EvaluationResult:
        result, standing = await self.evaluator.evaluate(state.policies, state.env_steps)
        self._reviewed = state.policies.version
        if standing is not None:
            self.last = result
            # On a tie the later policy wins: a return at its ceiling hides that it has grown more robust.
            if self.may_replace_best and (self.best is None or standing.matches(self.best)):
                self.best, result = standing, replace(result, best=True)
        self._emit(result)
        if result.problem:
            self._emit(RunWarning(message=result.problem))
        meets_target = self._target is not None and standing is not None and standing.mean >= self._target
        if meets_target:
            self._on_target()
        if result.best and standing is not None:
            await self._on_best(state, standing)
        await self.evaluator.hooks.fire("on_evaluation_end", result)
        return result

    def start(self, group: TaskGroup, state: LearnerState, on_done: Callable[[], None]) -> None:
        """Review in the background."""
        self._background = background = _Background(
            state.policies.version, anyio.CancelScope(), anyio.Event()
        )

        async def review() -> None:
            try:
                with background.scope:
                    await self.review(state)
                    on_done()
            finally:
                self._background = None
                background.done.set()

        group.start_soon(review)

    async def conclude(self, state: LearnerState) -> None:
        """Review the final weights, unless that is done. A review of older ones gives way."""
        if background := self._background:
            if background.version != state.policies.version:
                background.scope.cancel()
            await background.done.wait()
        if self._reviewed != state.policies.version:
            await self.review(state)
