"""Blocking work off the event loop.

anyio's shared workers would not do: torch's thread count and CUDA stream belong to one thread, and
idle workers outlive the run that used them.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self, TypeVar, TypeVarTuple

import anyio

T = TypeVar("T")
Args = TypeVarTuple("Args")

_current = threading.local()


class _Cancelled(BaseException):
    """Unwinds a call whose result nobody waits for."""


def check_cancelled() -> None:
    """In a `WorkerThread`, leave the current call if its caller was cancelled. Elsewhere, do nothing."""
    if hasattr(_current, "cancelled") and _current.cancelled.is_set():
        raise _Cancelled


class WorkerThread:
    """One thread that runs calls in order. Use it as a context manager; leaving joins the thread."""

    def __init__(self, name: str) -> None:
        self._executor = ThreadPoolExecutor(1, f"asyncrl-{name}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown()

    async def run(self, function: Callable[[*Args], T], *args: *Args) -> T:
        """Return `function(*args)`. Cancelling waits for it to return, or to call `check_cancelled`."""
        cancelled = threading.Event()

        def call() -> T:
            _current.cancelled = cancelled
            return function(*args)

        future = asyncio.wrap_future(self._executor.submit(call))
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError:
            cancelled.set()
            await _wait_shielded(future)
            raise
        return future.result()


async def run_in_thread(function: Callable[[*Args], T], *args: *Args) -> T:
    """Make one blocking call in a thread of its own."""
    with WorkerThread("call") as thread:
        return await thread.run(function, *args)


async def _wait_shielded(future: "asyncio.Future[Any]") -> None:
    with anyio.CancelScope(shield=True):
        while not future.done():
            with suppress(asyncio.CancelledError):  # Task.cancel() passes through the shield
                await asyncio.wait([future])
    future.exception()
