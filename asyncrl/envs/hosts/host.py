"""One host over all of its restarts: its queue of requests, and the env call that it is in."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from asyncrl.envs.hosts.logs import HostLog
from asyncrl.envs.hosts.messages import Call, Close, Create, Done, Exited, Quit, Report, Request, Tick
from asyncrl.envs.shared_memory import PHASES, Heartbeat
from asyncrl.episodes.chunks import Array
from asyncrl.events import FaultPhase

OnReport = Callable[[Report], None]


class HostCall(Struct):
    """The env call that a host is in, or was in last."""

    index: int
    phase: FaultPhase
    since: float


class HostExit(Struct):
    """How a host exited, and in which env call."""

    call: HostCall
    code: int | None
    stack: str
    timed_out: bool
    orderly: bool


class Host:
    """Sends one request at a time, starting the host first if it is not running."""

    def __init__(
        self,
        connect: Callable[[HostLog, OnReport], "Connection"],
        log: HostLog,
        heartbeat: Heartbeat,
        idle: Array,
        on_report: Callable[["Host", Report | HostExit], None],
    ) -> None:
        """`idle` is this host's one-element view of an array, so that the pool can read all hosts at once."""
        self.indices: list[int] = []
        """Those of the env instances that it runs."""
        self.log = log
        self.connection: Connection | None = None
        self.quitting = False
        self.sent_at = 0.0
        self.last_tick: Done | None = None
        """The time that the last request took, if it was a tick."""
        self.overdue: HostCall | None = None
        """The call that passed its deadline, from then until the host has exited."""
        self._connect, self._on_report = connect, on_report
        self._heartbeat, self._idle = heartbeat, idle.data
        self._queue: deque[Request] = deque()
        self._request: Request | None = None
        self._replies: deque[asyncio.Future[Done | None]] = deque()

    @property
    def accepting(self) -> bool:
        return not self.quitting and not self.overdue

    @property
    def busy(self) -> bool:
        return self._request is not None

    @property
    def ticking_s(self) -> float:
        """How long the tick in progress has taken, if there is one."""
        return time.monotonic() - self.sent_at if isinstance(self._request, Tick) else 0.0

    def request(self, request: Request) -> None:
        if self.connection is None:
            self.connection = self._connect(self.log, self._receive)
        if self._request is None:
            self._send(request)
        else:
            self._queue.append(request)

    def call_env(self, request: Call) -> "asyncio.Future[Done | None]":
        """The result is None if the host exits first."""
        self._replies.append(asyncio.get_running_loop().create_future())
        self.request(request)
        return self._replies[-1]

    def quit(self) -> None:
        """Have the host close its envs and exit, once its current request is done."""
        if self.connection is not None and not self.quitting:
            self._queue.clear()
            self.quitting = True
            self.request(Quit())

    def current_call(self) -> HostCall:
        since = self._heartbeat.since[self.indices]
        index = self.indices[since.argmax()]
        if self._request is not None and since.max() >= self.sent_at:
            return HostCall(index, PHASES[self._heartbeat.phases[index]], float(since.max()))
        match self._request:  # not yet begun
            case Create(index):
                return HostCall(index, "create", self.sent_at)
            case Call(index):
                return HostCall(index, "step", self.sent_at)
            case Close(index):
                return HostCall(index, "close", self.sent_at)
        return HostCall(index, "close" if self.quitting else "step", self.sent_at)

    def trim_log(self) -> None:
        if self.connection is not None and self.connection.writes_log:
            self.log.trim()

    def interrupt(self) -> None:
        if self.connection is not None:
            self.connection.interrupt()

    def close(self) -> None:
        """Let go of the host without waiting. By now it has exited, unless the shutdown was cut short."""
        if self.connection is not None:
            self.connection.abandon()
        self.log.close()

    def abort(self) -> None:
        if self.connection is not None and not self.overdue:
            self.overdue = self.current_call()
            self.connection.abort()

    def _send(self, request: Request) -> None:
        assert self.connection is not None
        self._request = request
        self.sent_at = time.monotonic()
        self._idle[0] = False
        self.connection.send(request)

    def _receive(self, report: Report) -> None:
        if isinstance(report, Exited):
            self._exit(report)
        elif not self.overdue:  # else it is a late reply from a host that has been given up
            if isinstance(report, Done):
                if isinstance(self._request, Call):
                    self._replies.popleft().set_result(report)
                self.last_tick = report if isinstance(self._request, Tick) else None
                self._request, self._idle[0] = None, True
                if self._queue:
                    self._send(self._queue.popleft())
            self._on_report(self, report)

    def _exit(self, report: Exited) -> None:
        timed_out = self.overdue is not None
        orderly = self.quitting and report.code == 0 and not timed_out
        call = self.overdue or self.current_call()
        while self._replies:
            self._replies.popleft().set_result(None)
        self._queue.clear()
        self.connection = self._request = self.overdue = None
        self._idle[0], self.quitting = True, False
        self._on_report(self, HostExit(call, report.code, report.stack, timed_out, orderly))


class Connection(Protocol):
    """A host from one start to its exit. It reports to a callback, on the loop; last of all `Exited`."""

    writes_log: bool

    @property
    def started(self) -> bool:
        """Whether it is far enough along to run env code."""

    @property
    def has_children(self) -> bool:
        """Whether its envs have started processes."""

    def send(self, request: Request) -> None:
        """Hand over one request. The one before must be `Done`."""

    def interrupt(self) -> None:
        """Break off the env call in progress, close the envs and exit."""

    def abort(self) -> None:
        """Note where the host is stuck, and end it by force."""

    def abandon(self) -> None:
        """Stop listening. The host is left to close its envs and exit by itself."""
