"""Random play on one env instance, for `asyncrl check`."""

import hashlib
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import numpy as np
from msgspec.structs import replace

from asyncrl.config import Config
from asyncrl.envs.hosts.launcher import Launcher
from asyncrl.envs.hosts.messages import Done
from asyncrl.envs.identities import EnvIdentities
from asyncrl.envs.pool import EnvPool, open_pool
from asyncrl.envs.random_actions import random_actions
from asyncrl.envs.results import Results
from asyncrl.envs.shared_memory import TERMINATED


class RandomPlayer:
    """Takes random actions that the masks allow, and times the calls."""

    latest: Results

    def __init__(self, pool: EnvPool) -> None:
        self.pool, self._slots = pool, np.arange(pool.size)
        self.resets: list[Done] = []
        self.steps: list[Done] = []
        self.episodes, self.masked = 0, False
        self.on_results: Callable[[Results], None] | None = None
        self._seed, self._random = 0, np.random.default_rng(0)

    async def start(self, seed: int) -> bytes:
        """Reset, and return a digest of the result. The actions that follow are the same for every seed."""
        self._seed, self._random = seed, np.random.default_rng(0)
        return await self.reset()

    async def reset(self) -> bytes:
        self.pool.reset(self._slots, self._seed)
        self._seed += 1000
        return await self._tick(self.resets)

    async def play(self, steps: int, limit_s: float) -> list[bytes]:
        """Take `steps` steps, or as many as `limit_s` allows, and return a digest of what each gave."""
        trace, deadline = list[bytes](), time.monotonic() + limit_s
        while len(trace) < steps and (len(trace) < 2 or time.monotonic() < deadline):
            ended = self.latest.outcomes >= TERMINATED
            if ended.any():  # resetting all the sub-envs suits every autoreset mode
                self.episodes += int(ended.sum())
                await self.reset()
            self.pool.step(self._slots, random_actions(self.pool.spec, self.latest, self._random))
            trace.append(await self._tick(self.steps))
        return trace

    async def _tick(self, timings: list[Done]) -> bytes:
        pool = self.pool
        while not len((results := pool.collect()[0]).slots):
            pool.submit()
            await pool.wait()
        assert pool.last_tick is not None
        timings.append(pool.last_tick)
        self.latest, parts = results, results.parts
        self.masked |= not all(part.masks.all() for part in parts)
        if self.on_results is not None:
            self.on_results(results)
        arrays = (array for part in parts for array in (*part.observations.values(), part.rewards))
        return hashlib.sha1(b"".join(array.tobytes() for array in arrays)).digest()


@asynccontextmanager
async def open_random_player(config: Config, launcher: Launcher) -> AsyncIterator[RandomPlayer]:
    """The first fault raises `EnvError`."""
    faults = replace(config.faults, restart_envs=False, recycle_episodes=None)
    # Only one is built. The number just says that there will be others, so that two are tried together.
    runners = replace(config.runners, num_envs=max(2, config.runners.num_envs))
    config = replace(config, faults=faults, runners=runners)
    async with open_pool(config, EnvIdentities.split(1, 1, config.seed)[0], launcher, lambda _: None) as pool:
        await pool.call_envs(callable)  # which waits until the host is idle
        pool.collect()  # the `EnvChange` that says that the env is ready
        pool.timed = True
        yield RandomPlayer(pool)
