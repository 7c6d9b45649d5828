"""This is where policy lag is bounded: runners wait, so that no step is ever discarded for its age.

With B steps to a batch, batch n is steps n * B to (n + 1) * B, in the order recorded, and is trained on by
version n. So while the newest version is v, steps are issued only up to number (v + max_lag + 1) * B.
A lag of 1 or more leaves a batch of room, so an env that is stuck in its step holds nobody up. That step
may then exceed the bound, and is reported in `late_steps`.
"""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from asyncrl.actors.channel import Stopwatch


@dataclass(eq=False)
class RunnerSteps:
    """One runner's steps that have not yet gone to the learner."""

    wake: asyncio.Event
    in_flight: int = 0
    held: int = 0


class RateLimiter:
    """Counts every runner's steps, and says how many more may be issued and when a batch is complete."""

    def __init__(self) -> None:
        """It allows nothing until `start`."""
        self.send_lock = asyncio.Lock()
        """Held while sending, so that each batch is whole on the queue before the next begins."""
        self.held_back = Stopwatch()
        self.has_started = False
        self.batch_steps = 1
        self._limit = 0
        self._total = float("inf")
        self._runners: deque[RunnerSteps] = deque()
        self._sent = self._held = self._in_flight = self._most_recorded = 0

    def start(self, batch_steps: int, max_lag: int, total_batches: int | None) -> None:
        self.has_started = True
        self.batch_steps = batch_steps
        self._limit = (max_lag + 1) * batch_steps
        if total_batches is not None:
            self._total = total_batches * batch_steps
        self._wake()

    @property
    def env_steps(self) -> int:
        """The steps recorded for training. It never falls, though a fault may lose some."""
        return int(min(self._most_recorded, self._total))

    @property
    def allowance(self) -> int:
        """How many steps may be issued now."""
        recorded = self._sent + self._held
        return 0 if recorded >= self._total else max(0, self._limit - recorded - self._in_flight)

    @property
    def sendable(self) -> int:
        """The steps still to be sent of a batch that is fully recorded, or else 0."""
        missing = self.batch_steps - self._sent % self.batch_steps
        return missing if self._held >= missing and self._sent < self._total else 0

    @contextmanager
    def register(self, wake: asyncio.Event) -> Iterator[RunnerSteps]:
        """Count a runner's steps. Those still unsent at the end are lost, and may be issued again."""
        runner = RunnerSteps(wake)
        self._runners.append(runner)
        try:
            yield runner
        finally:
            self._runners.remove(runner)
            self.update(runner, in_flight=0, held=0)

    def update(self, runner: RunnerSteps, *, in_flight: int, held: int, sent: int = 0) -> None:
        """Note a runner's new totals, and the steps that it has just `sent`."""
        allowance, sendable = self.allowance, self.sendable
        self._in_flight += in_flight - runner.in_flight
        self._held += held - runner.held
        self._sent += sent
        runner.in_flight, runner.held = in_flight, held
        self._most_recorded = max(self._most_recorded, self._sent + self._held)
        self.held_back.set(not self.allowance)
        if (self.allowance and not allowance) or (self.sendable and (sent or not sendable)):
            self._wake(but=runner)

    def finish(self) -> None:
        """Count and allow no more steps."""
        self._total = self.env_steps

    def advance(self) -> None:
        """The learner has published the next version."""
        self._limit += self.batch_steps
        self._runners.rotate()  # the first to wake may take the whole allowance
        self.held_back.set(not self.allowance)
        self._wake()

    def _wake(self, but: RunnerSteps | None = None) -> None:
        for runner in self._runners:
            if runner is not but:
                runner.wake.set()
