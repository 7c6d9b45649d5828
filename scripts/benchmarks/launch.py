"""Seconds from launching Python until a task is solved: with our defaults, and with each peer."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from statistics import median
from unittest import mock

from contenders import (
    TASKS,
    asyncrl_compiled,
    asyncrl_first_update,
    asyncrl_memory,
    asyncrl_solved,
    measure,
    peer_solved,
)

PEERS = {"SBX": "sbx", "SB3": "stable_baselines3"}


def seconds(contender, *arguments):
    launched = time.time()
    return measure(contender, *arguments) - launched


def with_cache(folder, contender, *arguments):
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=folder):
        return seconds(contender, *arguments)


def solving_seconds(task, seeds, peers):
    """For each seed: with no compiled step in the cache, with one, and for each peer."""
    times = {label: [] for label in ("cold", "warm", *peers)}
    with tempfile.TemporaryDirectory() as warm:
        with mock.patch.dict(os.environ, XDG_CACHE_HOME=warm):
            times["compiling"] = [measure(asyncrl_compiled, task)]
        for seed in seeds:
            with tempfile.TemporaryDirectory() as cold:
                times["cold"].append(with_cache(cold, asyncrl_solved, task, seed))
            times["warm"].append(with_cache(warm, asyncrl_solved, task, seed))
            for peer in peers:
                times[peer].append(seconds(peer_solved, task, seed, PEERS[peer]))
    return times


def help_seconds():
    launched = time.time()
    subprocess.run([sys.executable, "-m", "asyncrl", "--help"], check=True, capture_output=True)
    return time.time() - launched


def spread(values):
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=list(PEERS))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    seeds = range(options.seeds)
    for task in options.tasks:
        for label, values in solving_seconds(task, seeds, options.peers).items():
            print(f"{task:<10}{label:<11}{spread(values)} s", flush=True)
    print(f"first update  {spread([seconds(asyncrl_first_update) for _ in seeds])} s; target 3.5")
    print(f"--help        {spread([help_seconds() for _ in seeds])} s; target 0.5")
    print(f"memory (PSS)  {measure(asyncrl_memory):.0f} MB for the cartpole workload; target 450")


if __name__ == "__main__":
    main()
