"""Evaluation as part of a training run: when it happens, and what follows from a result."""

from collections.abc import Awaitable, Callable

import anyio
from anyio.abc import TaskGroup
from msgspec import Struct
from msgspec.structs import replace

from asyncrl.config import Config
from asyncrl.episodes.score import Standing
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
        on_best: Callable[[LearnerState, Standing], Awaitable[None]],
        on_target: Callable[[], None],
    ) -> None:
        self.evaluator = evaluator
        self.last: EvaluationResult | None = None
        """The latest that was complete."""
        self.best: Standing | None = None
        self.may_replace_best = True
        self._target, self._emit = config.stop.eval_return, emit
        self._on_best, self._on_target = on_best, on_target
        self._reviewed: int | None = None
        self._background: _Background | None = None

    @property
    def busy(self) -> bool:
        return self._background is not None or self.evaluator.busy

    async def review(self, state: LearnerState) -> EvaluationResult:
        result, standing = await self.evaluator.evaluate(state.lineup, state.env_steps)
        self._reviewed = state.lineup.version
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
        self._background = background = _Background(state.lineup.version, anyio.CancelScope(), anyio.Event())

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
            if background.version != state.lineup.version:
                background.scope.cancel()
            await background.done.wait()
        if self._reviewed != state.lineup.version:
            await self.review(state)
