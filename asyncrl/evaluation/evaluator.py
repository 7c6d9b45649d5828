"""The evaluator: a runner with envs of its own, which plays one match at a time under a deadline."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import Literal

import anyio
import torch
from msgspec.structs import replace

from asyncrl.actors.supervisor import supervise
from asyncrl.callbacks import Hooks
from asyncrl.config import Config
from asyncrl.envs.hosts.launcher import Launcher
from asyncrl.envs.identities import EnvIdentities
from asyncrl.envs.pool import EnvPool, open_pool
from asyncrl.episodes.results import EvaluationRank, mean_metrics
from asyncrl.errors import ConfigError, FormatError, TrainingError
from asyncrl.evaluation.round import EvaluationObservers, EvaluationRound
from asyncrl.events import EnvRestart, EvaluationResult, EvaluationStart, Event, RunnerRestart
from asyncrl.live import SlotStatus
from asyncrl.policies.weights import PolicyWeights, Weights
from asyncrl.runners.runner import open_runner

_ATTEMPTS = 3
_SETTLE_S = 1.0
_ADVICE = (
    "Raise evaluation.timeout_s, count steps instead (evaluation.duration_unit), "
    "set max_episode_steps in evaluation.env_config, or add envs (evaluation.num_envs)."
)


@dataclass
class _Job:
    policies: PolicyWeights
    env_steps: int
    match: EvaluationRound
    result: "asyncio.Future[EvaluationResult]"
    began: float


class Evaluator:
    """Its envs are built for the first evaluation and kept, unless one fails or times out."""

    def __init__(
        self,
        config: Config,
        launcher: Launcher,
        device: torch.device,
        seed: int,
        hooks: Hooks,
        emit: Callable[[Event], None],
    ) -> None:
        """`seed` is for the envs' own streams. The episodes' seeds follow from `config.seed` alone."""
        self.audience, self.hooks = EvaluationObservers(), hooks
        self.opponents: dict[str, Weights] = {}
        self._config, self._launcher = config.for_evaluation(), launcher
        self._device, self._emit = device, emit
        self._roster = EnvIdentities.for_evaluation(self._config.runners.num_envs, config.runners, seed)
        self._job: _Job | None = None
        self._asked, self._turn = asyncio.Event(), asyncio.Lock()
        self._deadline = anyio.CancelScope()
        self._pool: EnvPool | None = None
        self._matches = self._env_restarts = self._runner_restarts = 0

    @property
    def busy(self) -> bool:
        return self._turn.locked()

    def slots(self) -> list[SlotStatus]:
        return self._pool.slots() if self._pool else []

    async def evaluate(
        self, policies: PolicyWeights, env_steps: int
    ) -> tuple[EvaluationResult, EvaluationRank | None]:
        """Wait for a turn, then for the result and, if it has a return and is complete, its rank.

        Cancelling calls the match off. Raises `ConfigError` if the evaluation env cannot be used. A fault
        only gives a failed result.
        """
        async with self._turn:
            future: asyncio.Future[EvaluationResult] = asyncio.get_running_loop().create_future()
            match = EvaluationRound(self._config)
            start = EvaluationStart(env_steps=env_steps, timeout_s=self._config.evaluation.timeout_s)
            self._emit(start)
            await self.hooks.fire("on_evaluation_start", start)
            policies = replace(policies, weights=policies.weights | self.opponents)
            self._job = job = _Job(policies, env_steps, match, future, time.monotonic())
            self._asked.set()
            try:
                with anyio.move_on_after(self._config.evaluation.timeout_s):
                    result = await asyncio.shield(future)
                    is_ranked = result.status == "complete" and result.episodes
                    return result, match.results.standing(match.scores) if is_ranked else None
                result = self._result(job, "timeout", self._timeout_text(match))
                self._deadline.cancel()  # the envs may be hung, so they go too
                return result, None
            finally:
                self._job, match.called_off = None, True
                if self._pool is not None:
                    self._pool.wake.set()

    async def serve(self) -> None:
        """Runs until it is cancelled."""
        while True:
            await self._next_job()
            with anyio.CancelScope() as self._deadline:
                try:
                    await supervise(
                        self._play_matches,
                        progress=lambda: self._matches,
                        on_restart=self._on_restart,
                        attempts=_ATTEMPTS,
                    )
                except Exception as error:
                    if self._job is not None and not self._job.result.done():
                        self._fail(self._job, error)
            self._roster.renew_all(after_failure=False)

    async def _next_job(self) -> _Job:
        while self._job is None or self._job.result.done():
            self._asked.clear()
            await self._asked.wait()
        return self._job

    async def _play_matches(self) -> None:
        job, config = await self._next_job(), self._config
        async with (
            open_pool(config, self._roster, self._launcher, self._count) as pool,
            open_runner(config, self._roster, pool, job.policies, self._device, self.hooks) as runner,
        ):
            self._pool = pool
            try:
                while job := await self._next_job():
                    await runner.load(job.policies)
                    await job.match.play(runner, self.audience)
                    self._matches += 1
                    if job.match.complete:
                        job.result.set_result(self._result(job, "complete"))
                    else:  # it was called off, and a call that hangs must not hold up the next
                        with anyio.move_on_after(_SETTLE_S) as settling:
                            await runner.start_afresh()
                        if settling.cancelled_caught:
                            return
            finally:
                self._pool = None

    def _fail(self, job: _Job, error: Exception) -> None:
        if (
            isinstance(error, ConfigError | FormatError | TrainingError)
            or not self._config.faults.restart_envs
        ):
            job.result.set_exception(error)
        else:
            job.result.set_result(self._result(job, "failed", f"evaluation failed: {error}"))

    def _on_restart(self, error: Exception) -> None:
        self._roster.renew_all()
        self._runner_restarts += 1
        self._emit(RunnerRestart.after(error, worker_index=1, in_evaluation=True))

    def _count(self, event: Event) -> None:
        self._env_restarts += isinstance(event, EnvRestart)
        self._emit(event)

    def _timeout_text(self, match: EvaluationRound) -> str:
        counts = f"{len(match.scores)} finished, {match.unfinished} unfinished and {match.crashed} crashed"
        limit_s = self._config.evaluation.timeout_s
        return f"evaluation passed its limit of {limit_s:g} s, with these episodes: {counts}. {_ADVICE}"

    def _result(
        self, job: _Job, status: Literal["complete", "timeout", "failed"], problem: str | None = None
    ) -> EvaluationResult:
        match, by_number = job.match, job.match.scores
        scores = list(by_number.values())
        returns = [score.episode_return for score in scores]
        return EvaluationResult(
            env_steps=job.env_steps,
            status=status,
            episodes=len(scores),
            unfinished_episodes=match.unfinished,
            crashed_episodes=match.crashed,
            crash_rate=match.results.crash_rate(list(by_number)),
            scored_crashes=sum(match.results.is_crash(*item) for item in by_number.items()),
            steps=match.steps,
            return_mean=fmean(returns) if scores else None,
            return_std=pstdev(returns) if scores else None,
            length_mean=fmean(score.length for score in scores) if scores else None,
            reward_per_step=match.reward / match.steps if match.steps else None,
            metrics=mean_metrics(scores),
            seconds=time.monotonic() - job.began,
            healthy_runners=int(self._pool is not None),
            runner_restarts=self._runner_restarts,
            healthy_envs=self._pool.healthy if self._pool else 0,
            env_restarts=self._env_restarts,
            problem=problem,
        )
