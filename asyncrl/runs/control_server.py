"""The run's side of the monitor: it keeps `status.json` fresh, and takes commands."""

from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio
import msgspec

from asyncrl.actors.thread import WorkerThread
from asyncrl.live import STATUS_FILE, Command, CommandInbox, Status
from asyncrl.runs.progress import UsageMeter

_INTERVAL_S = 0.5
_MANY_SLOTS = 256


class ControlServer:
    def __init__(self, run_dir: Path, meter: UsageMeter) -> None:
        self._path = run_dir / STATUS_FILE
        self._inbox = CommandInbox(run_dir)
        self._meter = meter

    async def serve(
        self, read: Callable[[], Status], handle: Callable[[Command], Coroutine[Any, Any, None]]
    ) -> None:
        """Runs until it is cancelled, and leaves the last status behind."""
        with WorkerThread("control") as thread:
            try:
                with suppress(OSError):
                    await thread.run(self._inbox.open)
                async with anyio.create_task_group() as group:
                    while True:
                        status = read()
                        for command in await thread.run(self._exchange, status):
                            group.start_soon(handle, command)
                        await anyio.sleep(2 * _INTERVAL_S if len(status.slots) > _MANY_SLOTS else _INTERVAL_S)
            finally:
                with anyio.CancelScope(shield=True):
                    await thread.run(self._inbox.close)

    def _exchange(self, status: Status) -> list[Command]:
        partial = self._path.with_name(f".{STATUS_FILE}.partial")
        with suppress(OSError):  # a full disk costs the view, not the run
            partial.write_bytes(msgspec.json.encode(status))
            partial.replace(self._path)
        self._meter.refresh()
        with suppress(OSError):
            return self._inbox.take()
        return []
