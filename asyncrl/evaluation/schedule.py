"""When the next evaluation is due."""

_SHARE_OF_TIME = 0.05
_HEAD_START_S = 0.3
"""Evaluation time that is granted at once, so that a short run gets early results too."""
_SHORTEST_GAP_S = 1.0


class Schedule:
    """By steps if an interval is given. Otherwise evaluations take at most a twentieth of the time."""

    def __init__(self, interval_steps: int | None, env_steps: int) -> None:
        self._interval, self._env_steps = interval_steps, env_steps
        self._paid_off_s = -_HEAD_START_S / _SHARE_OF_TIME
        self._earliest_s = 0.0

    def due(self, env_steps: int, seconds: float) -> bool:
        """Ask once after each update. A turn that is not taken is skipped, not owed."""
        if self._interval is None:
            return seconds >= max(self._paid_off_s, self._earliest_s)
        before, self._env_steps = self._env_steps, env_steps
        return self._interval > 0 and env_steps // self._interval > before // self._interval

    def spent(self, cost_s: float, seconds: float) -> None:
        """An evaluation that took `cost_s` has just ended."""
        self._paid_off_s += cost_s / _SHARE_OF_TIME
        self._earliest_s = seconds + _SHORTEST_GAP_S
