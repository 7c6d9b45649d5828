"""Env steps a second, learning included, in runs that alternate with the yardstick's.

Further flags are those of `asyncrl train`, such as `--algorithm.max-policy-lag=0`.
"""

import argparse
from functools import partial
from statistics import median

from contenders import asyncrl_speed, measure, peer_speed
from workloads import WORKLOADS

from asyncrl.machine import usable_cores


def yardstick(name, options):
    """A label, and a function that measures it."""
    against = WORKLOADS[name].against
    if against == "peers":  # a first round finds the fastest
        peers = {f"SB3 x{count}": ("stable_baselines3", count) for count in sorted({1, usable_cores()})}
        peers |= {"SBX": ("sbx", 1)} if name != "pong" else {}
        runs = {label: partial(measure, peer_speed, name, options.seconds, *peers[label]) for label in peers}
        return max(runs.items(), key=lambda item: item[1]())
    if isinstance(against, str):
        return against, partial(measure, asyncrl_speed, against, options.seconds, *options.flags)
    return "limit", lambda: against


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [name for name in WORKLOADS if name != "pong"]
    parser.add_argument("workloads", nargs="*", default=usual, help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4)
    options, options.flags = parser.parse_known_args()

    for name in options.workloads:
        label, theirs = yardstick(name, options)
        pairs = [
            (measure(asyncrl_speed, name, options.seconds, *options.flags), theirs())
            for _ in range(options.rounds)
        ]
        ratios, target = sorted(a / b for a, b in pairs), WORKLOADS[name].target
        ours, other = map(median, zip(*pairs, strict=True))
        verdict = (
            "" if target is None else f"  target {target}: {'met' if median(ratios) >= target else 'MISSED'}"
        )
        print(
            f"{name:<14}{ours:>8,.0f}/s  {label:<9}{other:>8,.0f}/s  "
            f"ratio {median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}){verdict}",
            flush=True,
        )


if __name__ == "__main__":
    main()
