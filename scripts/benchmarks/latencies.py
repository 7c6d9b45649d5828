"""How soon things happen: restarts, the host loop's turns, cancelling, and learning under faults."""

import asyncio
import os
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median, quantiles
from unittest import mock

import gymnasium
import uvloop
from contenders import asyncrl_evaluated, measure

import asyncrl

DEADLINE_S = 1.0
TRAINED = {
    "an MLP, as it is traced, compiled and loaded": {"env": "CartPole-v1", "algorithm": {"compile": True}},
    "a CNN": {"env": "ALE/Pong-v5"},
}


class Stamped(gymnasium.Wrapper):
    """Writes down when it begins each step."""

    def __init__(self, env, path):
        super().__init__(env)
        self.file = path.open("a", buffering=1)

    def step(self, action):
        print(time.monotonic(), file=self.file)
        return self.env.step(action)


def failing(context):
    """Slot 0 fails at its 100th step, and takes its host down."""
    fault = asyncrl.Fault(context["kind"], at_call=100, slots=[0])
    env = asyncrl.inject_faults(gymnasium.make("CartPole-v1"), fault, context=context)
    return env if context.env_index else Stamped(env, Path(context["folder"], f"{context.restarts}.times"))


async def recovery_s(kind, folder):
    """From the start of the step that failed, to the first step of the replacement."""
    config = asyncrl.Config(
        env=failing,
        env_config={"kind": kind, "folder": folder},
        run_dir=folder,
        faults={"step_timeout_s": DEADLINE_S},
        stop={"seconds": 8},
    )
    await asyncrl.train(config)
    paths = sorted(Path(folder).glob("*.times"), key=lambda path: int(path.stem))
    lives = [times for path in paths if (times := [float(line) for line in path.read_text().split()])]
    return [later[0] - earlier[-1] for earlier, later in pairwise(lives)]


async def loop_lag_s(settings, folder):
    """How late a 5 ms timer fires while training, and how long cancelling then takes."""
    lags = []
    config = asyncrl.Config(run_dir=folder, runners={"num_envs": 64}, stop={"seconds": 600}, **settings)

    async def host_app():
        async with asyncrl.open_trainer(config):
            while True:
                before = time.monotonic()
                await asyncio.sleep(0.005)
                lags.append(time.monotonic() - before - 0.005)

    task = asyncio.create_task(host_app())
    await asyncio.sleep(60 if config.algorithm.compile is True else 20)
    task.cancel()
    cancelled = time.monotonic()
    await asyncio.wait([task])
    return quantiles(lags, n=100)[-1], max(lags), time.monotonic() - cancelled


def in_folder(measurement, argument):
    with tempfile.TemporaryDirectory() as folder:
        return uvloop.run(measurement(argument, folder))


def main():
    for kind, target in (("segfault", 0.25), ("stall", DEADLINE_S + 0.5)):
        gaps = in_folder(recovery_s, kind)
        print(f"{kind}: stepping again after {median(gaps):.3f} s; target {target}")
        print(f"  the worst of {len(gaps)} took {max(gaps):.3f} s")
    for name, settings in TRAINED.items():
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, XDG_CACHE_HOME=cache):
            p99, worst, cancel_s = in_folder(loop_lag_s, settings)
        print(f"{name}: loop lag p99 {p99 * 1e3:.1f} ms; target 20")
        print(f"  the worst was {worst * 1e3:.0f} ms, and cancelling took {cancel_s:.2f} s")
    for score, target in ((180, "8 s"), (450, "300,000 steps")):
        runs = []
        for seed in range(3):
            launched = time.time()
            steps = measure(asyncrl_evaluated, seed, score)
            runs.append((time.time() - launched, steps))
        seconds, steps = map(median, zip(*runs, strict=True))
        print(f"flaky CartPole evaluates at {score}; target {target}")
        print(f"  {seconds:.1f} s from launch to exit, and {steps:,.0f} steps")


if __name__ == "__main__":
    main()
