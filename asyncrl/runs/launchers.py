"""The launchers of a run's training envs and of its evaluation envs."""

import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path

from asyncrl.actors.thread import run_in_thread
from asyncrl.config import Config
from asyncrl.envs.factory import EnvFactory
from asyncrl.envs.hosts.launcher import Launcher
from asyncrl.errors import ConfigError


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
                self.evaluation.source.preload()  # so that a mistake shows now, not hours later
            except ConfigError as error:
                raise ConfigError(f"in [evaluation], {error}") from None

    @asynccontextmanager
    async def running(self, logs: Path) -> AsyncIterator[None]:
        own = nullcontext() if self.evaluation is self.training else self.evaluation.running(logs)
        async with self.training.running(logs), own:
            yield
