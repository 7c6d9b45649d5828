"""How well the default settings learn: the mean return of the last 20 training episodes, over seeds.

Further flags are those of `asyncrl train`, such as `--algorithm.max-policy-lag 0`.
"""

import argparse
import math
import tempfile
from statistics import median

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


def learn(name, seed, overrides, *, to_target):
    env, env_steps, target = SUITE[name]
    stop = {"env_steps": env_steps, "episode_return": target if to_target else None}
    with tempfile.TemporaryDirectory() as run_dir:
        settings = {
            "env": env,
            "seed": seed,
            "run_dir": run_dir,
            "stop": stop,
            "evaluation": {"interval_steps": 0},
        }
        return asyncrl.run(asyncrl.Config(**merge(settings, overrides)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--envs", nargs="+", default=list(SUITE)[:4], choices=SUITE)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--final", action="store_true", help="use up the steps, rather than stop at the target"
    )
    options, flags = parser.parse_known_args()
    for name in options.envs:
        env, budget, target = SUITE[name]
        runs = [
            learn(name, seed, overrides_from(flags), to_target=not options.final)
            for seed in range(options.seeds)
        ]
        if options.final:
            returns = [run.episode_return for run in runs]
            outcome = (
                f"{median(returns):,.0f} after {budget:,} steps ({min(returns):,.0f} to {max(returns):,.0f})"
            )
        else:
            steps, seconds = (
                median(getattr(run, key) if run.stop_reason == "episode_return" else math.inf for run in runs)
                for key in ("env_steps", "seconds")
            )
            outcome = (
                f"{target} after {steps:,} steps and {seconds:.1f} s"
                if steps < math.inf
                else f"{target} MISSED"
            )
        print(f"{env:<16}{outcome}", flush=True)


if __name__ == "__main__":
    main()
