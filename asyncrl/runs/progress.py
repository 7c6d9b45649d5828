"""What a run says of itself: its start, its progress and its status."""

import os
import socket

import psutil
from msgspec.structs import asdict

from asyncrl.actors.channel import Stopwatch
from asyncrl.config import Config
from asyncrl.config.serialization import name_of
from asyncrl.episodes.results import mean_metrics
from asyncrl.evaluation.evaluator import Evaluator
from asyncrl.events import Progress, RunStart, Update
from asyncrl.learner import Learner
from asyncrl.live import SlotStatus, Stage, Status
from asyncrl.runs.checkpoints.files import StoredRun
from asyncrl.runs.episode_stats import EpisodeStats
from asyncrl.runs.runner_group import RunnerGroup
from asyncrl.runs.usage import UsageMeter
from asyncrl.seeding import Stream, derive_seed

_SHORTEST_SPAN_S = 0.5


class RunCounters:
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


class ProgressReporter:
    """Reads a run's counters."""

    def __init__(
        self,
        runner_group: RunnerGroup,
        learner: Learner,
        evaluator: Evaluator,
        stats: EpisodeStats,
        counters: RunCounters,
        meter: UsageMeter,
    ) -> None:
        self._runner_group, self._learner, self._evaluator = runner_group, learner, evaluator
        self._stats, self._counters, self._meter = stats, counters, meter
        self._earlier = self._previous = counters.seconds, counters.env_steps(0)
        self._slots: dict[int, SlotStatus] = {}

    @property
    def has_updated(self) -> bool:
        return self._learner.state.updates > self._counters.earlier_updates

    def start(self, config: Config, *, device: str, env_mode: str, run_dir: str) -> RunStart:
        return RunStart(
            env=name_of(config.env),
            algorithm=name_of(config.algorithm.name).rpartition(":")[2],
            device=device,
            parameters=self._learner.parameter_count,
            encoders=self._learner.encoders(),
            env_steps=self._counters.earlier_steps,
            seconds=self._counters.seconds,
            run_dir=run_dir,
            stop={key: limit for key, limit in asdict(config.stop).items() if limit is not None},
            num_envs=0 if config.algorithm.plays_back else config.runners.num_envs,
            env_mode=env_mode,
            placement=config.runners.placement,
            max_policy_lag=config.algorithm.max_policy_lag,
            host=socket.gethostname(),
            pid=os.getpid(),
            process_start=psutil.Process().create_time(),
        )

    def update(self) -> Update:
        state, counts = self._learner.state, self._stats.counts
        return Update(
            state.env_steps, state.updates, counts.episodes, counts.episode_return, self._learner.metrics
        )

    def progress(self, *, final: bool = False) -> Progress:
        runner_group, learner, counts = self._runner_group, self._learner, self._stats.counts
        seconds, env_steps = now = (
            self._counters.seconds,
            self._counters.env_steps(runner_group.rate_limiter.env_steps),
        )
        if seconds - self._previous[0] >= _SHORTEST_SPAN_S:  # a speed over a moment would be noise
            self._earlier, self._previous = self._previous, now
        then, steps_then = self._earlier
        return Progress(
            env_steps=env_steps,
            updates=learner.state.updates,
            seconds=seconds,
            steps_per_s=0.0 if runner_group.paused else (env_steps - steps_then) / max(seconds - then, 1e-9),
            episodes=counts.episodes,
            episode_return=counts.episode_return,
            episode_length=counts.episode_length,
            lost_episodes=counts.lost_episodes,
            fault_rate=counts.fault_rate,
            env_faults=counts.env_faults,
            env_timeouts=counts.env_timeouts,
            env_restarts=counts.env_restarts,
            healthy_envs=sum(station.healthy for station in runner_group.stations),
            healthy_runners=len(runner_group.stations),
            runner_restarts=counts.runner_restarts,
            policy_lag=learner.policy_lag,
            late_steps=learner.late_steps,
            paced_s=runner_group.rate_limiter.held_back.seconds,
            acting_s=runner_group.acting_s,
            learning_s=learner.busy.seconds,
            queue=runner_group.queue.statistics(),
            system=self._meter.latest,
            metrics=learner.metrics | mean_metrics(counts.recent) | runner_group.hooks.logged,
            paused=runner_group.paused,
            final=final,
        )

    def status(self, *, stopped: bool) -> Status:
        """The slots of a runner that is restarting are down. Once the run stops, they stay as they were."""
        if not stopped:
            for slot in self._slots.values():
                slot.state, slot.phase, slot.busy_s = "down", None, 0.0
        live = [slot for station in self._runner_group.stations for slot in station.slots()]
        self._slots |= {slot.env_index: slot for slot in live}
        training = [self._stats.with_history(slot) for slot in self._slots.values()]
        self._stats.review(training)
        stage: Stage = (
            "paused" if self._runner_group.paused else "training" if self.has_updated else "starting"
        )
        return Status(
            stage="finishing" if stopped else stage,
            env_steps=self._counters.env_steps(self._runner_group.rate_limiter.env_steps),
            slots=[*training, *map(self._stats.with_history, self._evaluator.slots())],
        )
