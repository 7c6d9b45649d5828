"""When the next evaluation is due."""

_SHARE_OF_TIME = 0.05
_HEAD_START_S = 0.3
"""Training time that is granted at once, so that a short run gets early results too."""
_SHORTEST_GAP_S = 1.0
_LEAST_COST = 0.1
"""Of an evaluation's time. Even one that slows nothing should not keep its envs busy for ever."""


class Schedule:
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
