"""How many sub-envs share a host."""

import math
from collections.abc import Sequence
from statistics import median

from asyncrl.config import Config
from asyncrl.envs.hosts.host import Host
from asyncrl.envs.messages import Done
from asyncrl.machine import usable_cores

_TIMED_CALLS = 9
_LONGEST_TRIAL_S = 0.5
_SLOW_S = 2e-3
_BLOCKED_S = 200e-6
_TINY_S = 16e-6
"""Steps this short cost less than acting and learning do, which then need a core of their own."""
_COLD_FACTOR, _WARM_CALLS = 4, 64
"""An env's first steps take up to so many times as long, so a near miss is timed for longer."""
_WORTH_A_HOST_S = 500e-6
"""Less work than this in a tick does not repay waking another host, and acting for it separately."""
_MOST_HOSTS = 256


class Layout:
    """Decides from the first env's first calls. Those are real steps, trained on like any others.

    Cheap envs share a few hosts, at most one for each core. An env gets a host of its own if it is
    slow, waits on something, starts processes or is to be recycled.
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

    def per_host(self, mode: str, instances: int, width: int, scout: Host) -> int | None:
        """The number of instances for each host, or None while the timing goes on."""
        config = self._config
        if mode == "task" or instances == 1:
            return 1
        if mode == "inline":
            return instances
        if config.runners.envs_per_host is not None:
            return max(1, config.runners.envs_per_host // width)
        # A deterministic run cannot depend on timing: the envs of one host share its global random state.
        slow = False if config.deterministic else self._is_slow(scout.ticking_s)
        if slow is None:
            return None
        if slow or config.faults.recycle_episodes or (scout.connection and scout.connection.has_children):
            return math.ceil(instances / _MOST_HOSTS)
        if config.deterministic:
            return math.ceil(instances / usable_cores())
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
        return needs_own_host(self._calls)


def needs_own_host(calls: Sequence[Done]) -> bool:
    """Whether an env with these timings is slow, or waits on something outside it."""
    wall_s = median(call.wall_s for call in calls)
    blocked_s = median(call.wall_s - call.cpu_s for call in calls)
    return wall_s > _SLOW_S or blocked_s > _BLOCKED_S
