"""What surrounds the training: the folder, the fork servers, the log, and the summary."""

import asyncio
import importlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from traceback import format_exception
from typing import TYPE_CHECKING

import anyio
from msgspec.structs import replace

from asyncrl.actors.supervisor import unwrapped_errors
from asyncrl.actors.thread import WorkerThread, run_in_thread
from asyncrl.config import Config
from asyncrl.envs.hosts.launcher import Launchers
from asyncrl.errors import AsyncRLError, ConfigError
from asyncrl.events import Event, RunEnd, RunWarning, StopReason, Summary
from asyncrl.machine import explained_file_limit
from asyncrl.runs.checkpoints.resuming import read_history
from asyncrl.runs.event_bus import EventBus
from asyncrl.runs.folder import RunFolder, open_run_folder
from asyncrl.runs.writers import TensorBoardLog

if TYPE_CHECKING:
    from asyncrl.runs.run import Run
    from asyncrl.runs.training import Training


class Lifecycle:
    def __init__(self, config: Config) -> None:
        self.bus = EventBus()
        self.training: Training | None = None
        self.ready = asyncio.Event()
        """Set once there is a `training`, or else once the run is over."""
        self.over = asyncio.Event()
        self.summary: Summary | None = None
        self.error: Exception | None = None
        self._config = config
        self._run: Run | None = None

    async def run(self) -> None:
        """Never raises: the outcome is left in `summary` or `error`."""
        try:
            with unwrapped_errors():
                launchers = await run_in_thread(Launchers, self._config)
                with open_run_folder(self._config) as folder:
                    async with anyio.create_task_group() as group:
                        group.start_soon(self._write_events, folder.append_events)
                        if self._config.tensorboard:
                            group.start_soon(self._write_events, TensorBoardLog(folder.path).write)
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
                    # This imports torch, so it is done off the loop, while the fork server starts.
                    await run_in_thread(importlib.import_module, "asyncrl.runs.training")
                    from asyncrl.compute.devices import check_device
                    from asyncrl.runs.run import Run
                    from asyncrl.runs.training import train

                    await run_in_thread(check_device, self._config.device)
                    self._run = Run(self._config, launchers, folder, history, self.bus)
                    await train(self._run, self._on_ready)
        except Exception as error:
            reason = "error"
            self.error = error
        finally:
            try:
                self._report_end(reason, folder)
            finally:
                self.bus.close()

    def _on_ready(self, training: "Training") -> None:
        self.training = training
        self.ready.set()

    def _report_end(self, reason: StopReason, folder: RunFolder) -> None:
        error = self.error
        if self.training is not None:
            self.training.stop(reason)
            self.summary = self.training.summary()
        elif self._run is not None and not isinstance(error, ConfigError):
            self.summary = self._run.summary(reason, self._run.counters.earlier_updates, evaluation=None)
        else:
            folder.discard_if_new()
            return
        problem = None
        if error is not None:
            self.summary = replace(self.summary, stop_reason="error")
            problem = str(error) if isinstance(error, AsyncRLError) else "".join(format_exception(error))
            problem = problem.encode(errors="replace").decode()
        self.bus.emit(RunEnd(summary=self.summary, error=problem))
        folder.write_summary(self.summary)

    async def _write_events(self, write: Callable[[Sequence[Event]], None]) -> None:
        """Shielded, so that what it writes is complete however the run ends. It ends when the bus closes."""
        with anyio.CancelScope(shield=True), WorkerThread("log") as thread:
            async for batch in self.bus.batches():
                with suppress(OSError):  # a full disk costs log lines, not the run
                    await thread.run(write, batch)
