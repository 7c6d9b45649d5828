"""What a run says of itself: its start, its progress and its status."""

import os
import socket

import psutil
from msgspec.structs import asdict

from asyncrl.config import Config
from asyncrl.config.records import name_of
from asyncrl.episodes.score import mean_metrics
from asyncrl.evaluation.evaluator import Evaluator
from asyncrl.events import Progress, RunStart, Update
from asyncrl.learner.learner import Learner
from asyncrl.live import SlotStatus, Stage, Status
from asyncrl.runs.crew import Crew
from asyncrl.runs.odometer import Odometer
from asyncrl.runs.tally import Tally
from asyncrl.runs.usage import UsageMeter

_SHORTEST_SPAN_S = 0.5


class Gauge:
    """Reads a run's counters."""

    def __init__(
        self,
        crew: Crew,
        learner: Learner,
        evaluator: Evaluator,
        tally: Tally,
        odometer: Odometer,
        meter: UsageMeter,
    ) -> None:
        self._crew, self._learner, self._evaluator = crew, learner, evaluator
        self._tally, self._odometer, self._meter = tally, odometer, meter
        self._earlier = self._previous = odometer.seconds, odometer.env_steps(0)
        self._slots: dict[int, SlotStatus] = {}

    @property
    def has_updated(self) -> bool:
        return self._learner.state.updates > self._odometer.earlier_updates

    def start(self, config: Config, *, device: str, env_mode: str, run_dir: str) -> RunStart:
        return RunStart(
            env=name_of(config.env),
            algorithm=name_of(config.algorithm.name).rpartition(":")[2],
            device=device,
            parameters=self._learner.parameter_count,
            encoders=self._learner.encoders(),
            env_steps=self._odometer.earlier_steps,
            seconds=self._odometer.seconds,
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
        state, counts = self._learner.state, self._tally.counts
        return Update(
            state.env_steps, state.updates, counts.episodes, counts.episode_return, self._learner.metrics
        )

    def progress(self, *, final: bool = False) -> Progress:
        crew, learner, counts = self._crew, self._learner, self._tally.counts
        seconds, env_steps = now = self._odometer.seconds, self._odometer.env_steps(crew.pacer.env_steps)
        if seconds - self._previous[0] >= _SHORTEST_SPAN_S:  # a speed over a moment would be noise
            self._earlier, self._previous = self._previous, now
        then, steps_then = self._earlier
        return Progress(
            env_steps=env_steps,
            updates=learner.state.updates,
            seconds=seconds,
            steps_per_s=0.0 if crew.paused else (env_steps - steps_then) / max(seconds - then, 1e-9),
            episodes=counts.episodes,
            episode_return=counts.episode_return,
            episode_length=counts.episode_length,
            lost_episodes=counts.lost_episodes,
            fault_rate=counts.fault_rate,
            env_faults=counts.env_faults,
            env_timeouts=counts.env_timeouts,
            env_restarts=counts.env_restarts,
            healthy_envs=sum(station.healthy for station in crew.stations),
            healthy_runners=len(crew.stations),
            runner_restarts=counts.runner_restarts,
            policy_lag=learner.policy_lag,
            late_steps=learner.late_steps,
            paced_s=crew.pacer.held_back.seconds,
            acting_s=crew.acting_s,
            learning_s=learner.busy.seconds,
            queue=crew.queue.statistics(),
            system=self._meter.latest,
            metrics=learner.metrics | mean_metrics(counts.recent) | crew.hooks.logged,
            paused=crew.paused,
            final=final,
        )

    def status(self, *, stopped: bool) -> Status:
        """The slots of a runner that is restarting are down. Once the run stops, they stay as they were."""
        if not stopped:
            for slot in self._slots.values():
                slot.state, slot.phase, slot.busy_s = "down", None, 0.0
        live = [slot for station in self._crew.stations for slot in station.slots()]
        self._slots |= {slot.env_index: slot for slot in live}
        training = [self._tally.with_history(slot) for slot in self._slots.values()]
        self._tally.review(training)
        stage: Stage = "paused" if self._crew.paused else "training" if self.has_updated else "starting"
        return Status(
            stage="finishing" if stopped else stage,
            env_steps=self._odometer.env_steps(self._crew.pacer.env_steps),
            slots=[*training, *map(self._tally.with_history, self._evaluator.slots())],
        )
