"""Starting hosts of the kind that a run's envs need."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import anyio

from asyncrl.actors.thread import run_in_thread
from asyncrl.envs.factory import EnvFactory
from asyncrl.envs.hosts.host import Connection, OnReport
from asyncrl.envs.hosts.interference import try_together
from asyncrl.envs.hosts.logs import HostLog
from asyncrl.envs.hosts.messages import Sharing
from asyncrl.envs.hosts.pickling import pack
from asyncrl.envs.hosts.process import ForkServer, ProcessConnection
from asyncrl.envs.hosts.process_state import GLOBAL_GENERATORS
from asyncrl.envs.hosts.task import TaskConnection
from asyncrl.envs.hosts.worker import HostSettings
from asyncrl.envs.shared_memory import SharedMemory
from asyncrl.errors import ConfigError


class Launcher:
    """Settles `env_mode` and owns the template. Building one starts nothing."""

    def __init__(self, source: EnvFactory, env_mode: str) -> None:
        self.source = source
        self._requested = self.mode = env_mode
        self._package: bytes | None = None
        self._template: ForkServer | None = None
        self.logs, self._folder = Path(), Path.cwd()
        self.sharing = Sharing("independent") if source.is_atari else None
        """Known once two instances have been tried together. ALE's threads would not survive that."""
        if env_mode == "auto":
            self.mode = "task" if source.looks_async else "process"
        if self.mode == "process":
            try:
                self._package = pack(source)
            except ConfigError:
                if env_mode != "auto" or isinstance(source.env, str | type):
                    raise
                self.mode = "task"  # a factory that holds on to live objects may well build async envs

    @asynccontextmanager
    async def running(self, logs: Path) -> AsyncIterator[None]:
        """Start the template, if one is needed. Leaving ends it, along with any host that remains."""
        self.logs = logs
        try:
            if self.mode == "process":
                self._live_template()
            yield
        finally:
            if self._template is not None:
                with anyio.CancelScope(shield=True):
                    await run_in_thread(self._template.close)

    def log(self, name: str) -> HostLog:
        return HostLog(self.logs, name)

    def connect(self, memory: SharedMemory, log: HostLog, report: OnReport) -> Connection:
        if self.mode == "process":
            return ProcessConnection(self._live_template(), memory, log, report)
        build = partial(self.source.build, remote=False)
        site = HostSettings(
            build, try_together, GLOBAL_GENERATORS, owns_process=False, awaits=self.mode == "task"
        )
        return TaskConnection(site, memory, report)

    def correct_mode(self, *, is_async: bool) -> None:
        """The first env is not of the kind that was expected. Change mode, or raise `ConfigError`."""
        if self._requested != "auto":
            kind, fitting = ("async", "task") if is_async else ("not async", "process")
            raise ConfigError(
                f'runners.env_mode = "{self._requested}", but the env is {kind}: use "{fitting}"'
            )
        self.mode = "task" if is_async else "process"

    def _live_template(self) -> ForkServer:
        if self._template is None or not self._template.alive:
            if self._template is not None:
                self._template.close()
            self._package = self._package or pack(self.source)
            self.logs.mkdir(parents=True, exist_ok=True)
            self._template = ForkServer(self._package, HostLog(self.logs, "import"), self._folder)
        return self._template
