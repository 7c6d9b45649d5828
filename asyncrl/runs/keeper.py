"""Saves a run's checkpoints, off the training path."""

import asyncio
from collections.abc import Callable
from pathlib import Path

import anyio

from asyncrl.actors.thread import run_in_thread
from asyncrl.config import Checkpoint
from asyncrl.events import CheckpointSaved, Event, RunWarning
from asyncrl.runs.checkpoints import Checkpoints, Stored


class Keeper:
    def __init__(
        self,
        run_dir: Path,
        settings: Checkpoint,
        capture: Callable[[], Stored],
        emit: Callable[[Event], None],
    ) -> None:
        """`capture` gives the run as it stands. It only gathers snapshots that exist, so it is quick."""
        self._checkpoints, self._settings, self._capture, self._emit = (
            Checkpoints(run_dir),
            settings,
            capture,
            emit,
        )
        self.problem: str | None = None
        """Why the latest save failed, if it did."""
        self._turn = asyncio.Lock()
        self._final: Path | None = None

    async def save(self) -> Path:
        """Raises `OSError` if the disk refuses. The earlier checkpoints are then untouched."""
        async with self._turn:
            if self._final is not None:
                return self._final
            stored = self._capture()
            path = await run_in_thread(self._checkpoints.save, stored, self._settings.keep)
        self._emit(CheckpointSaved(path=str(path), env_steps=stored.env_steps))
        return path

    async def save_regularly(self) -> None:
        """Now, and then at each interval."""
        while True:
            await self._try_to_save()
            await anyio.sleep(self._settings.interval_s)

    async def close(self) -> None:
        """Save for the last time. If that fails, `problem` says why."""
        self._final = await self._try_to_save()

    async def save_best(self, stored: Stored) -> None:
        with anyio.CancelScope(shield=True):
            try:
                async with self._turn:
                    path = await run_in_thread(self._checkpoints.save_best, stored)
            except OSError as error:
                self._emit(RunWarning(message=f"the best checkpoint could not be saved: {error}"))
            else:
                self._emit(CheckpointSaved(path=str(path), env_steps=stored.env_steps, best=True))

    async def _try_to_save(self) -> Path | None:
        """A full disk may yet be cleared, so it only gives a warning."""
        try:
            path, self.problem = await self.save(), None
        except OSError as error:
            path, self.problem = None, str(error)
            self._emit(RunWarning(message=f"a checkpoint could not be saved: {error}"))
        return path
