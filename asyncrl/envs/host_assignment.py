"""How many envs share a host, and which host each one lives in."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import median

import numpy as np

from asyncrl.config import Config
from asyncrl.envs.env_state import EnvState
from asyncrl.envs.hosts.host import Host
from asyncrl.envs.hosts.messages import Done, Sharing
from asyncrl.envs.hosts.slow_calls import HEAVY_S, SlowCallTotals
from asyncrl.envs.spaces import SlotMap
from asyncrl.episodes.chunks import Array
from asyncrl.machine import usable_cores

MOST_HOSTS = 256
_TIMED_CALLS = 9
_LONGEST_TIMING_S = 0.5
_BLOCKED_S = 200e-6
_SLOW_RESET_S = 20e-3
_TINY_S = 16e-6
"""Steps this short cost less than acting and learning do, which then need a core of their own."""
_COLD_FACTOR, _WARM_CALLS = 4, 64
"""An env's first steps take up to so many times as long, so a near miss is timed for longer."""
_WORTH_A_HOST_S = 500e-6
"""Less work than this in a tick does not repay waking another host, and acting for it separately."""
_START_WAIT_S = 1.0


class HostAssignment:
    """Begins with one env, the probe, which gives the spec, and whose timing sizes the hosts."""

    def __init__(
        self, config: Config, envs: Sequence[EnvState], new_host: Callable[[int, Array], Host]
    ) -> None:
        """`new_host` takes the host's number, and its view of `idle`."""
        self.hosts: list[Host] = []
        self.numbers = np.zeros(len(envs), np.intp)
        """Each env's position in `hosts`."""
        self.idle = np.ones(len(envs), bool)
        """For each host, whether it has no request."""
        self.sizing: HostSizing | None = HostSizing(config)
        """None once every env has its host."""
        self.awaited: set[EnvState] = set()
        """Those in their first build. The probe waits a moment for them, so that all start together."""
        self.leaving: set[EnvState] = set()
        """Those that hold up their host, and are to get one of their own."""
        self._envs, self._new_host = envs, new_host
        self._is_fixed = config.deterministic or config.runners.envs_per_host is not None
        self._slow_calls: defaultdict[Host, SlowCallTotals] = defaultdict(SlowCallTotals)
        self._awaited_until = 0.0
        self._assign(envs[0], None)

    def set_probe(self, env: EnvState, *, in_place_of: EnvState) -> None:
        self.hosts[0].indices.remove(in_place_of.index)
        in_place_of.host = None
        self._assign(env, 0)

    def spread(self, mode: str, slot_map: SlotMap, sharing: Sharing | None) -> None:
        """Give every env its host, if the number for each host is known by now."""
        sizing = self.sizing
        per_host = sizing and sizing.per_host(mode, len(self._envs), slot_map, self.hosts[0], sharing)
        if not per_host:
            return
        self.sizing, self._awaited_until = None, time.monotonic() + _START_WAIT_S
        for env in self._envs:
            if env.host is None:
                self._assign(env, len(self.hosts) - 1 if len(self.hosts[-1].indices) < per_host else None)
                if not env.backoff.failures:
                    self.awaited.add(env)

    def note_slow_calls(self, host: Host, slow_s: dict[int, float]) -> None:
        if not self._is_fixed and len(self.hosts) + len(self.leaving) < MOST_HOSTS:
            self.leaving.update(self._envs[index] for index in self._slow_calls[host].slow_envs(slow_s))

    def separate(self, env: EnvState) -> None:
        """Give a leaving env, whose instance is gone, a new host."""
        assert env.host is not None
        env.host.indices.remove(env.index)
        self.leaving.remove(env)
        self._assign(env, None)

    def expire_awaited(self) -> bool:
        """Stop waiting for the envs that are slow to be built, if it is time to. Return whether it was."""
        if overdue := bool(self.awaited) and time.monotonic() > self._awaited_until:
            self.awaited.clear()
        return overdue

    def _assign(self, env: EnvState, number: int | None) -> None:
        """To a new host, if no `number` is given."""
        if number is None:
            number = len(self.hosts)
            self.hosts.append(self._new_host(number, self.idle[number : number + 1]))
        env.host, self.numbers[env.index] = self.hosts[number], number
        env.host.indices.append(env.index)


class HostSizing:
    """Decides from the probe's first calls. Those are real steps, trained on like any others.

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

    def stop_timing(self) -> None:
        self._untimed = True

    def per_host(
        self, mode: str, instances: int, slot_map: SlotMap, probe: Host, sharing: Sharing | None
    ) -> int | None:
        """The number of instances for each host, or None while the timing goes on."""
        config = self._config
        if mode == "task" or instances == 1:
            return 1
        if mode == "inline":
            return instances
        if config.runners.envs_per_host is not None:
            return slot_map.count_instances(config.runners.envs_per_host)
        has_children = probe.connection and probe.connection.has_children
        if sharing is None or sharing.disturbs:
            return 1
        if sharing.verdict == "unknown" or config.faults.recycle_episodes or has_children:
            return math.ceil(instances / MOST_HOSTS)
        if config.deterministic:  # it cannot depend on timing: the envs of one host share its generators
            return math.ceil(instances / usable_cores())
        slow = sharing.reset_s > _SLOW_RESET_S or self._is_slow(probe.ticking_s)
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
        if self._untimed or ticking_s + sum(call.wall_s for call in self._calls) > _LONGEST_TIMING_S:
            return True
        if len(self._calls) < _TIMED_CALLS:
            return None
        return is_slow(self._calls)


def is_slow(calls: Sequence[Done]) -> bool:
    """Whether an env with these timings computes for long, or waits on something outside it."""
    return median(call.wall_s for call in calls) > HEAVY_S or waiting_s(calls) > _BLOCKED_S


def waiting_s(calls: Sequence[Done]) -> float:
    return median(call.wall_s - call.cpu_s for call in calls)
