"""`asyncrl train`."""

import os
import shlex
import signal
import time
from collections.abc import AsyncIterator

import anyio

from asyncrl.actors.supervisor import unwrapped_errors
from asyncrl.actors.thread import WorkerThread
from asyncrl.cli.console import ConsoleView, warn
from asyncrl.config import Config
from asyncrl.events import Event, Progress, RunStart
from asyncrl.trainer import Trainer, open_trainer
from asyncrl_tui.process import MonitorProcess, has_terminal

_SIGNAL_STATUS = 128
_POLL_S = 0.1
_REPEAT_S = 0.5
"""A signal so soon after the first is no second request: `timeout` sends each one twice."""


def train(config: Config, *, monitor: bool = False) -> int:
    """Return the exit status."""
    if monitor and not has_terminal():
        warn("--monitor needs a terminal, so the run goes on without it")
        monitor = False
    return anyio.run(_TrainCommand(config, monitor).run, backend_options={"use_uvloop": True})


class _TrainCommand:
    def __init__(self, config: Config, monitor: bool) -> None:
        self._config = config
        self._show_monitor = monitor
        self._monitor: MonitorProcess | None = None
        self._trainer: Trainer | None = None
        self._status = 0

    async def run(self) -> int:
        with unwrapped_errors():
            async with anyio.create_task_group() as group:
                with anyio.CancelScope() as starting:
                    group.start_soon(self._handle_signals, starting)
                    await self._train()
                group.cancel_scope.cancel()
        return self._status

    async def _train(self) -> None:
        async with open_trainer(self._config) as self._trainer:
            events = await self._watch(self._trainer) if self._show_monitor else self._trainer.events()
            # In a thread, so that a terminal or pipe that stops reading does not stop the training.
            with ConsoleView(self._config.stop) as view, WorkerThread("console") as thread:
                async for event in events:
                    await thread.run(view.show, event)

    async def _watch(self, trainer: Trainer) -> AsyncIterator[Event]:
        """Show the monitor until it is closed or the run ends. Return the events for the console."""
        events = trainer.events()
        start = await anext(event async for event in events if isinstance(event, RunStart))
        with MonitorProcess(start.run_dir) as self._monitor:
            async with anyio.create_task_group() as group:

                async def until_the_end() -> None:
                    async for _ in events:
                        pass
                    group.cancel_scope.cancel()

                group.start_soon(until_the_end)
                while self._monitor.is_open:
                    await anyio.sleep(_POLL_S)
                group.cancel_scope.cancel()
        print(f"To watch again: asyncrl-monitor {shlex.quote(start.run_dir)}")
        return _catch_up(trainer, start)

    async def _handle_signals(self, starting: anyio.CancelScope) -> None:
        """The first signal saves and ends the run. A second exits at once, and the hosts clean up."""
        under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        hangup = [] if under_nohup else [signal.SIGHUP]
        first_at = 0.0
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, *hangup) as signals:
            async for number in signals:
                # A closing terminal and its shell each send a SIGHUP.
                if self._status and (number == signal.SIGHUP or time.monotonic() - first_at < _REPEAT_S):
                    continue
                if self._status:
                    if self._monitor is not None:
                        self._monitor.close()
                    os._exit(_SIGNAL_STATUS + number)
                self._status, first_at = _SIGNAL_STATUS + number, time.monotonic()
                if self._trainer is None:
                    starting.cancel()
                else:
                    self._trainer.stop("signal")


async def _catch_up(trainer: Trainer, start: RunStart) -> AsyncIterator[Event]:
    """The start, which a long run's history has dropped, and then all but the progress that is past."""
    now = time.time()
    yield start
    async for event in trainer.events():
        is_past = isinstance(event, Progress) and event.time < now and not event.final
        if not (is_past or isinstance(event, RunStart)):
            yield event
