"""A host that is a task on the runner's own loop: for async envs, and for inline ones."""

import asyncio
import ctypes
import traceback
from collections.abc import Coroutine, Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

from asyncrl.envs.async_env import ResumedWithin
from asyncrl.envs.hosts.host import OnReport
from asyncrl.envs.hosts.messages import Exited, Quit, Request
from asyncrl.envs.hosts.worker import HostSettings, Worker
from asyncrl.envs.shared_memory import SharedMemory

_CANCEL_INTERVAL_S = 0.3


class _DroppableCall:
    """The context that serving, or closing, is resumed in. Once dropped, its code never runs again."""

    def __init__(self, work: Coroutine[Any, Any, None]) -> None:
        self.work = work
        self.cancelled = self.dropped = False

    def __enter__(self) -> None:
        if self.dropped:
            # Collecting it would throw GeneratorExit, which it would swallow too, and then loop for ever.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.work))
            raise asyncio.CancelledError

    def __exit__(self, *_: object) -> None:
        pass


class TaskConnection:
    """Its task is in no task group, so that envs are closed by the pool, in order, however the run ends."""

    started = True
    has_children = writes_log = False

    def __init__(self, settings: HostSettings, memory: SharedMemory, report: OnReport) -> None:
        self._worker, self._report = Worker(settings, memory, report), report
        self._loop = asyncio.get_running_loop()
        self._next: asyncio.Future[Request] = self._loop.create_future()
        self._call: _DroppableCall | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._stack = ""
        self._serving = self._is_idle = True
        self._aborted = False
        self._task = self._loop.create_task(self._run())

    def send(self, request: Request) -> None:
        if not self._next.done():
            self._next.set_result(request)

    def interrupt(self) -> None:
        if self._serving:
            self._worker.interrupted = True
            self.send(Quit())
            self._cancel_call()

    def abort(self) -> None:
        frames = _await_chain(self._call and self._call.work)
        self._stack = "".join(traceback.StackSummary.extract(frames).format())
        self._aborted = True
        self.abandon()

    def abandon(self) -> None:
        self.interrupt()
        if self._timer is None and not self._task.done():
            self._timer = self._loop.call_later(_CANCEL_INTERVAL_S, self._cancel_again)

    def _cancel_again(self) -> None:
        self._cancel_call()
        self._timer = self._loop.call_later(_CANCEL_INTERVAL_S, self._cancel_again)

    def _cancel_call(self) -> None:
        """A call that is still there since it was last cancelled is dropped."""
        if self._call is not None and not self._is_idle:
            self._call.dropped, self._call.cancelled = self._call.cancelled, True
            self._task.cancel()

    async def _run(self) -> None:
        try:
            with suppress(asyncio.CancelledError):
                await self._run_droppable(self._serve())
        finally:
            self._serving = self._is_idle = False
            while self._task.uncancel():
                pass
            with suppress(asyncio.CancelledError):
                await self._run_droppable(self._worker.close_all())
            if self._timer is not None:
                self._timer.cancel()
            self._report(Exited(None if self._aborted else 0, self._stack))

    async def _serve(self) -> None:
        while not isinstance(request := await self._next, Quit) and not self._worker.interrupted:
            self._next, self._is_idle = self._loop.create_future(), False
            await self._worker.handle(request)
            self._is_idle = True

    async def _run_droppable(self, work: Coroutine[Any, Any, None]) -> None:
        self._call = _DroppableCall(work)
        try:
            await ResumedWithin(self._call, work)
        finally:
            self._call = None


def _await_chain(coroutine: Any) -> Iterator[tuple[FrameType, int]]:
    """The frames of a suspended coroutine and of all that it awaits, outermost first."""
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame, frame.f_lineno
        coroutine = coroutine.cr_await
        if isinstance(coroutine, ResumedWithin):
            coroutine = coroutine.work
