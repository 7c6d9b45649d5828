"""Envs with the odd scales and habits of real ones. Hosts import this module, so it stays free of torch."""

import os
import random
import time

import gymnasium
import numpy as np
from gymnasium import spaces

import asyncrl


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


class Spike(Cue):
    """Env 0 gives one huge `observation` or `reward`, at its 103rd step."""

    def __init__(self, context):
        self.context, self.count = context, 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.count += 1
        if (self.context.env_index, self.count) != (0, 103):
            return observation, reward, *rest
        observation[:] = self.context.get("observation", observation)
        return observation, self.context.get("reward", reward), *rest


class Rescaled(Cue):
    """Its cue comes with noise, and in other units once it has taken `after` steps."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(self, factor=1.0, shift=0.0, pay=1.0, after=0):
        self.factor, self.shift, self.unit, self.steps_left = factor, shift, pay, after

    def see(self):
        self.steps_left -= 1
        seen = super().see() + self.np_random.normal(0, 0.1, 2)
        return seen * self.factor + self.shift if self.steps_left < 0 else seen

    def pay(self, action):
        return self.unit * super().pay(action)


class RescaledThrottle(Rescaled):
    action_space = Throttle.action_space

    def pay(self, action):
        return self.unit * Throttle.pay(self, action)


class Lottery(Cue):
    """Action 0 pays 1. Action 1 pays a million one time in 200, which is better."""

    steps = 1

    def pay(self, action):
        return 1e6 * float(self.np_random.random() < 0.005) if action else 1.0


class Target(Cue):
    def __init__(self, good=0, scale=1.0):
        self.good, self.scale = good, scale

    def pay(self, action):
        return self.scale * float(action == self.good)


class Crowd:
    """A `Cue` for each of many agents. At its `spike`th step, one of them sees and is paid 1e30."""

    def __init__(self, agents=3, spike=None):
        self.possible_agents, self.spike, self.count = [f"agent_{i}" for i in range(agents)], spike, 0

    def observation_space(self, agent):
        return Cue.observation_space

    def action_space(self, agent):
        return Cue.action_space

    def see(self):
        self.cues = self.random.integers(2, size=len(self.possible_agents))
        rows = np.float32([2 * self.cues - 1, self.random.normal(size=len(self.cues))]).T
        return dict(zip(self.possible_agents, rows, strict=True))

    def reset(self, seed=None, options=None):
        self.random, self.t, self.agents = np.random.default_rng(seed), 0, self.possible_agents
        return self.see(), {}

    def step(self, actions):
        self.t, self.count, agents = self.t + 1, self.count + 1, self.agents
        rewards = {agent: float(actions[agent] == cue) for agent, cue in zip(agents, self.cues, strict=True)}
        seen = self.see()
        if self.count == self.spike:
            seen[agents[0]][:] = rewards[agents[0]] = 1e30
        self.agents = agents if self.t < 10 else []
        return seen, rewards, dict.fromkeys(agents, self.t == 10), dict.fromkeys(agents, False), {}

    def close(self):
        pass


def faulty_crowd(context):
    faults = (asyncrl.Fault(**fault) for fault in context["faults"])
    return asyncrl.inject_faults(Crowd(context["agents"], context.get("spike")), *faults, context=context)


_ONE_ENV, _WORLD, _GENERATOR = Cue(), {}, np.random.default_rng()


def same_object():
    return _ONE_ENV


class StatePerProcess(Cue):
    cue = property(lambda self: _WORLD["cue"], lambda self, value: _WORLD.update(cue=value))


class ModuleGenerator(Cue):
    def see(self):
        return np.float32([0, _GENERATOR.random()])


class Configured(Cue):
    """It takes its settings as highway-env's envs do."""

    metadata = {"render_modes": ["ansi"]}  # noqa: RUF012

    def __init__(self, config=None, render_mode=None):
        self.steps, self.render_mode = (config or {}).get("steps", 10), render_mode

    def pay(self, action):
        return 2.0 if self.render_mode else 1.0


