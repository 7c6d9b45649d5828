"""How well one set of defaults learns on many tasks: the evaluation of each run's last weights.

Runs go side by side, on a core each. Their results are kept in the folder, so the same command goes on where
it stopped. Further flags are those of `asyncrl train`, such as `--algorithm.anneal=false`.
"""

import argparse
import json
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean, geometric_mean, median
from typing import NamedTuple

import gymnasium
from learning import plot, spread, train

import asyncrl
from asyncrl.cli.flags import overrides_from
from asyncrl.machine import usable_cores
from asyncrl.runs.folder import write_atomically

EVALUATIONS = 10
LEAST_SHARE = 0.01
"""What a task that is no better than random play counts as in the score."""


class Task(NamedTuple):
    algorithm: str
    env: str
    steps: int
    target: float
    episodes: int = 20
    """In an evaluation. Where luck decides much of a return, it takes more."""

    @property
    def name(self):
        return f"{self.algorithm}-{self.env.rpartition('-')[0].lower()}"


SUITE = [
    Task("ppo", "CartPole-v1", 100_000, 500),
    Task("ppo", "Acrobot-v1", 100_000, -90, 100),
    Task("ppo", "Pendulum-v1", 100_000, -200, 100),
    Task("ppo", "MountainCar-v0", 300_000, -110, 50),
    Task("ppo", "MountainCarContinuous-v0", 200_000, 88),
    Task("ppo", "Taxi-v4", 300_000, 7, 200),
    Task("ppo", "FrozenLake8x8-v1", 500_000, 0.7, 200),
    Task("ppo", "LunarLander-v3", 1_000_000, 270, 30),
    Task("ppo", "BipedalWalker-v3", 2_000_000, 280),
    Task("ppo", "HalfCheetah-v5", 1_000_000, 6500, 10),
    Task("ppo", "Hopper-v5", 1_000_000, 2600, 10),
    Task("ppo", "Walker2d-v5", 1_000_000, 4500, 10),
    Task("ppo", "Ant-v5", 1_000_000, 3000, 10),
    Task("ppo", "Swimmer-v5", 500_000, 100, 10),
    Task("impala", "LunarLander-v3", 2_000_000, 200),
    Task("dqn", "CartPole-v1", 100_000, 500),
    Task("dqn", "Acrobot-v1", 100_000, -90, 100),
    Task("dqn", "LunarLander-v3", 200_000, 200),
    Task("dqn", "MountainCar-v0", 200_000, -110, 50),
    Task("sac", "Pendulum-v1", 10_000, -200, 100),
    Task("sac", "MountainCarContinuous-v0", 50_000, 90, 10),
    Task("sac", "HalfCheetah-v5", 50_000, 6000, 10),
    Task("sac", "Hopper-v5", 50_000, 2500, 10),
    Task("sac", "Walker2d-v5", 100_000, 3000, 10),
]


class Evaluations(asyncrl.Callbacks):
    def __init__(self):
        self.points = []

    def on_evaluation_end(self, result):
        if result.status == "complete":
            self.points.append((result.env_steps, result.return_mean))


def take_a_core(cores):
    os.sched_setaffinity(0, [cores.get()])


def run(task, seed, flags, path):
    evaluations = Evaluations()
    evaluation = {"interval_steps": task.steps // EVALUATIONS, "duration": task.episodes, "parallel": False}
    settings = {
        "env": task.env,
        "algorithm": {"name": task.algorithm},
        "stop": {"env_steps": task.steps},
        "evaluation": evaluation,
        "callbacks": evaluations,
    }
    seconds = train(settings, seed, overrides_from(flags)).seconds
    result = {"points": evaluations.points, "seconds": seconds, "random": random_return(task)}
    write_atomically(path, json.dumps(result).encode())


def random_return(task):
    env, returns = gymnasium.make(task.env), []
    env.action_space.seed(0)
    for episode in range(task.episodes):
        env.reset(seed=episode)
        total, is_over = 0.0, False
        while not is_over:
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            total, is_over = total + float(reward), terminated or truncated
        returns.append(total)
    return fmean(returns)


def report(task, results):
    """Print the task's row, and return the median seed's share of the way from random play to the target."""
    start = results[0]["random"]
    curves = [[value for _, value in result["points"]] for result in results]
    last = [curve[-1] for curve in curves]
    shares = [(value - start) / (task.target - start) for value in last]
    kept = min((curve[-1] - start) / (max(curve) - start) if max(curve) > start else 0 for curve in curves)
    digits = 2 if abs(task.target) < 10 else 0
    print(
        f"{task.name:<26}{spread(last, digits):<28}{task.target:>7,}{median(shares):>7.0%}"
        f"{min(shares):>7.0%}{kept:>7.0%}{median(result['seconds'] for result in results):>9.0f}"
    )
    return median(shares)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path, help="for one version of the code, and one set of flags")
    parser.add_argument("--tasks", default="", help="a regular expression, such as 'dqn|ppo-hopper'")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", metavar="FILE", help="draw the curves")
    options, flags = parser.parse_known_args()
    if not (tasks := [task for task in SUITE if re.search(options.tasks, task.name)]):
        parser.error(f"--tasks matches none of {', '.join(task.name for task in SUITE)}")
    options.folder.mkdir(parents=True, exist_ok=True)
    record = options.folder / "flags.json"
    if record.exists() and json.loads(record.read_text()) != flags:
        parser.error(f"the results in {options.folder} are of other flags: {record.read_text()}")
    record.write_text(json.dumps(flags))

    seeds = range(options.seeds)
    paths = {(task, seed): options.folder / f"{task.name}-{seed}.json" for seed in seeds for task in tasks}
    context = multiprocessing.get_context("spawn")
    cores = context.SimpleQueue()
    for core in os.sched_getaffinity(0):
        cores.put(core)
    with ProcessPoolExecutor(usable_cores(), context, take_a_core, (cores,)) as pool:
        for job in [pool.submit(run, *key, flags, path) for key, path in paths.items() if not path.exists()]:
            job.result()

    results = {task: [json.loads(paths[task, seed].read_text()) for seed in seeds] for task in tasks}
    print(f"{'task':<26}{'median (range)':<28}{'target':>7}{'share':>7}{'worst':>7}{'kept':>7}{'seconds':>9}")
    shares = [report(task, results[task]) for task in tasks]
    print(f"score {geometric_mean(min(max(share, LEAST_SHARE), 1) for share in shares):.2f}")
    if options.plot:
        curves = {(task.name, task.target): [result["points"] for result in results[task]] for task in tasks}
        plot(curves, "mean return in evaluation", options.plot)


if __name__ == "__main__":
    main()
