"""Envs that strain a run's output, memory or patience. Hosts import this module, so it is free of torch."""

import asyncio
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.toys import Async, Constant


class Sized(gymnasium.Env):
    """Observations of `floats` random numbers, and `actions` to choose from."""

    def __init__(self, floats=1, actions=2):
        self.observation_space = spaces.Box(0, 1, (floats,), np.float32)
        self.action_space = spaces.Discrete(actions)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def observe(self):
        return self.np_random.random(self.observation_space.shape, np.float32)

    def step(self, action):
        self.t += 1
        return self.observe(), 1.0, self.t == 100, False, {}


class Talkative(Sized):
    def step(self, action):
        print("stepping " * 10, flush=True)
        return super().step(action)


class SlowToClose(Constant):
    """It makes the file `closing`, and waits until that is removed."""

    def close(self):
        Path("closing").touch()
        while Path("closing").exists():
            time.sleep(0.01)


class KillsItsProcess(Constant):
    def step(self, action):
        os.kill(os.getpid(), signal.SIGKILL)


class SwallowsCancel(Async):
    """In its first life, its 50th step makes the file `stuck`, and then retries for ever."""

    def __init__(self, context):
        super().__init__(Constant())
        self.steps_left = -1 if context.restarts else 50

    async def step(self, action):
        self.steps_left -= 1
        while self.steps_left == 0:
            Path("stuck").touch()
            with suppress(BaseException):
                await asyncio.sleep(0.2)
        return await super().step(action)
