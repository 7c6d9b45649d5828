"""Which host each instance lives in."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from asyncrl.config import Config
from asyncrl.envs.hosts.host import Host
from asyncrl.envs.layout import MOST_HOSTS, Layout
from asyncrl.envs.members import FIRST_ATTEMPTS, Member, State
from asyncrl.envs.messages import Sharing
from asyncrl.envs.slow_calls import Delays
from asyncrl.episodes.chunks import Array

_GATHER_S = 1.0
_SCOUTING_S = 3.0


class Placement:
    """Begins with one instance, the scout, which gives the spec, and whose timing gives the layout."""

    def __init__(
        self, config: Config, members: Sequence[Member], new_host: Callable[[int, Array], Host]
    ) -> None:
        """`new_host` takes the host's number, and its view of `idle`."""
        self.hosts: list[Host] = []
        self.numbers = np.zeros(len(members), np.intp)
        """Each member's place in `hosts`."""
        self.idle = np.ones(len(members), bool)
        """For each host, whether it has no request."""
        self.layout: Layout | None = Layout(config)
        """None once every member has its host."""
        self.awaited: set[Member] = set()
        """Those still being built for the first time. The scout waits a moment, so that all start level."""
        self.leaving: set[Member] = set()
        """Those that hold up their host, and are to get one of their own."""
        self._members, self._new_host = members, new_host
        self._is_fixed = config.deterministic or config.runners.envs_per_host is not None
        self._delays: defaultdict[Host, Delays] = defaultdict(Delays)
        self._awaited_until = 0.0
        self._assign(members[0], None)

    def replace_scout(self, scout: Member, *, has_spec: bool) -> bool:
        """After a failure. It may be the only broken env, so others get their turns. False if none is left.

        With the spec known, all can be built at once, so only one other is tried for its timing.
        """
        if self.layout is None or scout.host is None:
            return True
        if has_spec or scout.index == 0:
            if scout.backoff.failures < FIRST_ATTEMPTS and scout.state is not State.RETIRED:
                return True
            if has_spec and (scout.index > 0 or len(self._members) == 1):
                self.layout.give_up_timing()
                return True
        # Only a runner whose envs have worked goes round again: that is an outage, and not a bug.
        others = [
            *self._members[scout.index + 1 :],
            *(m for m in self._members[: scout.index + 1] if m.has_worked),
        ]
        others = [member for member in others if member.state is not State.RETIRED]
        out_of_time = (
            scout.index > 0 and not scout.has_worked and self._members[0].backoff.failing_s > _SCOUTING_S
        )
        if not others or out_of_time:
            return False
        self.make_scout(others[0], in_place_of=scout)
        return True

    def make_scout(self, member: Member, *, in_place_of: Member) -> None:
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

    def separate(self, member: Member) -> None:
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

    def _assign(self, member: Member, number: int | None) -> None:
        """To a new host, if no `number` is given."""
        if number is None:
            number = len(self.hosts)
            self.hosts.append(self._new_host(number, self.idle[number : number + 1]))
        member.host, self.numbers[member.index] = self.hosts[number], number
        member.host.members.append(member.index)
