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
    steps = max(2, (horizon or 8000) // _ROUNDS)
    limit_s = float("inf") if horizon else _MOST_S / _ROUNDS
    async with open_random_player(config, launcher) as player:
        await player.start(config.seed)
        await player.pool.call_envs(_begin)
        steps = len(await player.play(steps, limit_s))  # a warm-up, for caches and lazy imports
        player.episodes = taken = 0
        for round_ in range(_ROUNDS + 1):
            if round_:
                taken += len(await player.play(steps, float("inf")))
            # What an env keeps for one episode is no leak, unless its episodes never end.
            if len(player.resets) > 1:
                await player.reset()
            player.steps.clear()
            del player.resets[2:]
            await player.pool.call_envs(_mark)
        [leaks] = await player.pool.call_envs(_finish)
    return LeakReport(leaks, taken, player.episodes)


def _begin(env: Any) -> None:
    _finders.append(LeakFinder())


def _mark(env: Any) -> None:
    _finders[-1].mark()


def _finish(env: Any) -> list[Leak]:
    return _finders.pop().finish()
