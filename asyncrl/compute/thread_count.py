"""How many threads a learner on a CPU uses for its arithmetic."""

import time

import torch

_WINDOW_S, _WINDOW_BATCHES = 1.0, 2
_WINDOWS_BETWEEN_TRIALS = 30


class ThreadCount:
    """Now and then it tries half or twice as many, and keeps that if the whole run goes faster.

    torch's threads wait for each other at every operator. So where envs or other programs keep the cores
    busy, fewer are several times quicker.
    """

    def __init__(self, most: int) -> None:
        """Call it in the learner's thread. It begins with the most."""
        self._most = self._kept = most
        self._factor = 0.5
        self._began, self._batches, self._windows_left = time.monotonic(), 0, 2
        self._speed = 0.0
        torch.set_num_threads(most)

    def note_batch(self) -> None:
        self._batches += 1
        seconds = time.monotonic() - self._began
        if seconds < _WINDOW_S or self._batches < _WINDOW_BATCHES:
            return
        speed, threads = self._batches / seconds, torch.get_num_threads()
        self._began, self._batches = time.monotonic(), 0
        self._windows_left -= 1
        if threads != self._kept and speed > self._speed:
            self._kept, self._windows_left = threads, 0
        elif threads != self._kept:
            self._factor, self._windows_left = 1 / self._factor, _WINDOWS_BETWEEN_TRIALS
        if self._windows_left <= 0 and self._next_trial() == self._kept:
            self._factor = 1 / self._factor
            self._windows_left = _WINDOWS_BETWEEN_TRIALS if threads == self._kept else 0
        self._speed = speed
        torch.set_num_threads(self._next_trial() if self._windows_left <= 0 else self._kept)

    def _next_trial(self) -> int:
        return min(self._most, max(1, int(self._kept * self._factor)))
