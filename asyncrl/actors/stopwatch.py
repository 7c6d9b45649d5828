"""Time spent in a state."""

import time


class Stopwatch:
    """Adds up the time during which it runs."""

    def __init__(self) -> None:
        self._total_s = 0.0
        self._since: float | None = None

    def set(self, running: bool) -> None:
        if running != (self._since is not None):
            self._total_s = self.seconds
            self._since = time.monotonic() if running else None

    def add(self, seconds: float) -> None:
        self._total_s += seconds

    @property
    def seconds(self) -> float:
        return self._total_s + (0.0 if self._since is None else time.monotonic() - self._since)
