"""Evaluation as part of a training run: when it happens, and what follows from a result."""

from collections.abc import Awaitable, Callable

import anyio
from anyio.abc import TaskGroup
from msgspec import Struct
from msgspec.structs import replace

from asyncrl.config import Config
from asyncrl.evaluation.evaluator import Evaluator
from asyncrl.events import EvaluationResult, Event, RunWarning
from asyncrl.learner.learner import LearnerState


class _Background(Struct):
    version: int
    scope: anyio.CancelScope
    done: anyio.Event


class Reviews:
    def __init__(
        self,
        config: Config,
        evaluator: Evaluator,
        emit: Callable[[Event], None],
        on_best: Callable[[LearnerState, float], Awaitable[None]],
        on_target: Callable[[], None],
    ) -> None:
        self.evaluator = evaluator
        self.last_return: float | None = None
        self.best_return: float | None = None
        self._target, self._emit = config.stop.eval_return, emit
        self._on_best, self._on_target = on_best, on_target
        self._reviewed: int | None = None
        self._background: _Background | None = None

    @property
    def busy(self) -> bool:
        return self._background is not None or self.evaluator.busy

    async def review(self, state: LearnerState) -> EvaluationResult:
        result = await self.evaluator.evaluate(state.lineup, state.env_steps)
        self._reviewed = state.lineup.version
        score = result.return_mean if result.status == "complete" else None
        if score is not None:
            self.last_return = score
            # On a tie the later policy wins: a return at its ceiling hides that it has grown more robust.
            if self.best_return is None or score >= self.best_return:
                self.best_return, result = score, replace(result, best=True)
        self._emit(result)
        if result.problem:
            self._emit(RunWarning(message=result.problem))
        if self._target is not None and score is not None and score >= self._target:
            self._on_target()
        if result.best and score is not None:
            await self._on_best(state, score)
        await self.evaluator.hooks.fire("on_evaluation_end", result)
        return result

    def start(
        self, group: TaskGroup, state: LearnerState, on_done: Callable[[EvaluationResult], None]
    ) -> None:
        """Review in the background."""
        self._background = background = _Background(state.lineup.version, anyio.CancelScope(), anyio.Event())

        async def review() -> None:
            try:
                with background.scope:
                    on_done(await self.review(state))
            finally:
                self._background = None
                background.done.set()

        group.start_soon(review)

    async def conclude(self, state: LearnerState) -> None:
        """Review the final weights, unless that is done. A review of older ones gives way."""
        if background := self._background:
            if background.version != state.lineup.version:
                background.scope.cancel()
            await background.done.wait()
        if self._reviewed != state.lineup.version:
            await self.review(state)
