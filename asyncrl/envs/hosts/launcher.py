"""Starting hosts in the mode that a run's envs need."""

import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from pathlib import Path

import anyio

from asyncrl.actors.thread import run_in_thread
from asyncrl.config import Config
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
    """Resolves `env_mode` and owns the fork server. Building one starts nothing."""

    def __init__(self, factory: EnvFactory, env_mode: str) -> None:
        self.factory = factory
        self._requested = self.mode = env_mode
        self._package: bytes | None = None
        self._fork_server: ForkServer | None = None
        self.logs, self._folder = Path(), Path.cwd()
        self.sharing = Sharing("independent") if factory.is_atari else None
        """Known once two instances have been tried together. ALE's threads would not survive that."""
        if env_mode == "auto":
            self.mode = "task" if factory.looks_async else "process"
        if self.mode == "process":
            try:
                self._package = pack(factory)
            except ConfigError:
                if env_mode != "auto" or isinstance(factory.env, str | type):
                    raise
                self.mode = "task"  # a factory that holds on to live objects may well build async envs

    @asynccontextmanager
    async def running(self, logs: Path) -> AsyncIterator[None]:
        """Start the fork server, if one is needed. Leaving ends it, along with any host that remains."""
        self.logs = logs
        try:
            if self.mode == "process":
                self._running_fork_server()
            yield
        finally:
            if self._fork_server is not None:
                with anyio.CancelScope(shield=True):
                    await run_in_thread(self._fork_server.close)

    def log(self, name: str) -> HostLog:
        return HostLog(self.logs, name)

    def connect(self, memory: SharedMemory, log: HostLog, report: OnReport) -> Connection:
        if self.mode == "process":
            return ProcessConnection(self._running_fork_server(), memory, log, report)
        build = partial(self.factory.build, remote=False)
        awaits = self.mode == "task"
        settings = HostSettings(build, try_together, GLOBAL_GENERATORS, owns_process=False, awaits=awaits)
        return TaskConnection(settings, memory, report)

    def correct_mode(self, *, is_async: bool) -> None:
        """The first env does not suit the mode. Change mode, or raise `ConfigError`."""
        mode = "task" if is_async else "process"
        if self._requested != "auto":
            problem = f"the env is {'async' if is_async else 'not async'}"
            raise ConfigError(f'runners.env_mode = "{self._requested}", but {problem}: use "{mode}"')
        self.mode = mode

    def _running_fork_server(self) -> ForkServer:
        if self._fork_server is None or not self._fork_server.alive:
            if self._fork_server is not None:
                self._fork_server.close()
            self._package = self._package or pack(self.factory)
            self.logs.mkdir(parents=True, exist_ok=True)
            self._fork_server = ForkServer(self._package, HostLog(self.logs, "import"), self._folder)
        return self._fork_server


def launcher_for(config: Config) -> Launcher:
    """Blocks while the user's module is imported. Raises `ConfigError` for a bad env name."""
    return Launcher(EnvFactory(config.env, config.env_config), config.runners.env_mode)


@asynccontextmanager
async def open_launcher(config: Config) -> AsyncIterator[Launcher]:
    """A launcher for envs that belong to no run folder."""
    launcher = await run_in_thread(launcher_for, config)
    with tempfile.TemporaryDirectory(prefix="asyncrl-") as logs:
        async with launcher.running(Path(logs)):
            yield launcher


class Launchers:
    """They are one and the same unless evaluation has an env or env_config of its own."""

    def __init__(self, config: Config) -> None:
        self.training = self.evaluation = launcher_for(config)
        if config.evaluation.env or config.evaluation.env_config:
            try:
                self.evaluation = launcher_for(config.for_evaluation())
                self.evaluation.factory.preload()  # so that a mistake shows now, not hours later
            except ConfigError as error:
                raise ConfigError(f"in [evaluation], {error}") from None

    @asynccontextmanager
    async def running(self, logs: Path) -> AsyncIterator[None]:
        own = nullcontext() if self.evaluation is self.training else self.evaluation.running(logs)
        async with self.training.running(logs), own:
            yield
