"""Envs with known answers. Hosts import this module, so it stays free of torch."""

import asyncio
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

import asyncrl


class Ledger(gymnasium.Env):
    """Observes (slot, life, episode, t), pays 1 a step, and writes down all that happens to it.

    It reuses its observation buffer and scribbles on its action, as real envs do.
    """

    observation_space = spaces.Box(0, np.inf, (4,), np.float64)
    action_space = spaces.Box(-2, 2, (1,), np.float32)

    def __init__(self, context):
        self.context, self.length, self.level = context, context.get("length", 3), 0
        self.buffer = np.array([context.env_index, context.restarts, -1, 0], np.float64)
        self.write("create", context=vars(context), items=list(context), torch="torch" in sys.modules)

    def write(self, what, **details):
        if "ledger" in self.context:
            entry = {
                "what": what,
                "at": self.buffer.tolist(),
                "pid": os.getpid(),
                "time": time.time(),
                **details,
            }
            with (Path(self.context["ledger"]) / f"{self.context.env_index}.jsonl").open("a") as file:
                file.write(json.dumps(entry) + "\n")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.buffer[2:] = self.buffer[2] + 1, 0
        self.write("reset", seed=seed, level=self.level)
        return self.buffer, {}

    def step(self, action):
        time.sleep(self.context.get("step_s", 0))
        self.write("step", action=float(action[0]))
        action[0] = 99
        self.buffer[3] += 1
        ended, flags = self.buffer[3] == self.length, self.context.get("ends", "terminated")
        info = {"is_success": True, "note": "text"} if ended else {}
        return self.buffer, 1.0, ended and flags != "truncated", ended and flags != "terminated", info

    def close(self):
        self.write("close")

    def raise_level(self, by):
        self.level += by
        return self.context.env_index, self.level


class Async:
    """Any env, at the far end of a connection."""

    def __init__(self, env, latency_s=0.0):
        self.env, self.latency_s = env, latency_s
        self.observation_space, self.action_space = env.observation_space, env.action_space

    async def reset(self, *, seed=None):
        return self.env.reset(seed=seed)

    async def step(self, action):
        await asyncio.sleep(self.latency_s)
        return self.env.step(action)

    async def close(self):
        self.env.close()


def faulty(context):
    faults = (asyncrl.Fault(**fault) for fault in context.get("faults", ()))
    return asyncrl.inject_faults(Ledger(context), *faults, context=context)


def faulty_async(context):
    faults = (asyncrl.Fault(**fault) for fault in context.get("faults", ()))
    return asyncrl.inject_faults(
        Async(Ledger(context), context.get("latency_s", 0)), *faults, context=context
    )


def vector(context):
    """Three Ledgers, whose episodes last 3, 4 and 5 steps."""

    def one(place):
        return lambda: Ledger(
            asyncrl.EnvContext({"length": 3 + place}, env_index=3 * context.env_index + place)
        )

    return gymnasium.vector.SyncVectorEnv([one(i) for i in range(3)], autoreset_mode=context["mode"])


class Constant(gymnasium.Env):
    """The same observation and a reward of 1, for `length` steps."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=5, terminates=False):
        self.length, self.terminates = length, terminates

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.t += 1
        ended = self.t == self.length
        return np.ones(1, np.float32), 1.0, ended and self.terminates, ended and not self.terminates, {}


class ShortOrLong(Constant):
    """An episode lasts 5 steps or 500, by its seed."""

    def reset(self, *, seed=None, options=None):
        self.length = 500 if seed % 2 else 5
        return super().reset()


class Sampled(gymnasium.Env):
    """Random observations from any space. It insists on actions that fit their space exactly."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.t = 0
        return self.observe(), {}

    def observe(self):
        observation = self.observation_space.sample()
        return dict(reversed(observation.items())) if isinstance(observation, dict) else observation

    def step(self, action):
        assert_fits(self.action_space, action)
        self.t += 1
        return self.observe(), 1.0, self.t == 4, False, {}


def assert_fits(space, action):
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key in space.keys() if isinstance(space, spaces.Dict) else range(len(space)):
            assert_fits(space[key], action[key])
    else:
        assert (action.dtype, action.shape) == (space.dtype, space.shape), (action, space)
        assert space.contains(np.asarray(action) if isinstance(space, spaces.Box) else action), (
            action,
            space,
        )


class Masked(gymnasium.Env):
    """Pays for the allowed action that `target` shows. A forbidden action is an error."""

    action_space = spaces.Discrete(4, start=2)

    def __init__(self, where="observation", empty_at=None):
        self.where, self.empty_at = where, empty_at
        parts = {"target": spaces.Discrete(4), "noise": spaces.Box(1e6, 1e6 + 1, (2,), np.float64)}
        mask = {"action_mask": spaces.MultiBinary(4)} if where == "observation" else {}
        self.observation_space = spaces.Dict(parts | mask)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe()

    def observe(self):
        self.target, self.mask = self.np_random.integers(4), self.np_random.integers(2, size=4, dtype=np.int8)
        self.mask[self.target] = 1
        if self.t in (4, self.empty_at):
            self.mask[:] = 0
        observation, mask = (
            {"target": self.target, "noise": 1e6 + self.np_random.random(2)},
            {"action_mask": self.mask},
        )
        return (observation | mask, {}) if self.where == "observation" else (observation, mask)

    def step(self, action):
        assert self.mask[action - 2], "a forbidden action"
        reward, self.t = float(action - 2 == self.target), self.t + 1
        observation, info = self.observe()
        return observation, reward, self.t == 4, False, info


class WithChildren(Ledger):
    """Starts a child and a daemon, and never ends them."""

    def __init__(self, context):
        super().__init__(context)
        child = subprocess.Popen(["sleep", "600"])
        script = (
            "import subprocess as s; print(s.Popen(['sleep', '600'], start_new_session=True, stdout=-3).pid)"
        )
        daemon = int(subprocess.check_output([sys.executable, "-S", "-c", script]))
        self.write("children", pids=[child.pid, daemon])


def faulty_parent(context):
    faults = (asyncrl.Fault(**fault) for fault in context.get("faults", ()))
    return asyncrl.inject_faults(WithChildren(context), *faults, context=context)


class Pixels(Sampled):
    def __init__(self, side=84):
        super().__init__(spaces.Box(0, 255, (4, side, side), np.uint8), spaces.Discrete(3))


class Halves(gymnasium.Env):
    """Pays for saying which half of the image is bright."""

    observation_space = spaces.Box(0, 255, (36, 36, 3), np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.half, self.image = seed % 2, np.zeros((36, 36, 3), np.uint8)
        self.image[18 * self.half : 18 * (self.half + 1)] = 255
        return self.image, {}

    def step(self, action):
        return self.image, float(action == self.half), True, False, {}


class Broken(Constant):
    def step(self, action):
        return 1 / 0


def read_ledger(folder, what=None):
    """Every whole entry, oldest first."""
    lines = (
        line for path in Path(folder).glob("*.jsonl") for line in path.read_text().splitlines(keepends=True)
    )
    entries = [json.loads(line) for line in lines if line.endswith("\n")]
    return sorted((e for e in entries if what in (None, e["what"])), key=lambda entry: entry["time"])
