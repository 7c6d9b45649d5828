"""Train for a long time under every kind of fault, and check that memory and descriptors stay flat."""

import argparse
import asyncio
import math
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from statistics import median

import gymnasium
import psutil
import uvloop

import asyncrl
from asyncrl import Fault
from asyncrl.envs.check.leaks import LeakFinder

RESTARTS_A_MINUTE = 100
ALLOWED_GROWTH = 1.05
FAULTS = [
    *(Fault(kind, "step", 2e-4) for kind in ("crash", "nan")),
    *(Fault(kind, "step", 1e-5) for kind in ("segfault", "exit", "stall")),
    *(Fault(kind, "reset", 2e-3) for kind in ("crash", "nan", "segfault", "exit", "stall")),
    *(
        Fault(kind, phase, 5e-3)
        for kind in ("crash", "segfault", "exit", "stall")
        for phase in ("create", "close")
    ),
]


def make_env(context):
    return asyncrl.inject_faults(gymnasium.make("CartPole-v1"), *FAULTS, context=context)


def usage():
    """Megabytes and descriptors of the trainer, and megabytes and number of all the other processes."""
    trainer, others = psutil.Process(), []
    for child in trainer.children(recursive=True):
        with suppress(psutil.Error):
            others.append(child.memory_full_info().pss / 1e6)
    return trainer.memory_info().rss / 1e6, trainer.num_fds(), sum(others), len(others)


async def soak(seconds, run_dir):
    """The time counts from when the step is compiled, since the compiler's memory comes and goes."""
    config = asyncrl.Config(
        env=make_env,
        run_dir=run_dir,
        runners={"num_envs": 32, "num_env_runners": 2, "envs_per_host": 8},
        faults={"step_timeout_s": 1, "reset_timeout_s": 1, "start_timeout_s": 2},
        algorithm={"compile": True},
        stop={"seconds": 1e9},
    )
    samples, faults, began = [], Counter(), math.inf
    async with asyncrl.open_trainer(config) as trainer:
        async for event in trainer.events():
            if event.type in ("note", "warning") and "compiled" in event.message:
                began = event.time
            elif event.type == "progress" and event.time > began:
                samples.append(usage())
                if event.time > began + seconds:
                    trainer.stop()
            elif event.type == "env_fault":
                faults[event.kind, event.phase] += event.count
        return await trainer.wait(), samples, faults


async def leaks(run_dir, rounds=8, batches=20):
    """What keeps growing in the trainer's own process: the runners, the learner and all around them."""
    config = asyncrl.Config(
        env="FlakyCartPole-v1",
        run_dir=run_dir,
        algorithm={"epochs": 1, "compile": False},
        stop={"seconds": 1e9},
    )
    async with asyncrl.open_trainer(config) as trainer:
        finder = LeakFinder()
        for round_ in range(rounds + 2):
            version = trainer.policy.version
            while trainer.policy.version < version + batches:
                await asyncio.sleep(0.1)
            await trainer.pause()
            trainer._lifecycle.bus._history.clear()  # it is bounded, but takes many minutes to settle
            if round_:  # the first is a warm-up
                finder.mark()
            await trainer.resume()
        return finder.finish()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    minutes = parser.parse_args().minutes
    with tempfile.TemporaryDirectory() as run_dir:
        summary, samples, faults = uvloop.run(soak(60 * minutes, run_dir))

    print(
        summary, *(f"{kind} in {phase}: {count}" for (kind, phase), count in sorted(faults.items())), sep="\n"
    )
    fifth = len(samples) // 5
    early, late = (
        [median(c) for c in zip(*part, strict=True)]
        for part in (samples[fifth : 2 * fifth], samples[-fifth:])
    )
    for label, before, after in zip(
        ("trainer MB", "descriptors", "host MB", "processes"), early, late, strict=True
    ):
        print(f"{label}: {before:.0f} in the second fifth, {after:.0f} in the last")
    flat = all(after <= before * ALLOWED_GROWTH + 1 for before, after in zip(early, late, strict=True))
    passed = flat and summary.env_restarts >= RESTARTS_A_MINUTE * minutes and not psutil.Process().children()
    with tempfile.TemporaryDirectory() as run_dir:
        found = uvloop.run(leaks(run_dir))
    print(*found or ["no line of the runners or the learner keeps allocating"], sep="\n")
    passed = passed and not found
    print("passed" if passed else "FAILED")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
