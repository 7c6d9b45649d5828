"""Seconds from launching Python until CartPole's last 20 training episodes average 475, with defaults."""

import argparse
import time
from statistics import median

from contenders import asyncrl_solved, measure, sb3_solved

TARGET = 2.0


def seconds(contender, seed):
    launched = time.time()
    return measure(contender, seed) - launched


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    pairs = [
        (seconds(asyncrl_solved, seed), seconds(sb3_solved, seed))
        for seed in range(parser.parse_args().seeds)
    ]
    for label, times in zip(("asyncrl", "SB3"), zip(*pairs, strict=True), strict=True):
        print(f"{label:<8}{median(times):5.1f} s ({min(times):.1f} to {max(times):.1f})")
    ratio = median(theirs for _, theirs in pairs) / median(ours for ours, _ in pairs)
    print(f"ratio {ratio:.1f}  target {TARGET}: {'met' if ratio >= TARGET else 'MISSED'}")


if __name__ == "__main__":
    main()
