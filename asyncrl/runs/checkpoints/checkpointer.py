"""Saves a run's checkpoints, off the training path."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import anyio

from asyncrl.actors.thread import run_in_thread
from asyncrl.callbacks import Hooks
from asyncrl.config import Checkpoint, Config
from asyncrl.events import CheckpointSaved, Event, RunWarning
from asyncrl.learner import Learner
from asyncrl.runs.checkpoints.files import Checkpoints, StoredRun
from asyncrl.runs.checkpoints.replay import ReplayFile
from asyncrl.runs.folder import is_disk_full

T = TypeVar("T")

_REPLAY_SHARE_OF_TIME = 0.05


class Checkpointer:
    def __init__(
        self,
        run_dir: Path,
        settings: Checkpoint,
        capture: Callable[[], StoredRun],
        make_room: Callable[[], Awaitable[bool]],
        hooks: Hooks,
        emit: Callable[[Event], None],
    ) -> None:
        """`capture` gives the run as it stands. It only gathers snapshots that exist, so it is quick.

        `make_room` frees some of a full disk, and says whether it could.
        """
        self._run_dir, self._checkpoints, self._make_room = run_dir, Checkpoints(run_dir), make_room
        self._settings, self._capture, self._hooks, self._emit = settings, capture, hooks, emit
        self._learner: Learner | None = None
        self._replay_due = 0.0
        self.problem: str | None = None
        """Why the latest save failed, if it did."""
        self._turn = asyncio.Lock()
        self._final: Path | None = None

    async def attend(self, learner: Learner, config: Config, *, same_env: bool) -> None:
        """Keep this learner's replay from now on, and give it back what it had."""
        self._learner, warnings = learner, list[str]()
        self._replay = ReplayFile(self._run_dir, config)
        if learner.buffers and learner.state.env_steps:
            await learner.thread.run(
                partial(self._replay.load, learner.buffers, warnings.append, same_env=same_env)
            )
        for message in warnings:
            self._emit(RunWarning(message=message))

    async def save(self, *, with_replay: bool = True) -> Path:
        """Raises `OSError` if the disk refuses. The earlier checkpoints are then untouched."""
        async with self._turn:
            if self._final is not None:
                return self._final
            stored = self._capture()
            path = await self._with_room(
                partial(run_in_thread, self._checkpoints.save, stored, self._settings.keep)
            )
            if with_replay and self._learner is not None and self._learner.buffers:
                await self._learner.thread.run(self._save_replay, self._learner)
        await self._announce(CheckpointSaved(path=str(path), env_steps=stored.env_steps))
        return path

    async def save_regularly(self) -> None:
        """Now, and then at each interval."""
        while True:
            await self.try_to_save(with_replay=time.monotonic() >= self._replay_due)
            await anyio.sleep(self._settings.interval_s)

    async def close(self) -> None:
        """Save for the last time. If that fails, `problem` says why."""
        self._final = await self.try_to_save()

    async def save_best(self, stored: StoredRun) -> None:
        with anyio.CancelScope(shield=True):
            try:
                async with self._turn:
                    path = await self._with_room(partial(run_in_thread, self._checkpoints.save_best, stored))
            except OSError as error:
                self._emit(RunWarning(message=f"the best checkpoint could not be saved: {error}"))
                return
        await self._announce(CheckpointSaved(path=str(path), env_steps=stored.env_steps, best=True))

    async def try_to_save(self, *, with_replay: bool = True) -> Path | None:
        """A full disk may yet be cleared, so it only gives a warning."""
        try:
            path, self.problem = await self.save(with_replay=with_replay), None
        except OSError as error:
            path, self.problem = None, str(error)
            self._emit(RunWarning(message=f"a checkpoint could not be saved: {error}"))
        return path

    async def _with_room(self, save: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                return await save()
            except OSError as error:
                if not (is_disk_full(error) and await self._make_room()):
                    raise

    def _save_replay(self, learner: Learner) -> None:
        """In the learner's thread, so the training waits. That is why it is rationed."""
        began = time.monotonic()
        self._replay.save(learner.buffers)
        self._replay_due = began + (time.monotonic() - began) / _REPLAY_SHARE_OF_TIME

    async def _announce(self, saved: CheckpointSaved) -> None:
        self._emit(saved)
        await self._hooks.fire("on_checkpoint", saved)
