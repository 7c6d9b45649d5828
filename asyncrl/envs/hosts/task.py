"""A host that is a task on the runner's own loop: for async envs, and for inline ones."""

import asyncio
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import anyio
from anyio.abc import TaskGroup

from asyncrl.envs.board import SharedMemory
from asyncrl.envs.hosts.connection import OnReport
from asyncrl.envs.messages import Exited, Quit, Request
from asyncrl.envs.worker import Build, Worker

_HURRIED_CLOSE_S = 0.3


class TaskConnection:
    started = True
    has_children = writes_log = False

    def __init__(
        self, build: Build, memory: SharedMemory, report: OnReport, group: TaskGroup, *, awaits: bool
    ):
        self._worker = Worker(build, memory, report, awaits=awaits)
        self._report = report
        self._loop = asyncio.get_running_loop()
        self._next: asyncio.Future[Request] = self._loop.create_future()
        # Shielded, so that envs are closed by the pool, in order, even when the run is cancelled.
        self._serving, self._closing = anyio.CancelScope(shield=True), anyio.CancelScope(shield=True)
        self._work: Any = None
        self._stack = ""
        self._aborted = False
        group.start_soon(self._live)

    def send(self, request: Request) -> None:
        if not self._next.cancelled():
            self._next.set_result(request)

    def interrupt(self) -> None:
        self._serving.cancel()

    def abort(self) -> None:
        self._stack = "".join(traceback.StackSummary.extract(_await_chain(self._work)).format())
        self._aborted = True
        self.abandon()

    def abandon(self) -> None:
        self._serving.cancel()
        self._closing.deadline = anyio.current_time() + _HURRIED_CLOSE_S

    async def _live(self) -> None:
        try:
            with self._serving:
                while not isinstance(request := await self._next, Quit):
                    self._next = self._loop.create_future()
                    self._work = self._worker.handle(request)
                    await self._work
        finally:
            with self._closing:
                self._work = self._worker.close_all()
                await self._work
            self._report(Exited(None if self._aborted else 0, self._stack))


def _await_chain(coroutine: Any) -> Iterator[tuple[FrameType, int]]:
    """The frames of a suspended coroutine and of all that it awaits, outermost first."""
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame, frame.f_lineno
        coroutine = coroutine.cr_await
