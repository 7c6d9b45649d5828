"""Envs with the odd scales and habits of real ones. Hosts import this module, so it stays free of torch."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Cue(gymnasium.Env):
    """Pays 1 a step for repeating a cue. The best return is `steps`, and chance is half of that."""

    observation_space = spaces.Box(-1, 1, (2,), np.float32)
    action_space = spaces.Discrete(2)
    steps = 10

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue = 0, int(self.np_random.integers(2))
        return self.see(), {}

    def step(self, action):
        reward = self.pay(action)
        self.t, self.cue = self.t + 1, int(self.np_random.integers(2))
        return self.see(), reward, self.t >= self.steps, False, {}

    def see(self):
        return np.float32([2 * self.cue - 1, 0])

    def pay(self, action):
        return float(action == self.cue)


class TinyFeature(Cue):
    def see(self):
        return np.float32([(2 * self.cue - 1) * 1e-7, self.np_random.uniform(-1, 1)])


class PriceWindow(Cue):
    """Assets by days by four prices and a volume. One asset's last prices show the cue."""

    observation_space = spaces.Box(0, 5000, (5, 5, 5), np.float32)
    steps = 1

    def see(self):
        window = self.np_random.normal(100, 0.1, (5, 5, 5))
        window[..., 4] = self.np_random.uniform(1000, 4000, (5, 5))
        window[0, -1, :4] += 2 * self.cue - 1
        return window.astype(np.float32)


class DimImage(Cue):
    """Pixels of 0 and 1, in a space that goes up to 255."""

    steps = 1

    def __init__(self, dtype="float32"):
        self.observation_space = spaces.Box(0, 255, (6, 6, 1), np.dtype(dtype))

    def see(self):
        image = np.zeros((6, 6, 1), self.observation_space.dtype)
        image[self.np_random.integers(6), 3 * self.cue + self.np_random.integers(3)] = 1
        return image


class Throttle(Cue):
    action_space = spaces.Box(0, 200, (1,), np.float32)

    def pay(self, action):
        return -abs(float(action[0]) - (40, 160)[self.cue]) / 120


def clipped_throttle():
    return gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.wrappers.ClipAction(Throttle()))


def wrapped(wrapper="NormalizeObservation"):
    return gymnasium.wrappers.TimeLimit(getattr(gymnasium.wrappers, wrapper)(Cue()), 100)
