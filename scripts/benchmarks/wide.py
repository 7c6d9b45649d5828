"""Each feature at a usual size and at ten times that. The cost for each unit should not grow."""

import argparse
import asyncio
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import uvloop
from gymnasium import spaces

import asyncrl

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from two_cartpoles import TwoCartPoles

SECONDS = 2.0


class Fixed(gymnasium.Env):
    """Costs next to nothing itself: it gives one observation over and over."""

    def __init__(self, space, actions=2, masked=False):
        self.observation_space, self.action_space = space, spaces.Discrete(actions)
        self.observation, self.info = (
            space.sample(),
            {"action_mask": np.arange(actions) % 2} if masked else {},
        )

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observation, self.info

    def step(self, action):
        self.t += 1
        return self.observation, 1.0, self.t == 100, False, self.info


class Crowd:
    def __init__(self, size):
        self.possible_agents, self.one = [f"agent_{i}" for i in range(size)], Fixed(BOX)

    def observation_space(self, agent):
        return BOX

    def action_space(self, agent):
        return self.one.action_space

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents
        return [dict.fromkeys(self.agents, item) for item in self.one.reset()]

    def step(self, actions):
        return [dict.fromkeys(self.agents, item) for item in self.one.step(0)]


class EachStep(asyncrl.Callbacks):
    def on_episode_step(self, episode):
        episode.metrics["reward"] = episode.rewards[-1]


BOX = spaces.Box(-1, 1, (8,))
# For each feature: its unit, the usual number of them, and the settings for any number.
TRAINING = {
    "plain": ("envs", 32, lambda n: {"env": partial(Fixed, BOX), "runners": {"num_envs": n}}),
    "dict": ("keys", 4, lambda n: {"env": partial(Fixed, spaces.Dict({str(i): BOX for i in range(n)}))}),
    "images": (
        "pixels",
        1600,
        lambda n: {"env": partial(Fixed, spaces.Box(0, 255, (40, n // 40, 3), np.uint8))},
    ),
    "masks": ("actions", 50, lambda n: {"env": partial(Fixed, BOX, n, masked=True)}),
    "agents": ("agents", 4, lambda n: {"env": partial(Crowd, n), "algorithm": {"batch_steps": 512}}),
    "lstm": (
        "units",
        32,
        lambda n: {"env": partial(Fixed, BOX), "model": {"memory": "lstm", "memory_size": n}},
    ),
    "callbacks": ("callbacks", 1, lambda n: {"env": partial(Fixed, BOX), "callbacks": [EachStep] * n}),
}


async def training_speed(settings):
    algorithm = {"epochs": 4, "minibatch_size": 512} | settings.pop("algorithm", {})
    usual = {"runners": {"num_envs": 32}, "evaluation": {"interval_steps": 0}, "stop": {"seconds": 600}}
    times = []

    class Clock(asyncrl.Callbacks):
        def on_update_end(self, update):
            times.append((time.monotonic(), update.env_steps))

    settings["callbacks"] = [*settings.get("callbacks", ()), Clock]
    with tempfile.TemporaryDirectory() as run_dir:
        async with asyncrl.open_trainer(
            asyncrl.Config(run_dir=run_dir, algorithm=algorithm, **usual | settings)
        ):
            while len(times) < 3 or times[-1][0] - times[1][0] < SECONDS:
                await asyncio.sleep(0.1)
    return (times[-1][1] - times[1][1]) / (times[-1][0] - times[1][0])


async def checkpoint_seconds(steps):
    """To save a run with a full buffer, and to come back to it."""
    algorithm = {"name": "dqn", "buffer_steps": steps, "warmup_steps": 10**9, "batch_steps": 4096}
    with tempfile.TemporaryDirectory() as run_dir:
        config = asyncrl.Config(
            env=partial(Fixed, BOX),
            run_dir=run_dir,
            algorithm=algorithm,
            runners={"num_envs": 256},
            stop={"seconds": 600},
        )
        async with asyncrl.open_trainer(config) as trainer:
            while trainer.policy.version * 4096 < 1.1 * steps:
                await asyncio.sleep(0.1)
            await trainer.pause()
            began = time.monotonic()
            await trainer.checkpoint()
            saving_s = time.monotonic() - began
        began = time.monotonic()
        async with asyncrl.open_trainer(config):
            return saving_s, time.monotonic() - began


def act_seconds(width):
    with tempfile.TemporaryDirectory() as run_dir:
        settings = {
            "model": {"hidden": [width] * 2},
            "algorithm": {"batch_steps": 64},
            "stop": {"env_steps": 1},
        }
        asyncrl.run(asyncrl.Config(env="CartPole-v1", run_dir=run_dir, **settings))
        policy = asyncrl.load_policy(run_dir)
    return min(timeit.repeat(partial(policy.act, np.zeros(4, "f")), number=500, repeat=5)) / 500


async def agents_sampling_share(num_envs):
    """The speed of sampling two-agent CartPole, and of stepping it bare with random actions."""
    env, steps = TwoCartPoles(), 100_000
    env.reset(seed=1)
    began = time.monotonic()
    for actions in np.random.default_rng(0).integers(2, size=(steps, 2)).tolist():
        env.step(dict(zip(env.agents, actions, strict=False)))
        if not env.agents:
            env.reset()
    bare = steps / (time.monotonic() - began)
    async with asyncrl.open_runner(
        asyncrl.Config(env=TwoCartPoles, runners={"num_envs": num_envs})
    ) as runner:
        await runner.sample(num_steps=5000)
        began = time.monotonic()
        await runner.sample(num_steps=steps)
        return steps / (time.monotonic() - began), bare


def main():
    rows = [*TRAINING, "checkpoint", "act", "sampling"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=rows, help=f"any of {', '.join(rows)}")
    for name in parser.parse_args().rows:
        if name in TRAINING:
            unit, usual, settings = TRAINING[name]
            figures = (
                f"{uvloop.run(training_speed(settings(n))):,.0f} steps/s with {n} {unit}"
                for n in (usual, 10 * usual)
            )
        elif name == "checkpoint":
            times = {n: uvloop.run(checkpoint_seconds(n)) for n in (100_000, 1_000_000)}
            figures = (
                f"{save:.3f} s to save and {load:.2f} s to resume {n:,} steps"
                for n, (save, load) in times.items()
            )
        elif name == "act":
            figures = (f"{act_seconds(n) * 1e6:.0f} us with {n} units" for n in (64, 640))
        else:
            speeds = {n: uvloop.run(agents_sampling_share(n)) for n in (16, 64, 256)}
            figures = (
                f"{ours:,.0f} steps/s, {ours / bare:.2f} of bare, with {n} envs"
                for n, (ours, bare) in speeds.items()
            )
        print(f"{name:<12}{'; '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
