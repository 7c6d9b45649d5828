"""How many threads a learner on a CPU uses for its arithmetic."""

import time

import torch

_WINDOW_S, _WINDOW_BATCHES = 1.0, 2
_FIRST_TRIAL, _WINDOWS_BETWEEN_TRIALS = 2, 30
_LEAST_GAIN = 1.05


class ThreadCount:
    """Now and then it tries half or twice as many, and keeps that if the whole run goes faster.

    torch's threads wait for each other at every operator. So where envs or other programs keep the cores
    busy, fewer are several times quicker.
    """

    def __init__(self, most: int) -> None:
        """Call it in the learner's thread. It begins with the most."""
        self._most, self._is_compiling = most, False
        self._start()

    def _start(self) -> None:
        self._kept, self._kept_speed = self._most, 0.0
        self._trials: list[int] = []
        self._began, self._batches, self._windows = time.monotonic(), 0, 0
        torch.set_num_threads(self._most)

    def note_batch(self, *, is_compiling: bool) -> None:
        """The compiler takes a core, so the search starts again when compiling begins and when it ends."""
        self._batches += 1
        seconds = time.monotonic() - self._began
        if is_compiling != self._is_compiling:
            self._is_compiling = is_compiling
            self._start()
        elif seconds >= _WINDOW_S and self._batches >= _WINDOW_BATCHES:
            torch.set_num_threads(self._next(self._batches / seconds))
            self._began, self._batches = time.monotonic(), 0

    def _next(self, speed: float) -> int:
        """The threads for the next window, given the speed of the last."""
        threads, before = torch.get_num_threads(), self._kept
        if threads == before or speed > _LEAST_GAIN * self._kept_speed:
            self._kept, self._kept_speed = threads, speed
        self._windows += 1
        if self._kept != before or self._windows % _WINDOWS_BETWEEN_TRIALS == _FIRST_TRIAL:
            self._trials = sorted(
                {max(1, self._kept // 2), min(self._most, 2 * self._kept)} - {self._kept, before}
            )
        return self._trials.pop() if self._trials else self._kept
