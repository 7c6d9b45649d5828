"""Looking for growing memory in one env, in the process where training would put it."""

from typing import Any

from msgspec import Struct

from asyncrl.config import Config
from asyncrl.envs.check.random_play import open_random_player
from asyncrl.envs.hosts.launcher import Launcher
from asyncrl.leaks import Leak, LeakFinder

_ROUNDS = 8
_MOST_S = 60.0
_finders: list[LeakFinder] = []
"""In the env's process, the one that is at work."""


class LeakReport(Struct):
    leaks: list[Leak]
    steps: int
    episodes: int


async def find_leaks(config: Config, launcher: Launcher, horizon: int | None) -> LeakReport:
    """Take `horizon` steps. Without one, take 8,000, or as many as a minute allows."""
    steps, limit_s = max(2, (horizon or 8000) // _ROUNDS), float("inf") if horizon else _MOST_S / _ROUNDS
    async with open_random_player(config, launcher) as walker:
        await walker.start(config.seed)
        await walker.pool.ask(_begin)
        steps, taken = len(await walker.walk(steps, limit_s)), 0  # a warm-up, for caches and lazy imports
        walker.episodes = 0
        for round_ in range(_ROUNDS + 1):
            taken += len(await walker.walk(steps, float("inf"))) if round_ else 0
            # What an env keeps for one episode is no leak, unless its episodes never end.
            if len(walker.resets) > 1:
                await walker.reset()
            walker.steps.clear()
            del walker.resets[2:]
            await walker.pool.ask(_mark)
        [leaks] = await walker.pool.ask(_finish)
    return LeakReport(leaks, taken, walker.episodes)


def _begin(env: Any) -> None:
    _finders.append(LeakFinder())


def _mark(env: Any) -> None:
    _finders[-1].mark()


def _finish(env: Any) -> list[Leak]:
    return _finders.pop().finish()
