"""The workloads on which asyncrl and its peers are compared, and the envs that they need."""

import asyncio
import math
import random
import time
from dataclasses import dataclass, field

import gymnasium

SLOW_MEDIAN_S = 0.005
SLOW_MEAN_S = SLOW_MEDIAN_S * math.exp(0.5)


@dataclass(frozen=True)
class Workload:
    """PPO with separate 64x64 tanh nets (a shared Nature CNN for Pong), and no evaluation.

    Or else DQN or SAC with ReLU nets, where `minibatch_size` is the size of a sample.
    """

    env: str
    num_envs: int
    batch_steps: int = 2048
    minibatch_size: int = 512
    env_config: dict = field(default_factory=dict)
    against: str | float = "peers"
    """The yardstick: the fastest of the "peers", another workload, or a limit in steps a second."""
    target: float | None = None
    algorithm: str = "ppo"
    updates_per_step: float | None = None
    epochs: int = 4
    hidden: tuple = (64, 64)


def sac(env, width, target):
    replay = {"minibatch_size": 256, "updates_per_step": 1}
    return Workload(env, 16, algorithm="sac", hidden=(width, width), target=target, **replay)


def waiting(num_envs, latency_s, target=None):
    config = {"latency_s": latency_s}
    return Workload(
        "workloads:Remote", num_envs, env_config=config, against=num_envs / latency_s, target=target
    )


WORKLOADS = {
    "cartpole": Workload("CartPole-v1", 64, target=2),
    "cheetah": Workload("HalfCheetah-v5", 32, target=2),
    "ppo-default": Workload("Pendulum-v1", 16, minibatch_size=256, epochs=10, target=2.5),
    "sac-small": sac("Pendulum-v1", 64, target=1.25),
    "sac": sac("HalfCheetah-v5", 256, target=1.25),
    "dqn": Workload("CartPole-v1", 8, minibatch_size=64, target=2, algorithm="dqn", updates_per_step=0.25),
    "pong": Workload("ALE/Pong-v5", 64, 4096, 1024, {"repeat_action_probability": 0.0}, hidden=()),
    "flaky": Workload("FlakyCartPole-v1", 64, against="cartpole", target=0.8),
    "slow": Workload("workloads:slow_cartpole", 32, against=32 / SLOW_MEAN_S, target=0.9),
    "async256": waiting(256, 0.02, target=0.85),
    "async1024": waiting(1024, 0.02),
    "async1024slow": waiting(1024, 0.1, target=0.9),
    "evaluated": Workload("CartPole-v1", 64, against="cartpole", target=0.9),
}
"""`evaluated` is cartpole with the default evaluation and checkpoints switched on."""


class Sleepy(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(SLOW_MEDIAN_S * random.lognormvariate(0, 1))
        return self.env.step(action)


def slow_cartpole():
    return Sleepy(gymnasium.make("CartPole-v1"))


class Remote:
    """CartPole at the far end of a connection."""

    def __init__(self, latency_s):
        self.env, self.latency_s = gymnasium.make("CartPole-v1"), latency_s
        self.observation_space, self.action_space = self.env.observation_space, self.env.action_space

    async def reset(self, *, seed=None):
        return self.env.reset(seed=seed)

    async def step(self, action):
        await asyncio.sleep(self.latency_s)
        return self.env.step(action)

    async def close(self):
        self.env.close()
