"""The ways to start a run from Python."""

import asyncio
import importlib
import tempfile
import traceback
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import anyio

from asyncrl.actors.supervisor import unwrapped_errors
from asyncrl.actors.thread import WorkerThread, run_in_thread
from asyncrl.config import Config
from asyncrl.envs.hosts.launcher import Launcher
from asyncrl.envs.source import EnvSource
from asyncrl.errors import AsyncRLError, ConfigError
from asyncrl.events import Event, RunEnd, StopReason, Summary
from asyncrl.runs.folder import RunFolder, open_run_folder
from asyncrl.runs.hub import EventHub

if TYPE_CHECKING:  # these import torch, which is done off the loop, while the env hosts start
    from asyncrl.policies.policy import Policy
    from asyncrl.runners.sampling import Sampler
    from asyncrl.runs.training import Training


class Trainer:
    """A run in progress. Get one from `open_trainer`."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._hub = EventHub()
        self._training: Training | None = None
        self._ready, self._over = asyncio.Event(), asyncio.Event()
        self._summary: Summary | None = None
        self._error: Exception | None = None
        self._error_seen = False

    @property
    def policy(self) -> "Policy":
        """A snapshot with the newest weights. It never changes, and it still works after the run."""
        assert self._training is not None
        return self._training.policy

    async def events(self) -> AsyncIterator[Event]:
        """The recent events, then each new one, until the run is over.

        There may be any number of subscribers. One that falls behind slows nothing, and gets a `Missed`.
        """
        async for batch in self._hub.batches():
            for event in batch:
                yield event

    def stop(self, reason: StopReason = "stopped") -> None:
        """Ask the run to end now. `wait` returns once it has."""
        if self._training is not None:
            self._training.stop(reason)

    async def wait(self) -> Summary:
        """Wait for the end of the run, and return its summary or raise its error."""
        await self._over.wait()
        if self._error is not None:
            self._error_seen = True
            raise self._error
        assert self._summary is not None
        return self._summary

    async def _run(self) -> None:
        try:
            with unwrapped_errors():
                launcher = await run_in_thread(_launcher_for, self._config)
                with open_run_folder(self._config) as folder:
                    async with anyio.create_task_group() as group:
                        group.start_soon(self._keep_log, folder)
                        await self._train(launcher, folder)
        except Exception as error:
            self._error = error
        finally:
            self._over.set()
            self._ready.set()

    async def _train(self, launcher: Launcher, folder: RunFolder) -> None:
        reason: StopReason = "cancelled"
        problem = None
        try:
            with unwrapped_errors():
                async with launcher.running(folder.logs):
                    module = await run_in_thread(importlib.import_module, "asyncrl.runs.training")
                    self._training = training = module.Training(self._config, launcher, folder, self._hub)
                    await training.run(self._ready.set)
        except Exception as error:
            reason, self._error = "error", error
            problem = (
                str(error) if isinstance(error, AsyncRLError) else "".join(traceback.format_exception(error))
            )
        finally:
            try:
                if self._training is not None:
                    self._training.stop(reason)
                    self._summary = self._training.summary()
                    self._hub.emit(RunEnd(summary=self._summary, error=problem))
                    folder.write_summary(self._summary)
            finally:
                self._hub.close()

    async def _keep_log(self, folder: RunFolder) -> None:
        """Shielded, so that the log is complete however the run ends. It ends when the hub closes."""
        with anyio.CancelScope(shield=True), WorkerThread("log") as thread:
            async for batch in self._hub.batches():
                with suppress(OSError):  # a full disk costs log lines, not the run
                    await thread.run(folder.append_events, batch)


@asynccontextmanager
async def open_trainer(config: Config) -> AsyncIterator[Trainer]:
    """Train in the background of the caller's event loop. Enters once `trainer.policy` works.

    Leaving the block stops the run and waits until every env is closed. An error of the run is raised by
    `wait`, or else on leaving. Errors are never wrapped in an exception group.
    """
    trainer = Trainer(config)
    with unwrapped_errors():
        async with anyio.create_task_group() as group:
            group.start_soon(trainer._run)
            await trainer._ready.wait()
            if trainer._over.is_set():
                await trainer.wait()
            try:
                yield trainer
            except anyio.get_cancelled_exc_class():
                raise
            except BaseException:
                trainer.stop()
                raise
            trainer.stop()
    if not trainer._error_seen:
        await trainer.wait()


async def train(config: Config) -> Summary:
    """Train until a stop rule is met.

    Raises `ConfigError` for a setting or env that cannot be used, and `EnvError` if env faults end the run.
    """
    async with open_trainer(config) as trainer:
        return await trainer.wait()


def run(config: Config) -> Summary:
    """The blocking form of `train`, on an event loop of its own."""
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        raise ConfigError("an event loop is running here already: use `await asyncrl.train(config)`")
    return anyio.run(train, config, backend_options={"use_uvloop": True})


@asynccontextmanager
async def open_runner(config: Config, policy: "Policy | None" = None) -> "AsyncIterator[Sampler]":
    """Sample episodes with no learner and no run folder, from a fresh policy unless one is given."""
    launcher = await run_in_thread(_launcher_for, config)
    with tempfile.TemporaryDirectory(prefix="asyncrl-") as logs:
        async with launcher.running(Path(logs)):
            module = await run_in_thread(importlib.import_module, "asyncrl.runs.standalone")
            async with module.open_sampler(config, launcher, policy) as sampler:
                yield sampler


def _launcher_for(config: Config) -> Launcher:
    return Launcher(EnvSource(config.env, config.env_config), config.runners.env_mode)
