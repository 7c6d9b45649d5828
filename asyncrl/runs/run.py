"""The parts of a run that exist before its first env is built."""

from functools import partial

import anyio
from msgspec.structs import replace

from asyncrl.actors.channel import Stopwatch
from asyncrl.actors.thread import run_in_thread
from asyncrl.callbacks import Hooks
from asyncrl.config import Config
from asyncrl.envs.fault_reports import fatal
from asyncrl.envs.hosts.launcher import Launchers
from asyncrl.errors import EnvError
from asyncrl.evaluation.evaluator import Evaluator
from asyncrl.events import EvaluationResult, Event, StopReason, Summary
from asyncrl.runs.checkpoints.files import StoredRun
from asyncrl.runs.checkpoints.resuming import History
from asyncrl.runs.episode_stats import Counts, EpisodeStats
from asyncrl.runs.event_bus import EventBus
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.plan import RunPlan, plan_run
from asyncrl.runs.runner_group import RunnerGroup
from asyncrl.seeding import Stream, derive_seed


class Run:
    """The runners, the evaluator and the counters. `Training` adds all that depends on the env's spaces."""

    def __init__(
        self,
        config: Config,
        launchers: Launchers,
        folder: RunFolder,
        history: History,
        bus: EventBus,
    ) -> None:
        self._config = config = replace(config, stop=config.stop.resolved())
        self.launchers = launchers
        self.folder = folder
        self.history = history
        self._bus = bus
        self.stop_reason: StopReason | None = None
        self.learning_scope = anyio.CancelScope()
        """Around the runners and the learner."""
        self.scope = anyio.CancelScope()
        """Around the final evaluation too."""

        stored = history.latest
        self.hooks = Hooks(config.callbacks)
        self.counters = RunCounters(config, stored)
        self.stats = EpisodeStats(stored.counts if stored else Counts())
        seed = self.counters.seed
        self.runner_group = RunnerGroup(config, launchers, seed, self.stats, self.hooks, self.emit)
        self.runner_group.curriculum.restore(stored.env_values if stored else {})
        self.evaluator = Evaluator(config, launchers.evaluation, seed, self.hooks, self.emit)

    @property
    def env_steps(self) -> int:
        return self.counters.env_steps(self.runner_group.rate_limiter.env_steps)

    def emit(self, event: Event) -> None:
        self.stats.count(event)
        self._bus.emit(event)

    async def plan(self) -> RunPlan:
        """Wait until the runners have built an env, and resolve the config for it."""
        spec = await self.runner_group.spec.get()
        atari = self.launchers.training.factory.is_atari
        traits = self.runner_group.traits
        return await run_in_thread(partial(plan_run, self._config, spec, traits, self.history, atari=atari))

    def check_envs_have_stepped(self) -> None:
        """Raises `EnvError` if not: `stop.seconds` may run out before the envs could be given up on."""
        failed_steps = 0
        if self._config.faults.interrupted_episodes == "terminate":
            failed_steps = self.stats.lost_in_launch
        if self.runner_group.rate_limiter.env_steps <= failed_steps:
            reason = f"no env completed a step within stop.seconds = {self._config.stop.seconds:g}"
            raise EnvError(reason) if self.stats.last_fault is None else fatal(reason, self.stats.last_fault)

    def summary(self, reason: StopReason, updates: int, evaluation: EvaluationResult | None) -> Summary:
        return Summary(
            stop_reason=reason,
            env_steps=self.env_steps,
            updates=updates,
            seconds=self.counters.seconds,
            episode_return=self.stats.counts.episode_return,
            eval_return=evaluation.return_mean if evaluation else None,
            eval_crash_rate=evaluation.crash_rate if evaluation else None,
            fault_rate=self.stats.counts.fault_rate,
            env_restarts=self.stats.counts.env_restarts,
            run_dir=str(self.folder.path),
        )


class RunCounters:
    """Steps, updates and seconds, which continue from those of a resumed run."""

    def __init__(self, config: Config, resumed: StoredRun | None) -> None:
        self.clock = Stopwatch()
        """The time spent training in this launch."""
        self.resumes = resumed.resumes + 1 if resumed else 0
        self.seed = derive_seed(config.seed, Stream.RESUME, self.resumes) if resumed else config.seed
        """The root of this launch's envs and actions, so that they repeat none from before."""
        self.earlier_steps = resumed.env_steps if resumed else 0
        """Those trained on. Any that were still on their way to the learner are taken again."""
        self._reported_steps = resumed.reported_steps if resumed else 0
        self.earlier_updates = resumed.updates if resumed else 0
        self._earlier_s = resumed.seconds if resumed else 0.0

    @property
    def seconds(self) -> float:
        return self._earlier_s + self.clock.seconds

    def env_steps(self, recorded: int) -> int:
        """The count that is reported, given the steps of this launch. A resume never makes it fall."""
        return max(self._reported_steps, self.earlier_steps + recorded)
