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
from asyncrl.envs.hosts.slow_calls import HEAVY_S, Delays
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
_GATHER_S = 1.0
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


class HostAssignment:
    """Begins with one instance, the scout, which gives the spec, and whose timing gives the layout."""

    def __init__(
        self, config: Config, members: Sequence[EnvState], new_host: Callable[[int, Array], Host]
    ) -> None:
        """`new_host` takes the host's number, and its view of `idle`."""
        self.hosts: list[Host] = []
        self.numbers = np.zeros(len(members), np.intp)
        """Each member's place in `hosts`."""
        self.idle = np.ones(len(members), bool)
        """For each host, whether it has no request."""
        self.layout: HostSizing | None = HostSizing(config)
        """None once every member has its host."""
        self.awaited: set[EnvState] = set()
        """Those still being built for the first time. The scout waits a moment, so that all start level."""
        self.leaving: set[EnvState] = set()
        """Those that hold up their host, and are to get one of their own."""
        self._members, self._new_host = members, new_host
        self._is_fixed = config.deterministic or config.runners.envs_per_host is not None
        self._delays: defaultdict[Host, Delays] = defaultdict(Delays)
        self._awaited_until = 0.0
        self._assign(members[0], None)

    def replace_scout(self, scout: EnvState, *, has_spec: bool) -> bool:
        """After a failure. It may be the only broken env, so others get their turns. False if none is left.

        With the spec known, all can be built at once, so only one other is tried for its timing.
        """
        if self.layout is None or scout.host is None:
            return True
        if has_spec or scout.index == 0:
            if scout.backoff.failures < FIRST_ATTEMPTS and scout.state is not Health.RETIRED:
                return True
            if has_spec and (scout.index > 0 or len(self._members) == 1):
                self.layout.give_up_timing()
                return True
        # Only a runner whose envs have worked goes round again: that is an outage, and not a bug.
        others = [
            *self._members[scout.index + 1 :],
            *(m for m in self._members[: scout.index + 1] if m.has_worked),
        ]
        others = [member for member in others if member.state is not Health.RETIRED]
        out_of_time = (
            scout.index > 0 and not scout.has_worked and self._members[0].backoff.failing_s > _SCOUTING_S
        )
        if not others or out_of_time:
            return False
        self.make_scout(others[0], in_place_of=scout)
        return True

    def make_scout(self, member: EnvState, *, in_place_of: EnvState) -> None:
        self.hosts[0].members.remove(in_place_of.index)
        in_place_of.host = None
        self._assign(member, 0)

    def spread(self, mode: str, width: int, sharing: Sharing | None) -> None:
        """Give every member its host, if the layout is known by now."""
        per_host = self.layout and self.layout.per_host(
            mode, len(self._members), width, self.hosts[0], sharing
        )
        if not per_host:
            return
        self.layout, self._awaited_until = None, time.monotonic() + _GATHER_S
        for member in self._members:
            if member.host is None:
                self._assign(member, len(self.hosts) - 1 if len(self.hosts[-1].members) < per_host else None)
                if not member.backoff.failures:
                    self.awaited.add(member)

    def note_slow_calls(self, host: Host, slow_s: dict[int, float]) -> None:
        if not self._is_fixed and len(self.hosts) + len(self.leaving) < MOST_HOSTS:
            self.leaving.update(self._members[index] for index in self._delays[host].culprits(slow_s))

    def separate(self, member: EnvState) -> None:
        """Give a leaving member, whose instance is gone, a new host."""
        assert member.host is not None
        member.host.members.remove(member.index)
        self.leaving.remove(member)
        self._assign(member, None)

    def lose_patience(self) -> bool:
        """Stop waiting for the members that are slow to be built, if it is time to. Return whether it was."""
        if overdue := bool(self.awaited) and time.monotonic() > self._awaited_until:
            self.awaited.clear()
        return overdue

    def _assign(self, member: EnvState, number: int | None) -> None:
        """To a new host, if no `number` is given."""
        if number is None:
            number = len(self.hosts)
            self.hosts.append(self._new_host(number, self.idle[number : number + 1]))
        member.host, self.numbers[member.index] = self.hosts[number], number
        member.host.members.append(member.index)
