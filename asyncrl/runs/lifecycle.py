"""What surrounds the training: the folder, the env templates, the log, and the account of how it ended."""

import asyncio
import importlib
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import anyio
from msgspec.structs import replace

from asyncrl.actors.supervisor import unwrapped_errors
from asyncrl.actors.thread import WorkerThread, run_in_thread
from asyncrl.config import Config
from asyncrl.errors import AsyncRLError, ConfigError
from asyncrl.events import Event, RunEnd, RunWarning, StopReason, Summary
from asyncrl.machine import explained_file_limit
from asyncrl.runs.checkpoints.resuming import read_history
from asyncrl.runs.event_bus import EventBus
from asyncrl.runs.folder import RunFolder, open_run_folder
from asyncrl.runs.launchers import Launchers
from asyncrl.runs.writers import TensorBoardLog

if TYPE_CHECKING:  # it imports torch, which is done off the loop, while the env template starts
    from asyncrl.runs.training import Training


class Lifecycle:
    def __init__(self, config: Config) -> None:
        self.bus = EventBus()
        self.training: Training | None = None
        self.ready, self.over = asyncio.Event(), asyncio.Event()
        """`ready` is set once there is a policy, or else once the run is over."""
        self.summary: Summary | None = None
        self.error: Exception | None = None
        self._config = config

    async def run(self) -> None:
        """Never raises: the outcome is left in `summary` or `error`."""
        try:
            with unwrapped_errors():
                launchers = await run_in_thread(Launchers, self._config)
                with open_run_folder(self._config) as folder:
                    async with anyio.create_task_group() as group:
                        group.start_soon(self._consume, folder.append_events)
                        if self._config.tensorboard:
                            group.start_soon(self._consume, TensorBoardLog(folder.path).write)
                        await self._train(launchers, folder)
        except Exception as error:
            self.error = self.error or error
        finally:
            self.bus.close()
            self.over.set()
            self.ready.set()

    async def _train(self, launchers: Launchers, folder: RunFolder) -> None:
        reason: StopReason = "cancelled"
        try:
            with explained_file_limit(), unwrapped_errors():
                warnings: list[str] = []
                history = await run_in_thread(read_history, self._config, folder.path, warnings.append)
                for message in warnings:
                    self.bus.emit(RunWarning(message=message))
                async with launchers.running(folder.logs):
                    module = await run_in_thread(importlib.import_module, "asyncrl.runs.training")
                    self.training = training = module.Training(
                        self._config, launchers, folder, history, self.bus
                    )
                    await training.run(self.ready.set)
        except Exception as error:
            reason, self.error = "error", error
        finally:
            try:
                self._conclude(reason, folder)
            finally:
                self.bus.close()

    def _conclude(self, reason: StopReason, folder: RunFolder) -> None:
        error = self.error
        if self.training is None or (isinstance(error, ConfigError) and not self.ready.is_set()):
            folder.leave_untouched()
            return
        self.training.stop(reason)
        self.summary = self.training.summary()
        problem = None
        if error is not None:
            self.summary = replace(self.summary, stop_reason="error")
            problem = (
                str(error) if isinstance(error, AsyncRLError) else "".join(traceback.format_exception(error))
            )
        self.bus.emit(
            RunEnd(summary=self.summary, error=problem and problem.encode(errors="replace").decode())
        )
        folder.write_summary(self.summary)

    async def _consume(self, write: Callable[[Sequence[Event]], None]) -> None:
        """Shielded, so that what it writes is complete however the run ends. It ends when the hub closes."""
        with anyio.CancelScope(shield=True), WorkerThread("log") as thread:
            async for batch in self.bus.batches():
                with suppress(OSError):  # a full disk costs log lines, not the run
                    await thread.run(write, batch)
