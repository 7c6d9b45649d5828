"""Keeps one runner's env instances alive: builds them, takes faulty ones down, and builds them again."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from asyncrl.config import Config
from asyncrl.envs import fault_reports
from asyncrl.envs.adapters.gym import FinalInfos
from asyncrl.envs.calls import EnvCall, unwrap, wrap
from asyncrl.envs.env_state import EnvChange, EnvState, Health
from asyncrl.envs.fault_reports import ActionHistory
from asyncrl.envs.host_assignment import HostAssignment
from asyncrl.envs.hosts.host import Ending, Host
from asyncrl.envs.hosts.launcher import Launcher
from asyncrl.envs.hosts.messages import (
    Ask,
    Close,
    Create,
    Created,
    Done,
    EnvTraits,
    Failed,
    Misplaced,
    Refused,
    Report,
)
from asyncrl.envs.identities import EnvIdentities
from asyncrl.envs.shared_memory import SharedMemory
from asyncrl.envs.spaces import EnvSpec
from asyncrl.episodes.chunks import Array
from asyncrl.episodes.episode import End
from asyncrl.errors import ConfigError, EnvError
from asyncrl.events import EnvFault, EnvRestart, EnvRetired, Event


class EnvSupervisor:
    """A state machine that is driven by the hosts' reports and by `inspect`. It never blocks.

    An error that ends the run is left in `error`, since there is no caller to raise it to.
    """

    def __init__(
        self,
        config: Config,
        roster: EnvIdentities,
        launcher: Launcher,
        emit: Callable[[Event], None],
    ) -> None:
        self.spec: EnvSpec | None = None
        self.traits = EnvTraits()
        self.trail: ActionHistory | None = None
        self.error: Exception | None = None
        self.wake = asyncio.Event()
        """Set whenever there is something new for the runner."""
        self.notices: list[EnvChange] = []
        self.final_infos: FinalInfos = {}
        self.memory = SharedMemory(len(roster))
        self.members = [EnvState(i, has_worked=roster[i].recreated_worker) for i in range(len(roster))]
        self.closing = False
        self.may_interrupt = False
        """Whether an env may change hosts in mid-episode. Otherwise the pool moves it at its next reset."""
        self._runners, self._step_limit = config.runners, launcher.source.step_limit
        self._by_index = list(self.members)  # `members` loses those that wide VectorEnvs leave no room for
        self._faults, self._roster, self._launcher, self._emit = config.faults, roster, launcher, emit
        self._connect = partial(launcher.connect, self.memory)
        self._down = set(self.members)
        self.placement = HostAssignment(config, self.members, self._new_host)
        self.hosts = self.placement.hosts

    @property
    def mode(self) -> str:
        return self._launcher.mode

    @property
    def settled(self) -> bool:
        """Whether no env call is in progress and no instance is waiting to be built."""
        return not any(member.host for member in self._down) and bool(self.placement.idle.all())

    def inspect(self) -> None:
        """Do all that is driven by the clock. The first call starts the first env."""
        for host in self.hosts:
            host.enforce_deadline(self._faults)
        if self.placement.lose_patience():
            self.wake.set()
        self._advance()

    def fail(self, failure: Failed, *, slot: int | None = None, exit_code: int | None = None) -> None:
        """Report one fault, and replace the instance that it came from."""
        member = self._by_index[failure.index]
        fault = self._incident(member, failure, slot, exit_code)
        self._emit(fault)
        if self.closing:
            return
        if not self._faults.restart_envs:
            self._give_up(fault_reports.fatal(None, fault))
        if not _is_blamed(member, failure):
            return  # it is being replaced already
        self._take_down(member, End.TIMED_OUT if failure.kind == "timeout" else End.CRASHED)
        member.after_fault = True
        member.note_failure(self._steps_of(member), self._faults.outage_s)
        self._judge(member, fault)
        self._advance()

    def recycle(self, index: int) -> None:
        if self.members[index].state is Health.UP:
            self._take_down(self.members[index], End.ABANDONED, planned=True)
            self._advance()

    async def ask(self, errand: EnvCall) -> list[Any]:
        """Run `errand` on each instance that exists, between its steps. Raises `EnvError` if it raises."""
        parcel = wrap(errand, remote=self._remote)
        futures = [
            member.host.ask(Ask(member.index, parcel))
            for member in self.members
            if member.state in (Health.UP, Health.BUILDING) and member.host and member.host.accepting
        ]
        replies = [reply for future in futures if (reply := await asyncio.shield(future))]
        for reply in replies:
            if reply.error is not None:
                raise EnvError(f"a call on the envs failed:\n{reply.error}")
        return [unwrap(reply.answer) for reply in replies if reply.answer is not None]

    def _on_report(self, host: Host, report: Report | Ending) -> None:
        self.wake.set()
        if isinstance(report, Done):
            self.final_infos |= report.final_infos
            if report.slow_s:
                self.placement.note_slow_calls(host, report.slow_s)
            if self.placement.layout is None and not self.placement.leaving:
                return
        try:
            match report:
                case Done() if self.placement.layout and host.last_tick:
                    step_s = self.memory.heartbeat.step_s.item(host.members[0])
                    self.placement.layout.observe(host.last_tick, step_s)
                case Created(index, spec, traits) if (
                    not self.closing and self._by_index[index].state is Health.BUILDING
                ):
                    if traits is not None:
                        self._learn_traits(traits)
                    self._on_created(self._by_index[index], spec)
                case Failed():
                    self.fail(report)
                case Refused(index, message):
                    self._on_refused(self._by_index[index], message)
                case Misplaced(index, is_async) if self.spec is None:
                    self._launcher.correct_mode(is_async=is_async)
                    self._take_down(self._by_index[index], End.ABANDONED, renew=False)
                case Misplaced(index):
                    self._on_refused(
                        self._by_index[index], "the factory builds both async envs and ordinary ones"
                    )
                case Ending():
                    self._on_ending(host, report)
            self._advance()
        except Exception as error:
            self._give_up(error)

    def _learn_traits(self, traits: EnvTraits) -> None:
        """Raises `ConfigError` if the envs must share a process, and cannot."""
        self.traits, sharing = traits, traits.sharing
        if sharing is None:
            return
        self._launcher.sharing = sharing
        if sharing.refusal is not None:
            raise ConfigError(sharing.refusal)
        if sharing.disturbs:
            self._emit(fault_reports.interference(sharing, self._runners, self.mode))

    def _on_created(self, member: EnvState, spec: EnvSpec | None) -> None:
        if spec is not None:
            self.spec, self.trail = spec, ActionHistory(spec, self.memory.buffers(spec))
            del self.members[len(self._roster.slots(spec.width)) // spec.width :]
            if surplus := member not in self.members:
                self._take_down(member, End.ABANDONED)
                self.placement.make_scout(self.members[0], in_place_of=member)
            self._down &= set(self.members)
            if surplus:
                return
        member.state = Health.UP
        self.placement.awaited.discard(member)
        self.notices.append(EnvChange(self._slots(member), None, after_fault=member.after_fault))
        if member.after_fault:
            identity = self._roster[member.index]
            self._emit(EnvRestart(**fault_reports.who(identity), restarts=identity.restarts))
            member.after_fault = False

    def _on_refused(self, member: EnvState, message: str) -> None:
        if not member.has_worked and not self._steps_of(member):
            raise ConfigError(message)
        self.fail(Failed(member.index, "bad_data", "create", message))

    def _on_ending(self, host: Host, ending: Ending) -> None:
        if ending.orderly or (self.closing and ending.call.phase != "close" and ending.timed_out):
            return
        failure = fault_reports.failure_from(ending, self._faults, at_shutdown=self.closing)
        culprit = failure.index if _is_blamed(self._by_index[failure.index], failure) else None
        siblings = (self._by_index[index] for index in host.members if index != culprit)
        for sibling in siblings:
            if sibling.state in (Health.UP, Health.BUILDING):
                sibling.after_fault |= sibling.state is Health.UP
                self._take_down(sibling, End.ABANDONED, renew=sibling.state is Health.UP)
        self.fail(failure, exit_code=ending.code)

    def _incident(
        self, member: EnvState, failure: Failed, slot: int | None, exit_code: int | None
    ) -> EnvFault:
        details = {}
        if self.trail is not None and failure.phase in ("reset", "step"):
            row = self._slots(member).start if slot is None else slot
            details = self.trail.details(row, in_step=failure.phase == "step")
        return EnvFault(
            **fault_reports.who(self._roster[member.index]),
            kind=failure.kind,
            phase=failure.phase,
            message=failure.message,
            traceback=failure.traceback,
            exit_code=exit_code,
            output=member.host.log.tail() if member.host and self._remote else "",
            **details,
        )

    def _take_down(self, member: EnvState, end: End, *, renew: bool = True, planned: bool = False) -> None:
        if member.state is Health.UP:
            self.notices.append(EnvChange(self._slots(member), end, planned))
        if renew:
            self._roster.renew(member.index)
        member.state = Health.DOWN
        self._down.add(member)
        self.placement.awaited.discard(member)
        host = member.host
        if host is not None and host.connection is not None and host.accepting:
            # A host of its own goes too, and with it whatever the env leaked or left running.
            if len(host.members) == 1:
                host.quit()
            else:
                host.request(Close(member.index))

    def _judge(self, member: EnvState, fault: EnvFault) -> None:
        """Decide whether this member, and the run, can go on after a failure."""
        if member.state is Health.RETIRED:
            self._down.discard(member)
            self._emit(EnvRetired(**fault_reports.who(self._roster[member.index])))
        scouts_left = self.placement.replace_scout(member, has_spec=self.spec is not None)
        if not scouts_left or all(m.never_starts and not self._steps_of(m) for m in self.members):
            self._give_up(fault_reports.fatal("no env has completed a step", fault))
        elif all(m.state is Health.RETIRED for m in self.members):
            self._give_up(fault_reports.fatal("every env has been retired", fault))

    def _advance(self) -> None:
        """Build all that is due."""
        if self.closing or self.error:
            return
        if self.spec is not None:
            self.placement.spread(self.mode, self.spec.width, self._launcher.sharing)
        for member in list(self.placement.leaving):
            self._move_on(member)
        now = time.monotonic()
        due = (m for m in self._down - self.placement.leaving if m.host and m.host.accepting and m.due <= now)
        for member in sorted(due, key=lambda member: member.index):
            assert member.host is not None
            self._down.remove(member)
            member.state = Health.BUILDING
            setup = [wrap(errand, remote=self._remote) for errand in self._roster.setup.values()]
            identity, limit = self._roster[member.index], self._step_limit
            member.host.request(Create(member.index, identity, self.spec, setup, limit, self._needs_trial))

    @property
    def _needs_trial(self) -> bool:
        is_alone = self._remote and (self._runners.num_envs == 1 or self._runners.envs_per_host == 1)
        return self._launcher.sharing is None and not is_alone

    def _move_on(self, member: EnvState) -> None:
        """One step towards a host of its own. With the old host idle, no call is in progress to go astray."""
        host = member.host
        if host is None or len(host.members) == 1 or member.state is Health.RETIRED:
            self.placement.leaving.remove(member)
        elif host.busy:
            return
        elif member.state is Health.DOWN:
            self.placement.separate(member)
        elif self.may_interrupt:
            self._take_down(member, End.ABANDONED, planned=True)

    def _new_host(self, number: int, idle: Array) -> Host:
        first = self._roster[0]
        owner = "evaluation" if first.in_evaluation else f"runner-{first.worker_index}"
        log = self._launcher.log(f"{owner}-host-{number}")
        return Host(self._connect, log, self.memory.heartbeat, idle, self._on_report)

    @property
    def _remote(self) -> bool:
        return self.mode == "process"

    def _slots(self, member: EnvState) -> slice:
        width = self.spec.width if self.spec else 1
        return slice(member.index * width, (member.index + 1) * width)

    def _steps_of(self, member: EnvState) -> int:
        return self.trail.steps_of(member.index) if self.trail else 0

    def _give_up(self, error: Exception) -> None:
        self.error = self.error or error
        self.wake.set()


def _is_blamed(member: EnvState, failure: Failed) -> bool:
    """Whether the failure is the current instance's, rather than of one that has been given up already."""
    return member.state is (Health.BUILDING if failure.phase == "create" else Health.UP)
