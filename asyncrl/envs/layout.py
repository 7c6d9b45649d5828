"""How many sub-envs share a host at first."""

import math
from collections.abc import Sequence
from statistics import median

from asyncrl.config import Config
from asyncrl.envs.hosts.host import Host
from asyncrl.envs.messages import Done, Sharing
from asyncrl.envs.slow_calls import HEAVY_S
from asyncrl.machine import usable_cores

MOST_HOSTS = 256
_TIMED_CALLS = 9
_LONGEST_TRIAL_S = 0.5
_BLOCKED_S = 200e-6
_SLOW_RESET_S = 20e-3
_TINY_S = 16e-6
"""Steps this short cost less than acting and learning do, which then need a core of their own."""
_COLD_FACTOR, _WARM_CALLS = 4, 64
"""An env's first steps take up to so many times as long, so a near miss is timed for longer."""
_WORTH_A_HOST_S = 500e-6
"""Less work than this in a tick does not repay waking another host, and acting for it separately."""


class Layout:
    """Decides from the first env's first calls. Those are real steps, trained on like any others.

    Cheap envs share a few hosts, at most one for each core, if two were seen not to disturb each other. An
    env gets a host of its own if it is slow, waits on something, starts processes or is to be recycled.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._calls: list[Done] = []
        self._step_s = math.inf
        self._untimed = False

    def observe(self, call: Done, step_s: float) -> None:
        """`step_s` is the env's own time for its latest step, or 0 before the first."""
        self._calls.append(call)
        self._step_s = min(self._step_s, step_s or math.inf)

    def give_up_timing(self) -> None:
        self._untimed = True

    def per_host(
        self, mode: str, instances: int, width: int, scout: Host, sharing: Sharing | None
    ) -> int | None:
        """The number of instances for each host, or None while the timing goes on."""
        config = self._config
        if mode == "task" or instances == 1:
            return 1
        if mode == "inline":
            return instances
        if config.runners.envs_per_host is not None:
            return max(1, config.runners.envs_per_host // width)
        has_children = scout.connection and scout.connection.has_children
        if sharing is None or sharing.disturbs:
            return 1
        if sharing.verdict == "unknown" or config.faults.recycle_episodes or has_children:
            return math.ceil(instances / MOST_HOSTS)
        if config.deterministic:  # it cannot depend on timing: the envs of one host share its generators
            return math.ceil(instances / usable_cores())
        slow = sharing.reset_s > _SLOW_RESET_S or self._is_slow(scout.ticking_s)
        if slow is None:
            return None
        if slow:
            return math.ceil(instances / MOST_HOSTS)
        wanted = round(instances * min(call.wall_s for call in self._calls[:_TIMED_CALLS]) / _WORTH_A_HOST_S)
        if wanted > 1 and _TINY_S <= self._step_s < _COLD_FACTOR * _TINY_S and len(self._calls) < _WARM_CALLS:
            return None
        hosts = min(wanted, (usable_cores() - (self._step_s < _TINY_S)) // config.runners.num_env_runners)
        return math.ceil(instances / max(1, hosts))

    def _is_slow(self, ticking_s: float) -> bool | None:
        if self._untimed or ticking_s + sum(call.wall_s for call in self._calls) > _LONGEST_TRIAL_S:
            return True
        if len(self._calls) < _TIMED_CALLS:
            return None
        return is_slow(self._calls)


def is_slow(calls: Sequence[Done]) -> bool:
    """Whether an env with these timings computes for long, or waits on something outside it."""
    return median(call.wall_s for call in calls) > HEAVY_S or waiting_s(calls) > _BLOCKED_S


def waiting_s(calls: Sequence[Done]) -> float:
    return median(call.wall_s - call.cpu_s for call in calls)
