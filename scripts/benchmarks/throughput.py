"""Env steps a second, learning included, in runs that alternate with the yardstick's.

Further flags are those of `asyncrl train`, such as `--algorithm.max-policy-lag=0`.
"""

import argparse
from functools import partial
from statistics import median

from contenders import asyncrl_speed, measure, peer_speed
from workloads import WORKLOADS

from asyncrl.machine import usable_cores


def yardsticks(name, options):
    """By label, a function that measures each."""
    against = WORKLOADS[name].against
    if against == "peers":
        peers = {f"SB3 x{count}": ("stable_baselines3", count) for count in sorted({1, usable_cores()})}
        peers = peers if name == "pong" else {"SBX": ("sbx", 1)} | peers
        return {label: partial(measure, peer_speed, name, options.seconds, *peers[label]) for label in peers}
    if isinstance(against, str):
        return {against: partial(measure, asyncrl_speed, against, options.seconds, *options.flags)}
    return {"limit": lambda: against}


def compare(name, options):
    """The yardstick with the best median, and for each round our speed and that one's."""
    ours = partial(measure, asyncrl_speed, name, options.seconds, *options.flags)
    others = yardsticks(name, options)
    rounds = [(ours(), {label: run() for label, run in others.items()}) for _ in range(options.rounds)]
    fastest = max(others, key=lambda label: median(theirs[label] for _, theirs in rounds))
    return fastest, [(speed, theirs[fastest]) for speed, theirs in rounds]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [name for name in WORKLOADS if name != "pong"]
    parser.add_argument("workloads", nargs="*", default=usual, help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4)
    options, options.flags = parser.parse_known_args()

    for name in options.workloads:
        label, pairs = compare(name, options)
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
