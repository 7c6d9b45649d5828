"""How well the default settings learn: the steps until the last 20 training episodes average a target.

Further flags are those of `asyncrl train`, such as `--algorithm.max-policy-lag 0`.
"""

import argparse
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import asyncrl
from asyncrl.cli.flags import overrides_from
from asyncrl.config.section import merge

EXAMPLES = Path(__file__).parent.parent / "examples"
SEPARATE = {"multi_agent": {"policy_mapping": "per_agent"}}
# The env, the steps allowed, the return to reach within them, and any settings.
SUITE = {
    "ppo-cartpole": ("CartPole-v1", 100_000, 475, {}),
    "ppo-acrobot": ("Acrobot-v1", 300_000, -100, {}),
    "ppo-pendulum": ("Pendulum-v1", 400_000, -250, {}),
    "ppo-cheetah": ("HalfCheetah-v5", 1_000_000, 3000, {}),
    "ppo-hopper": ("Hopper-v5", 1_000_000, 2300, {}),
    "ppo-lander": ("LunarLander-v3", 1_000_000, 240, {}),
    "impala-cartpole": ("CartPole-v1", 1_000_000, 450, {}),
    "dqn-cartpole": ("CartPole-v1", 100_000, 450, {}),
    "dqn-acrobot": ("Acrobot-v1", 200_000, -100, {}),
    "sac-pendulum": ("Pendulum-v1", 20_000, -200, {}),
    "ppo-two-agents": (f"{EXAMPLES}/two_cartpoles.py:TwoCartPoles", 400_000, 900, SEPARATE),
    "ppo-lstm": (f"{EXAMPLES}/memory.py:positions_only", 500_000, 350, {"model": {"memory": "lstm"}}),
    "ppo-frames": (
        f"{EXAMPLES}/memory.py:positions_only",
        500_000,
        350,
        {"connectors": {"env_to_policy": "frame_stack"}},
    ),
}
FOR_A_GPU = {
    "ppo-pong": ("ALE/Pong-v5", 10_000_000, 18, {"runners": {"num_envs": 64}}),
    "sac-cheetah": ("HalfCheetah-v5", 200_000, 5000, {}),
}


class Curve(asyncrl.Callbacks):
    def __init__(self):
        self.points = []

    def on_update_end(self, update):
        if update.episodes >= 20 and update.episode_return is not None:
            self.points.append((update.env_steps, update.episode_return))


def train(settings, seed, overrides):
    with tempfile.TemporaryDirectory() as run_dir:
        usual = {"seed": seed, "run_dir": run_dir, "evaluation": {"interval_steps": 0}}
        return asyncrl.run(asyncrl.Config(**merge(merge(usual, settings), overrides)))


def learn(name, seed, overrides):
    """The run's curve, and its seconds."""
    (env, env_steps, target, settings), curve = (SUITE | FOR_A_GPU)[name], Curve()
    stop = {"env_steps": env_steps, "episode_return": target}
    settings = {
        "env": env,
        "algorithm": {"name": name.split("-")[0]},
        "stop": stop,
        "callbacks": curve,
        **settings,
    }
    summary = train(settings, seed, overrides)
    return [*curve.points, (summary.env_steps, summary.episode_return)], summary.seconds


def cloned(seed):
    with tempfile.TemporaryDirectory() as folder:
        expert, recording = f"{folder}/expert", f"{folder}/expert.episodes"
        asyncrl.run(asyncrl.Config(env="CartPole-v1", seed=seed, run_dir=expert, stop={"eval_return": 500}))
        command = [
            sys.executable,
            "-m",
            "asyncrl",
            "eval",
            expert,
            "--best",
            "--episodes=20",
            "--record",
            recording,
        ]
        subprocess.run(command, check=True, capture_output=True)
        settings = {"algorithm": {"name": "bc", "recording": recording}, "stop": {"env_steps": 100_000}}
        return train(
            {"env": "CartPole-v1", **settings, "evaluation": {"interval_steps": 10**9, "duration": 50}},
            seed + 100,
            {},
        ).eval_return


def flaky_pair(seed):
    settings = {"stop": {"env_steps": 400_000, "eval_return": 800}, "evaluation": {"interval_steps": 10_000}}
    summary = train({"env": f"{EXAMPLES}/two_cartpoles.py:flaky", **SEPARATE, **settings}, seed, {})
    return summary.env_steps if summary.stop_reason == "eval_return" else math.inf


def self_play(seed):
    """The share of games against a random player that are not lost, on the worse side."""
    sys.path.append(str(EXAMPLES))
    from self_play import GAME, play

    with tempfile.TemporaryDirectory() as run_dir:
        asyncrl.run(
            asyncrl.Config(
                env=GAME,
                seed=seed,
                run_dir=run_dir,
                multi_agent={"self_play": True},
                stop={"env_steps": 300_000},
            )
        )
        team = asyncrl.load_policy(run_dir)
    return min(100 - play(team, side, 1000)["lost"] / 10 for side in ("player_1", "player_2"))


OTHERS = {
    "bc-cartpole": (cloned, "evaluation return; target 450"),
    "ppo-flaky-agents": (flaky_pair, "steps to an evaluation sum of 800; target 400,000"),
    "ppo-self-play": (self_play, "% of games not lost, on the worse side; target 95"),
}


def spread(values, digits=0):
    return f"{median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def plot(curves, label, path):
    """`curves` has the points of each run, by a task's name and target."""
    from matplotlib import pyplot, ticker

    columns = min(4, len(curves))
    figure, axes = pyplot.subplots(
        math.ceil(len(curves) / columns),
        columns,
        figsize=(3.2 * columns, 2.2 * math.ceil(len(curves) / columns)),
        layout="constrained",
        squeeze=False,
    )
    for axis in axes.flat[len(curves) :]:
        axis.remove()
    for axis, ((name, target), runs) in zip(axes.flat, curves.items(), strict=False):
        for points in runs:
            axis.plot(*zip(*points, strict=True), linewidth=1)
        axis.axhline(target, color="grey", linestyle="--", linewidth=1)
        axis.set_title(name, fontsize=10)
        axis.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    figure.supxlabel("env steps; one line for each seed, and the target dashed", fontsize=10)
    figure.supylabel(label, fontsize=10)
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rows", nargs="+", default=[*SUITE, *OTHERS], choices=[*SUITE, *OTHERS, *FOR_A_GPU])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", metavar="FILE", help="draw the curves")
    options, flags = parser.parse_known_args()
    curves, seeds = {}, range(options.seeds)
    for name in options.rows:
        if name in OTHERS:
            print(
                f"{name:<17}{spread([OTHERS[name][0](seed) for seed in seeds], 1)} {OTHERS[name][1]}",
                flush=True,
            )
            continue
        _, budget, target, _ = (SUITE | FOR_A_GPU)[name]
        runs, seconds = zip(*(learn(name, seed, overrides_from(flags)) for seed in seeds), strict=True)
        curves[name, target] = runs
        steps = [next((x for x, y in points if y >= target), math.inf) for points in runs]
        print(
            f"{name:<17}{target} after {spread(steps)} of {budget:,} steps; {median(seconds):.1f} s",
            flush=True,
        )
    if options.plot:
        plot(curves, "mean return of the last 20 episodes", options.plot)


if __name__ == "__main__":
    main()
