"""How many envs share a host, and which host each one lives in."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import median

import numpy as np

from asyncrl.config import Config
from asyncrl.envs.env_state import FIRST_ATTEMPTS, EnvState, Health
from asyncrl.envs.hosts.host import Host
from asyncrl.envs.hosts.messages import Done, Sharing
from asyncrl.envs.hosts.slow_calls import HEAVY_S, SlowCallTotals
from asyncrl.episodes.chunks import Array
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
_START_WAIT_S = 1.0
_SCOUTING_S = 3.0


class HostSizing:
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
        self, mode: str, instances: int, width: int, probe: Host, sharing: Sharing | None
    ) -> int | None:
        """The number of instances for each host, or None while the timing goes on."""
        config = self._config
        if mode == "task" or instances == 1:
            return 1
        if mode == "inline":
            return instances
        if config.runners.envs_per_host is not None:
            return max(1, config.runners.envs_per_host // width)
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


class HostAssignment:
    """Begins with one instance, the scout, which gives the spec, and whose timing gives the layout."""

    def __init__(
        self, config: Config, envs: Sequence[EnvState], new_host: Callable[[int, Array], Host]
    ) -> None:
        """`new_host` takes the host's number, and its view of `idle`."""
        self.hosts: list[Host] = []
        self.numbers = np.zeros(len(envs), np.intp)
        """Each member's place in `hosts`."""
        self.idle = np.ones(len(envs), bool)
        """For each host, whether it has no request."""
        self.sizing: HostSizing | None = HostSizing(config)
        """None once every member has its host."""
        self.awaited: set[EnvState] = set()
        """Those still being built for the first time. The scout waits a moment, so that all start level."""
        self.leaving: set[EnvState] = set()
        """Those that hold up their host, and are to get one of their own."""
        self._envs, self._new_host = envs, new_host
        self._is_fixed = config.deterministic or config.runners.envs_per_host is not None
        self._slow_calls: defaultdict[Host, SlowCallTotals] = defaultdict(SlowCallTotals)
        self._awaited_until = 0.0
        self._assign(envs[0], None)

    def _replace_probe(self, probe: EnvState, *, has_spec: bool) -> bool:
        """After a failure. It may be the only broken env, so others get their turns. False if none is left.

        With the spec known, all can be built at once, so only one other is tried for its timing.
        """
        if self.sizing is None or probe.host is None:
            return True
        if has_spec or probe.index == 0:
            if probe.backoff.failures < FIRST_ATTEMPTS and probe.health is not Health.RETIRED:
                return True
            if has_spec and (probe.index > 0 or len(self._envs) == 1):
                self.sizing.give_up_timing()
                return True
        # Only a runner whose envs have worked goes round again: that is an outage, and not a bug.
        others = [
            *self._envs[probe.index + 1 :],
            *(m for m in self._envs[: probe.index + 1] if m.has_worked),
        ]
        others = [env for env in others if env.health is not Health.RETIRED]
        out_of_time = (
            probe.index > 0 and not probe.has_worked and self._envs[0].backoff.failing_s > _SCOUTING_S
        )
        if not others or out_of_time:
            return False
        self.set_probe(others[0], in_place_of=probe)
        return True

    def set_probe(self, env: EnvState, *, in_place_of: EnvState) -> None:
        self.hosts[0].indices.remove(in_place_of.index)
        in_place_of.host = None
        self._assign(env, 0)

    def spread(self, mode: str, width: int, sharing: Sharing | None) -> None:
        """Give every member its host, if the layout is known by now."""
        per_host = self.sizing and self.sizing.per_host(mode, len(self._envs), width, self.hosts[0], sharing)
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
        """Give a leaving member, whose instance is gone, a new host."""
        assert env.host is not None
        env.host.indices.remove(env.index)
        self.leaving.remove(env)
        self._assign(env, None)

    def expire_awaited(self) -> bool:
        """Stop waiting for the members that are slow to be built, if it is time to. Return whether it was."""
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
