"""The evaluator: a runner with envs of its own, which plays one round at a time under a deadline."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import Literal

import anyio
from msgspec.structs import replace

from asyncrl.actors.supervisor import supervise
from asyncrl.callbacks import Hooks
from asyncrl.config import Config
from asyncrl.envs.hosts.launcher import Launcher
from asyncrl.envs.identities import EnvIdentities
from asyncrl.envs.pool import open_pool
from asyncrl.episodes.episode import EvaluationRank, mean_metrics
from asyncrl.errors import ConfigError, FormatError, TrainingError
from asyncrl.evaluation.round import EvaluationObservers, EvaluationRound
from asyncrl.events import EnvRestart, EvaluationResult, EvaluationStart, Event, RunnerRestart
from asyncrl.live import SlotStatus
from asyncrl.policies.weights import PolicyKey, PolicyWeights, Weights
from asyncrl.runners.factory import open_pool_runner
from asyncrl.runners.runner import Runner

_RUNNER_ATTEMPTS = 3
_SETTLE_S = 1.0
_ADVICE = (
    "Raise evaluation.timeout_s, count steps instead (evaluation.duration_unit), "
    "set max_episode_steps in evaluation.env_config, or add envs (evaluation.num_envs)."
)


@dataclass
class _Job:
    policies: PolicyWeights
    env_steps: int
    round: EvaluationRound
    result: "asyncio.Future[EvaluationResult]"
    started: float


class Evaluator:
    """Its envs are built for the first evaluation and kept, unless one fails or times out."""

    def __init__(
        self,
        config: Config,
        launcher: Launcher,
        seed: int,
        hooks: Hooks,
        emit: Callable[[Event], None],
    ) -> None:
        """`seed` is for the envs' own streams. The episodes' seeds follow from `config.seed` alone."""
        self.observers = EvaluationObservers()
        self.hooks = hooks
        self.opponents: dict[PolicyKey, Weights] = {}
        self._config = config.for_evaluation()
        self._launcher, self._emit = launcher, emit
        self._envs = EnvIdentities.for_evaluation(self._config.runners.num_envs, config.runners, seed)
        self._job: _Job | None = None
        self._has_job = asyncio.Event()
        self._lock = asyncio.Lock()
        self._deadline = anyio.CancelScope()
        self._runner: Runner | None = None
        self._rounds = self._env_restarts = self._runner_restarts = 0

    @property
    def busy(self) -> bool:
        return self._lock.locked()

    def slots(self) -> list[SlotStatus]:
        return self._runner.pool.slots() if self._runner else []

    async def evaluate(
        self, policies: PolicyWeights, env_steps: int
    ) -> tuple[EvaluationResult, EvaluationRank | None]:
        """Wait for earlier evaluations, then for the result and, if it is complete with a return, its rank.

        Cancelling ends the round. Raises `ConfigError` if the evaluation env cannot be used. A fault
        only gives a failed result.
        """
        async with self._lock:
            future: asyncio.Future[EvaluationResult] = asyncio.get_running_loop().create_future()
            round_ = EvaluationRound(self._config)
            start = EvaluationStart(env_steps=env_steps, timeout_s=self._config.evaluation.timeout_s)
            self._emit(start)
            await self.hooks.fire("on_evaluation_start", start)
            policies = replace(policies, weights=policies.weights | self.opponents)
            self._job = job = _Job(policies, env_steps, round_, future, time.monotonic())
            self._has_job.set()
            try:
                with anyio.move_on_after(self._config.evaluation.timeout_s):
                    result = await asyncio.shield(future)
                    is_ranked = result.status == "complete" and result.episodes
                    return result, round_.attempts.rank(round_.results) if is_ranked else None
                result = self._result(job, "timeout", self._timeout_text(round_))
                self._deadline.cancel()  # the envs may be hung, so they go too
                return result, None
            finally:
                self._job = None
                round_.cancelled = True
                if self._runner is not None:
                    self._runner.wake()

    async def serve(self) -> None:
        """Runs until it is cancelled."""
        while True:
            await self._next_job()
            with anyio.CancelScope() as self._deadline:
                try:
                    await supervise(
                        self._play_rounds,
                        progress=lambda: self._rounds,
                        on_restart=self._on_restart,
                        attempts=_RUNNER_ATTEMPTS,
                    )
                except Exception as error:
                    if self._job is not None and not self._job.result.done():
                        self._fail(self._job, error)
            self._envs.renew_all(after_failure=False)

    async def _next_job(self) -> _Job:
        while self._job is None or self._job.result.done():
            self._has_job.clear()
            await self._has_job.wait()
        return self._job

    async def _play_rounds(self) -> None:
        job = await self._next_job()
        async with (
            open_pool(self._config, self._envs, self._launcher, self._on_event) as pool,
            open_pool_runner(self._config, self._envs, pool, job.policies, self.hooks) as runner,
        ):
            self._runner = runner
            try:
                while job := await self._next_job():
                    await runner.load(job.policies)
                    await job.round.play(runner, self.observers)
                    self._rounds += 1
                    if job.round.complete:
                        job.result.set_result(self._result(job, "complete"))
                    else:  # it was cancelled, and a call that hangs must not hold up the next
                        with anyio.move_on_after(_SETTLE_S) as settling:
                            await runner.abandon_all()
                        if settling.cancelled_caught:
                            return
            finally:
                self._runner = None

    def _fail(self, job: _Job, error: Exception) -> None:
        is_fatal = isinstance(error, ConfigError | FormatError | TrainingError)
        if is_fatal or not self._config.faults.restart_envs:
            job.result.set_exception(error)
        else:
            job.result.set_result(self._result(job, "failed", f"evaluation failed: {error}"))

    def _on_restart(self, error: Exception) -> None:
        self._envs.renew_all()
        self._runner_restarts += 1
        self._emit(RunnerRestart.after(error, worker_index=1, in_evaluation=True))

    def _on_event(self, event: Event) -> None:
        self._env_restarts += isinstance(event, EnvRestart)
        self._emit(event)

    def _timeout_text(self, round_: EvaluationRound) -> str:
        finished = len(round_.results)
        counts = f"{finished} finished, {round_.unfinished} unfinished and {round_.crashed} crashed"
        limit_s = self._config.evaluation.timeout_s
        return f"evaluation passed its limit of {limit_s:g} s, with these episodes: {counts}. {_ADVICE}"

    def _result(
        self, job: _Job, status: Literal["complete", "timeout", "failed"], problem: str | None = None
    ) -> EvaluationResult:
        round_ = job.round
        by_number = round_.results
        results = list(by_number.values())
        returns = [result.episode_return for result in results]
        return EvaluationResult(
            env_steps=job.env_steps,
            status=status,
            episodes=len(results),
            unfinished_episodes=round_.unfinished,
            crashed_episodes=round_.crashed,
            crash_rate=round_.attempts.crash_rate(list(by_number)),
            scored_crashes=sum(round_.attempts.is_crash(*item) for item in by_number.items()),
            steps=round_.steps,
            return_mean=fmean(returns) if results else None,
            return_std=pstdev(returns) if results else None,
            length_mean=fmean(result.length for result in results) if results else None,
            reward_per_step=round_.reward / round_.steps if round_.steps else None,
            metrics=mean_metrics(results),
            seconds=time.monotonic() - job.started,
            healthy_runners=int(self._runner is not None),
            runner_restarts=self._runner_restarts,
            healthy_envs=self._runner.pool.healthy if self._runner else 0,
            env_restarts=self._env_restarts,
            problem=problem,
        )
