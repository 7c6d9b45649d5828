"""Seconds from launching Python until a task is solved, with our defaults and with SB3's tuned settings."""

import argparse
import subprocess
import sys
import time
from statistics import median

from contenders import asyncrl_first_update, asyncrl_memory, asyncrl_solved, measure, sb3_solved

TARGETS = {"cartpole": 2, "pendulum": 3}


def seconds(contender, *arguments):
    launched = time.time()
    return measure(contender, *arguments) - launched


def help_seconds():
    launched = time.time()
    subprocess.run([sys.executable, "-m", "asyncrl", "--help"], check=True, capture_output=True)
    return time.time() - launched


def spread(values):
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TARGETS))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    seeds = range(options.seeds)
    for task in options.tasks:
        pairs = [(seconds(asyncrl_solved, task, seed), seconds(sb3_solved, task, seed)) for seed in seeds]
        ours, theirs = zip(*pairs, strict=True)
        ratio = median(theirs) / median(ours)
        verdict = f"target {TARGETS[task]}: {'met' if ratio >= TARGETS[task] else 'MISSED'}"
        print(f"{task:<10}{spread(ours)} s  SB3 {spread(theirs)} s  ratio {ratio:.1f}  {verdict}", flush=True)
    print(f"first update  {spread([seconds(asyncrl_first_update) for _ in seeds])} s; target 3.5")
    print(f"--help        {spread([help_seconds() for _ in seeds])} s; target 0.5")
    print(f"memory (PSS)  {measure(asyncrl_memory):.0f} MB for the cartpole workload; target 450")


if __name__ == "__main__":
    main()