def registered_in_a_factory():
    return gymnasium.make("OwnPole-v0")


class MaskMethod(Cue):
    """Pays 1 for an action that is allowed, as two of the eight are."""

    action_space = spaces.Discrete(8)

    def see(self):
        self.allowed = np.arange(8) // 2 == self.np_random.integers(4)
        return super().see()

    def action_masks(self):
        return self.allowed

    def pay(self, action):
        return float(self.allowed[action])


class MaskInInfo(MaskMethod):
    action_masks = None

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"action_masks": self.allowed}

    def step(self, action):
        return *super().step(action)[:4], {"action_masks": self.allowed}


def wrapped_mask_method():
    return gymnasium.wrappers.TimeLimit(MaskMethod(), 100)


def vector_of_mask_methods():
    return gymnasium.vector.SyncVectorEnv([MaskMethod] * 2)


class OddFlag(Cue):
    def __init__(self, flag):
        self.flag = flag

    def step(self, action):
        return *super().step(action)[:2], self.flag, False, {}


class ObjectRow(Cue):
    def see(self):
        return super().see().astype(object)


class BareNumber(Cue):
    observation_space = spaces.Box(-1, 1, (1,), np.float32)

    def see(self):
        return 2.0 * self.cue - 1


class Chdir(Cue):
    def __init__(self):
        os.chdir("model_files")


class Slow(Cue):
    """The envs in `slots` wait at each reset, or at each step after their 50th. All note their process."""

    def __init__(self, context):
        self.context, self.count = context, 0

    def wait(self, phase):
        if phase == self.context["phase"] and self.context.env_index in self.context["slots"]:
            time.sleep(0.02)

    def reset(self, *, seed=None, options=None):
        self.wait("reset")
        return super().reset(seed=seed)

    def step(self, action):
        if (count := self.count) > 50:
            self.wait("step")
        self.count = count + 1
        return super().step(action)

    def process(self):
        return os.getpid()


def vector_with_listed_infos():
    envs = gymnasium.vector.SyncVectorEnv([Cue] * 2, autoreset_mode=gymnasium.vector.AutoresetMode.SAME_STEP)
    return gymnasium.wrappers.vector.DictInfoToList(envs)


def wide_vector():
    return gymnasium.vector.SyncVectorEnv([Cue] * 3)


class Coin(Cue):
    """Whatever the policy does, it gets 1 within 30 steps four times in five, or else 0 after 200."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.goal = self.np_random.integers(5, 30) if self.np_random.random() < 0.8 else -1
        return result

    def step(self, action):
        self.t += 1
        return self.see(), float(self.t == self.goal), bool(self.t == self.goal), self.t == 200, {}


class Diverges(Cue):
    """It pays 1 a step. In episodes with an odd seed, its fourth step fails, every time."""

    def reset(self, *, seed=None, options=None):
        self.fails = seed % 2
        return super().reset(seed=seed)

    def pay(self, action):
        if self.fails and self.t == 3:
            raise FloatingPointError("the solver diverged")
        return 1.0


class Cliff(Cue):
    """Action 0 pays 0.5. Action 1 pays 1, and one time in five the simulator fails, whatever the seed."""

    def pay(self, action):
        if action and _GENERATOR.random() < 0.2:
            raise FloatingPointError("the simulator blew up")
        return 1.0 if action else 0.5


class GlobalRandom(Cue):
    def pay(self, action):
        return np.random.random() + random.random()


class SlowStart(Cue):
    def __init__(self, build_s=0):
        time.sleep(build_s)


class SlowFailure(Cue):
    def step(self, action):
        time.sleep(0.4)
        raise ConnectionError("the simulator does not answer")


class Busy(Cue):
    def step(self, action):
        until = time.process_time() + 0.01
        while time.process_time() < until:
            pass
        return super().step(action)
