"""The `progress` event."""

from asyncrl.episodes.score import mean_infos
from asyncrl.events import Progress
from asyncrl.learner import Learner
from asyncrl.runs.crew import Crew
from asyncrl.runs.odometer import Odometer
from asyncrl.runs.tally import Counts
from asyncrl.runs.usage import UsageMeter

_SHORTEST_SPAN_S = 0.5


class Gauge:
    """Reads a run's counters."""

    def __init__(
        self, crew: Crew, learner: Learner, counts: Counts, odometer: Odometer, meter: UsageMeter
    ) -> None:
        self._crew, self._learner, self._counts, self._odometer = crew, learner, counts, odometer
        self._meter = meter
        self._earlier = self._previous = odometer.seconds, odometer.env_steps(0)

    def read(self, *, final: bool = False) -> Progress:
        crew, learner, counts = self._crew, self._learner, self._counts
        seconds, env_steps = now = self._odometer.seconds, self._odometer.env_steps(crew.pacer.env_steps)
        if seconds - self._previous[0] >= _SHORTEST_SPAN_S:  # a speed over a moment would be noise
            self._earlier, self._previous = self._previous, now
        then, steps_then = self._earlier
        paused = "pause" in crew.gate.reasons
        return Progress(
            env_steps=env_steps,
            updates=learner.state.weights.version,
            seconds=seconds,
            steps_per_s=0.0 if paused else (env_steps - steps_then) / max(seconds - then, 1e-9),
            episodes=counts.episodes,
            episode_return=counts.episode_return,
            episode_length=counts.episode_length,
            lost_episodes=counts.lost_episodes,
            fault_rate=counts.fault_rate,
            env_faults=counts.env_faults,
            env_timeouts=counts.env_timeouts,
            env_restarts=counts.env_restarts,
            healthy_envs=sum(pool.healthy for pool in crew.pools),
            healthy_runners=len(crew.pools),
            runner_restarts=counts.runner_restarts,
            policy_lag=learner.policy_lag,
            late_steps=learner.late_steps,
            paced_s=crew.pacer.held_back.seconds,
            acting_s=sum(watch.seconds for watch in crew.busy.values()) / len(crew.busy),
            learning_s=learner.busy.seconds,
            system=self._meter.latest,
            queue=crew.queue.statistics(),
            metrics=learner.metrics | mean_infos(counts.recent),
            paused=paused,
            final=final,
        )
