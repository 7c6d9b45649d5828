"""`asyncrl train`."""

import os
import signal

import anyio

from asyncrl.actors.supervisor import unwrapped_errors
from asyncrl.actors.thread import WorkerThread
from asyncrl.cli.console import ConsoleView
from asyncrl.config import Config
from asyncrl.trainer import Trainer, open_trainer

_SIGNAL_STATUS = 128


def train(config: Config) -> int:
    """Return the exit status."""
    return anyio.run(_Command(config).run, backend_options={"use_uvloop": True})


class _Command:
    def __init__(self, config: Config) -> None:
        self._config = config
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
            # In a thread, so that a terminal or pipe that stops reading does not stop the training.
            with ConsoleView(self._config.stop) as view, WorkerThread("console") as thread:
                async for event in self._trainer.events():
                    await thread.run(view.show, event)

    async def _handle_signals(self, starting: anyio.CancelScope) -> None:
        """The first signal saves and ends the run. A second exits at once: the hosts clear themselves up."""
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async for number in signals:
                if self._status:
                    os._exit(_SIGNAL_STATUS + number)
                self._status = _SIGNAL_STATUS + number
                if self._trainer is None:
                    starting.cancel()
                else:
                    self._trainer.stop("signal")
