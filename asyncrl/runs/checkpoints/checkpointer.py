"""Saves a run's checkpoints, off the training path."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import anyio
from msgspec.structs import replace

from asyncrl.actors.thread import run_in_thread
from asyncrl.episodes.episode import EvaluationRank
from asyncrl.events import CheckpointSaved, RunWarning
from asyncrl.learner import Learner, LearnerState
from asyncrl.runs.checkpoints.conversion import store
from asyncrl.runs.checkpoints.files import Checkpoints, StoredRun
from asyncrl.runs.checkpoints.replay_file import ReplayFile
from asyncrl.runs.folder import is_disk_full
from asyncrl.runs.plan import RunPlan
from asyncrl.runs.run import Run
from asyncrl.runs.writers import TrainingRecordings

_REPLAY_SHARE_OF_TIME = 0.05


class Checkpointer:
    def __init__(self, run: Run, plan: RunPlan, learner: Learner, recordings: TrainingRecordings) -> None:
        self.problem: str | None = None
        """Why the latest save failed, if it did."""
        self._run = run
        self._plan = plan
        self._learner = learner
        self._recordings = recordings
        self._checkpoints = Checkpoints(run.folder.path)
        self._replay = ReplayFile(run.folder.path, plan.config)
        self._replay_due = 0.0
        self._saving = asyncio.Lock()
        self._final: Path | None = None

    async def load_replay(self) -> None:
        """Refill the buffers of a resumed run."""
        if not (self._uses_replay and self._learner.state.env_steps):
            return
        warnings: list[str] = []
        load = partial(self._replay.load, same_env=not self._plan.changes.of_env)
        await self._learner.thread.run(load, self._learner.buffers, warnings.append)
        for message in warnings:
            self._run.emit(RunWarning(message=message))

    async def save(self, *, with_replay: bool = True) -> Path:
        """Raises `OSError` if the disk refuses. The earlier checkpoints are then untouched."""
        async with self._saving:
            if self._final is not None:
                return self._final
            state = self._learner.state
            gather = self._gatherer(state)
            keep = self._plan.config.checkpoint.keep
            path = await self._write(lambda: self._checkpoints.save(gather(), keep))
            if with_replay and self._uses_replay:
                await self._learner.thread.run(self._save_replay)
        await self._announce(CheckpointSaved(path=str(path), env_steps=state.env_steps))
        return path

    async def save_regularly(self) -> None:
        """Now, and then at each interval."""
        while True:
            await self.try_to_save(with_replay=time.monotonic() >= self._replay_due)
            await anyio.sleep(self._plan.config.checkpoint.interval_s)

    async def close(self) -> None:
        """Save for the last time. If that fails, `problem` says why."""
        self._final = await self.try_to_save()

    async def save_best(self, state: LearnerState, rank: EvaluationRank) -> None:
        state = replace(state, algorithms={})
        stored = store(self._plan.config, self._plan.spec, state, eval_return=rank.mean, rank=rank)
        with anyio.CancelScope(shield=True):
            try:
                async with self._saving:
                    path = await self._write(partial(self._checkpoints.save_best, stored))
            except OSError as error:
                self._run.emit(RunWarning(message=f"the best checkpoint could not be saved: {error}"))
                return
        await self._announce(CheckpointSaved(path=str(path), env_steps=stored.env_steps, best=True))

    async def try_to_save(self, *, with_replay: bool = True) -> Path | None:
        """A full disk may yet be cleared, so it only gives a warning."""
        try:
            path = await self.save(with_replay=with_replay)
        except OSError as error:
            self.problem = str(error)
            self._run.emit(RunWarning(message=f"a checkpoint could not be saved: {error}"))
            return None
        self.problem = None
        return path

    async def retire_best(self) -> Path | None:
        """Keep the best checkpoint under another name, and return that."""
        return await run_in_thread(self._checkpoints.retire_best)

    @property
    def _uses_replay(self) -> bool:
        """A launch that trains nothing leaves the replay file alone."""
        return self._plan.trains and bool(self._learner.buffers)

    def _gatherer(self, state: LearnerState) -> Callable[[], StoredRun]:
        """The counters are read now. The state is copied by the thread that writes it."""
        run, plan = self._run, self._plan
        return partial(
            store,
            plan.config,
            plan.spec,
            state,
            reported_steps=run.env_steps if run.stop_reason else 0,
            seconds=run.counters.seconds,
            resumes=run.counters.resumes,
            counts=replace(run.stats.counts),
            settings=plan.record if plan.trains else run.history.settings,
            env_values=run.runner_group.curriculum.plain_values(),
        )

    async def _write(self, save: Callable[[], Path]) -> Path:
        """On a full disk, try again for as long as the recording can be cut back."""
        while True:
            try:
                return await run_in_thread(save)
            except OSError as error:
                cause = "the disk has no room for a checkpoint"
                if not (is_disk_full(error) and await self._recordings.make_room(cause)):
                    raise

    def _save_replay(self) -> None:
        """In the learner's thread, so the training waits. That is why its share of the time is limited."""
        began = time.monotonic()
        self._replay.save(self._learner.buffers)
        self._replay_due = began + (time.monotonic() - began) / _REPLAY_SHARE_OF_TIME

    async def _announce(self, saved: CheckpointSaved) -> None:
        self._run.emit(saved)
        await self._run.hooks.fire("on_checkpoint", saved)
