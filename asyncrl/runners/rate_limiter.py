"""Bounds policy lag by making runners wait, so that no step is ever discarded for its age."""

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
    """Counts every runner's steps, and says how many more may be issued and when a batch is complete.

    Batch n is steps n * B to (n + 1) * B, in the order recorded, and is trained on by version n. So with
    version v, steps may be issued up to number (v + max_lag + 1) * B. With a lag of 1 or more, that
    leaves a batch of room, and an env that is stuck in its step holds nobody up.
    """

    def __init__(self) -> None:
        """It allows nothing until `start`."""
        self.sending = asyncio.Lock()
        """Held while sending, so that each batch is whole on the queue before the next begins."""
        self.held_back = Stopwatch()
        self.has_started = False
        self.batch_steps, self._limit, self._total = 1, 0, float("inf")
        self._accounts: deque[RunnerSteps] = deque()
        self._sent = self._held = self._in_flight = self._most_recorded = 0

    def start(self, batch_steps: int, max_lag: int, total_batches: int | None) -> None:
        self.has_started, self.batch_steps, self._limit = True, batch_steps, (max_lag + 1) * batch_steps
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
    def due(self) -> int:
        """The steps still to be sent of a batch that is fully recorded, or else 0."""
        missing = self.batch_steps - self._sent % self.batch_steps
        return missing if self._held >= missing and self._sent < self._total else 0

    @contextmanager
    def account(self, wake: asyncio.Event) -> Iterator[RunnerSteps]:
        """Open a runner's account. What is left in it at the end is lost, and may be issued again."""
        account = RunnerSteps(wake)
        self._accounts.append(account)
        try:
            yield account
        finally:
            self._accounts.remove(account)
            self.update(account, in_flight=0, held=0)

    def update(self, account: RunnerSteps, *, in_flight: int, held: int, sent: int = 0) -> None:
        """Note a runner's new totals, and the steps that it has just `sent`."""
        allowance, due = self.allowance, self.due
        self._in_flight += in_flight - account.in_flight
        self._held += held - account.held
        self._sent += sent
        account.in_flight, account.held = in_flight, held
        self._most_recorded = max(self._most_recorded, self._sent + self._held)
        self.held_back.set(not self.allowance)
        if (self.allowance and not allowance) or (self.due and (sent or not due)):
            self._wake(but=account)

    def finish(self) -> None:
        """Count and allow no more steps."""
        self._total = self.env_steps

    def advance(self) -> None:
        """The learner has published the next version."""
        self._limit += self.batch_steps
        self._accounts.rotate()  # the first to wake may take the whole allowance
        self.held_back.set(not self.allowance)
        self._wake()

    def _wake(self, but: RunnerSteps | None = None) -> None:
        for account in self._accounts:
            if account is not but:
                account.wake.set()
