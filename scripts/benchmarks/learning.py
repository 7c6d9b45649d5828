"""How well the default settings learn: the mean return of the last 20 training episodes, over seeds.

Further flags are those of `asyncrl train`, such as `--algorithm.max-policy-lag 0`.
"""

import argparse
import math
import tempfile
from statistics import median

import uvloop

import asyncrl
from asyncrl.cli.flags import overrides_from
from asyncrl.config.section import merge

# The env, the steps allowed, and the return to reach within them.
SUITE = {
    "cartpole": ("CartPole-v1", 100_000, 475),
    "acrobot": ("Acrobot-v1", 300_000, -100),
    "pendulum": ("Pendulum-v1", 400_000, -250),
    "cheetah": ("HalfCheetah-v5", 1_000_000, 2000),
    "hopper": ("Hopper-v5", 1_000_000, 2300),
    "lander": ("LunarLander-v3", 1_000_000, 240),
    "pong": ("ALE/Pong-v5", 10_000_000, 18),
}


async def learn(name, seed, overrides):
    """The steps and seconds by which the target was seen to be met, and the final return."""
    env, env_steps, target = SUITE[name]
    reached = (math.inf, math.inf)
    with tempfile.TemporaryDirectory() as run_dir:
        settings = {"env": env, "seed": seed, "run_dir": run_dir, "stop": {"env_steps": env_steps}}
        config = asyncrl.Config(**merge(settings | {"evaluation": {"interval_steps": 0}}, overrides))
        async with asyncrl.open_trainer(config) as trainer:
            async for event in trainer.events():
                if event.type == "progress" and event.episodes >= 20 and event.episode_return >= target:
                    reached = min(reached, (event.env_steps, event.seconds))
            return *reached, (await trainer.wait()).episode_return


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--envs", nargs="+", default=list(SUITE)[:4], choices=SUITE)
    parser.add_argument("--seeds", type=int, default=3)
    options, flags = parser.parse_known_args()
    for name in options.envs:
        runs = [uvloop.run(learn(name, seed, overrides_from(flags))) for seed in range(options.seeds)]
        steps, seconds, final = map(median, zip(*runs, strict=True))
        env, budget, target = SUITE[name]
        outcome = f"by {steps:,} steps and {seconds:.0f} s" if steps < math.inf else "MISSED"
        finals = ", ".join(f"{run[2]:,.0f}" for run in runs)
        print(f"{env:<16}{target} {outcome}; at {budget:,} steps {final:,.0f} ({finals})", flush=True)


if __name__ == "__main__":
    main()
