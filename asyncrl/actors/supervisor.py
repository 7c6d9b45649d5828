"""Restarting what fails."""

import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import anyio

from asyncrl.errors import AsyncRLError, RunnerLost

_FIRST_DELAY_S = 0.1
_MAX_DELAY_S = 5.0


class Backoff:
    """Counts the failures in a row that came with no progress between them."""

    def __init__(self) -> None:
        self.failures = 0
        self._progress = 0
        self._first_failure = 0.0

    def fail(self, progress: int) -> float:
        """Note a failure, given a count of all work done so far. Return the seconds to wait."""
        if progress != self._progress or not self.failures:
            self.failures = 0
            self._progress = progress
            self._first_failure = time.monotonic()
        self.failures += 1
        if self.failures == 1:
            return 0.0
        return min(_FIRST_DELAY_S * 2.0 ** min(self.failures - 2, 16), _MAX_DELAY_S)

    @property
    def failing_s(self) -> float:
        """The time since the first of these failures."""
        return time.monotonic() - self._first_failure


async def supervise(
    run: Callable[[], Awaitable[None]],
    *,
    progress: Callable[[], int],
    on_restart: Callable[[Exception], None],
    attempts: int,
) -> None:
    """Call `run` until it returns, starting it again whenever it raises.

    An error that asyncrl raises on purpose passes through, unless it is a lost runner. So does the last of
    `attempts` errors in a row without progress.
    """
    backoff = Backoff()
    while True:
        try:
            with unwrapped_errors():
                return await run()
        except Exception as error:
            if isinstance(error, AsyncRLError) and not isinstance(error, RunnerLost):
                raise
            delay_s = backoff.fail(progress())
            if backoff.failures >= attempts:
                raise
            on_restart(error)
        await anyio.sleep(delay_s)


@contextmanager
def unwrapped_errors() -> Iterator[None]:
    """Raise the first error of a task group as itself, instead of as an exception group."""
    try:
        yield
    except BaseExceptionGroup as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from error.__cause__
