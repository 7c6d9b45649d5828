"""Builds a run's start and progress events, and its status, from its counters."""

import os
import socket

import psutil
from msgspec.structs import asdict

from asyncrl.config import Config
from asyncrl.config.serialization import name_of
from asyncrl.episodes.results import mean_metrics
from asyncrl.events import Progress, RunStart, Update
from asyncrl.learner import Learner
from asyncrl.live import SlotStatus, Stage, Status
from asyncrl.runs.run import Run
from asyncrl.runs.usage import UsageMeter

_SHORTEST_SPAN_S = 0.5


class ProgressReporter:
    def __init__(self, run: Run, learner: Learner) -> None:
        self.meter = UsageMeter(run.device)
        self._run = run
        self._learner = learner
        self._earlier = self._previous = run.counters.seconds, run.counters.env_steps(0)
        self._slots: dict[int, SlotStatus] = {}

    @property
    def has_updated(self) -> bool:
        return self._learner.state.updates > self._run.counters.earlier_updates

    def run_start(self, config: Config) -> RunStart:
        return RunStart(
            env=name_of(config.env),
            algorithm=name_of(config.algorithm.name).rpartition(":")[2],
            device=str(self._run.device),
            parameters=self._learner.parameter_count,
            encoders=self._learner.encoders(),
            env_steps=self._run.counters.earlier_steps,
            seconds=self._run.counters.seconds,
            run_dir=str(self._run.folder.path),
            stop={key: limit for key, limit in asdict(config.stop).items() if limit is not None},
            num_envs=0 if config.algorithm.plays_back else config.runners.num_envs,
            env_mode=self._run.launchers.training.mode,
            placement=config.runners.placement,
            max_policy_lag=config.algorithm.max_policy_lag,
            host=socket.gethostname(),
            pid=os.getpid(),
            process_start=psutil.Process().create_time(),
        )

    def update(self) -> Update:
        state, counts = self._learner.state, self._run.stats.counts
        return Update(
            state.env_steps, state.updates, counts.episodes, counts.episode_return, self._learner.metrics
        )

    def progress(self, *, final: bool = False) -> Progress:
        runner_group, learner, counts = self._run.runner_group, self._learner, self._run.stats.counts
        seconds, env_steps = now = self._run.counters.seconds, self._run.env_steps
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
            healthy_envs=sum(runner.healthy for runner in runner_group.runners),
            healthy_runners=len(runner_group.runners),
            runner_restarts=counts.runner_restarts,
            policy_lag=learner.policy_lag,
            late_steps=learner.late_steps,
            paced_s=runner_group.rate_limiter.held_back.seconds,
            acting_s=runner_group.acting_s,
            learning_s=learner.busy.seconds,
            queue=runner_group.queue.statistics(),
            system=self.meter.latest,
            metrics=learner.metrics | mean_metrics(counts.recent) | self._run.hooks.logged,
            paused=runner_group.paused,
            final=final,
        )

    def status(self) -> Status:
        """The slots of a runner that is restarting are down. Once the run stops, they stay as they were."""
        run = self._run
        stage: Stage = "finishing"
        if run.stop_reason is None:
            stage = "paused" if run.runner_group.paused else "training" if self.has_updated else "starting"
            for slot in self._slots.values():
                slot.state, slot.phase, slot.busy_s = "down", None, 0.0
        self._slots |= {
            slot.env_index: slot for runner in run.runner_group.runners for slot in runner.slots()
        }
        training = [run.stats.with_history(slot) for slot in self._slots.values()]
        run.stats.update_awaited(training)
        evaluation = [run.stats.with_history(slot) for slot in run.evaluator.slots()]
        return Status(stage=stage, env_steps=run.env_steps, slots=training + evaluation)
