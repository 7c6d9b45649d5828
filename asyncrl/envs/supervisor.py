"""Builds one runner's envs and rebuilds faulty ones. Every rule for retiring an env or giving up is here."""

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
from asyncrl.envs.hosts import messages
from asyncrl.envs.hosts.hang_detection import HangDetector
from asyncrl.envs.hosts.host import Host, HostExit
from asyncrl.envs.hosts.launcher import Launcher
from asyncrl.envs.identities import EnvIdentities
from asyncrl.envs.shared_memory import SharedMemory
from asyncrl.envs.spaces import EnvSpec, SlotMap
from asyncrl.episodes.chunks import Array
from asyncrl.episodes.episode import End
from asyncrl.errors import ConfigError, EnvError
from asyncrl.events import EnvFault, EnvRestart, EnvRetired, Event

_FIRST_ATTEMPTS = 3
"""With no step from any env after this many attempts each, it is a bug and not an outage."""
_ATTEMPTS_BEFORE_RETIRING = 10
_PROBING_S = 3.0


class EnvSupervisor:
    """A state machine that is driven by the hosts' reports and by `inspect`. It never blocks.

    An error that ends the run is left in `error`, since there is no caller to raise it to.
    """

    def __init__(
        self, config: Config, identities: EnvIdentities, launcher: Launcher, emit: Callable[[Event], None]
    ) -> None:
        self.spec: EnvSpec | None = None
        self.slot_map = SlotMap()
        self.traits = messages.EnvTraits()
        self.hangs = HangDetector(config.faults)
        self.history: ActionHistory | None = None
        self.error: Exception | None = None
        self.wake = asyncio.Event()
        """Set whenever there is something new for the runner."""
        self.changes: list[EnvChange] = []
        self.final_infos: FinalInfos = {}
        self.memory = SharedMemory(len(identities))
        self.envs = [EnvState(i, has_worked=identities[i].recreated_worker) for i in range(len(identities))]
        self.closing = False
        self.may_interrupt = False
        """Whether an env may change hosts in mid-episode. Otherwise the pool moves it at its next reset."""
        self._runners, self._faults = config.runners, config.faults
        self._step_limit = launcher.factory.step_limit
        self._by_index = list(self.envs)  # `envs` loses those that wide VectorEnvs leave no room for
        self._identities = identities
        self._launcher = launcher
        self._emit = emit
        self._connect = partial(launcher.connect, self.memory)
        self._down = set(self.envs)
        self.assignment = HostAssignment(config, self.envs, self._new_host)
        self.hosts = self.assignment.hosts

    @property
    def mode(self) -> str:
        return self._launcher.mode

    @property
    def is_idle(self) -> bool:
        """Whether no env call is in progress and no instance is waiting to be built."""
        return not any(env.host for env in self._down) and bool(self.assignment.idle.all())

    def inspect(self) -> None:
        """Do all that is driven by the clock. The first call starts the first env."""
        for host in self.hosts:
            self.hangs.enforce_deadline(host)
        if self.assignment.expire_awaited():
            self.wake.set()
        self._advance()

    def fail(
        self, failure: messages.Failed, *, slot: int | None = None, exit_code: int | None = None
    ) -> None:
        """Report one fault, and replace the instance that it came from."""
        env = self._by_index[failure.index]
        fault = self._fault_event(env, failure, slot, exit_code)
        self._emit(fault)
        if self.closing:
            return
        if not self._faults.restart_envs:
            self._give_up(fault_reports.fatal(None, fault))
        if not _is_current(env, failure):
            return  # it is being replaced already
        self._take_down(env, End.TIMED_OUT if failure.kind == "timeout" else End.CRASHED)
        env.after_fault = True
        self._back_off_or_retire(env)
        if not self._replace_probe(env) or all(map(self._never_starts, self.envs)):
            self._give_up(fault_reports.fatal("no env has completed a step", fault))
        elif all(other.health is Health.RETIRED for other in self.envs):
            self._give_up(fault_reports.fatal("every env has been retired", fault))
        self._advance()

    def slots_of(self, env: EnvState) -> slice:
        return self.slot_map.slots_of(env.index)

    def recycle(self, index: int) -> None:
        if self.envs[index].health is Health.UP:
            self._take_down(self.envs[index], End.ABANDONED, planned=True)
            self._advance()

    async def call_envs(self, function: EnvCall) -> list[Any]:
        """Run `function` on each instance that exists, between its steps. Raises `EnvError` if it raises."""
        payload = wrap(function, remote=self._remote)
        live = (env for env in self.envs if env.health in (Health.UP, Health.BUILDING))
        calls = ((env.host, messages.Call(env.index, payload)) for env in live)
        futures = [host.call_env(call) for host, call in calls if host and host.accepting]
        replies = [reply for future in futures if (reply := await asyncio.shield(future))]
        for reply in replies:
            if reply.error is not None:
                raise EnvError(f"a call on the envs failed:\n{reply.error}")
        return [unwrap(reply.result) for reply in replies if reply.result is not None]

    def _on_report(self, host: Host, report: messages.Report | HostExit) -> None:
        self.wake.set()
        if isinstance(report, messages.Done):
            self.final_infos |= report.final_infos
            if report.slow_s:
                self.assignment.note_slow_calls(host, report.slow_s)
            if self.assignment.sizing is None and not self.assignment.leaving:
                return
        try:
            match report:
                case messages.Done() if self.assignment.sizing and host.last_tick:
                    step_s = self.memory.heartbeat.step_s.item(host.indices[0])
                    self.assignment.sizing.observe(host.last_tick, step_s)
                case messages.Created(index, spec, traits) if not self.closing:
                    self._on_created(self._by_index[index], spec, traits)
                case messages.Failed():
                    self.fail(report)
                case messages.Refused(index, message):
                    self._on_refused(self._by_index[index], message)
                case messages.WrongMode(index, is_async) if self.spec is None:
                    self._launcher.correct_mode(is_async=is_async)
                    self._take_down(self._by_index[index], End.ABANDONED, renew=False)
                case messages.WrongMode(index):
                    problem = "the factory builds both async envs and ordinary ones"
                    self._on_refused(self._by_index[index], problem)
                case HostExit():
                    self._on_exit(host, report)
            self._advance()
        except Exception as error:
            self._give_up(error)

    def _learn_traits(self, traits: messages.EnvTraits) -> None:
        """Raises `ConfigError` if the envs must share a process, and cannot."""
        self.traits, sharing = traits, traits.sharing
        if sharing is None:
            return
        self._launcher.sharing = sharing
        if sharing.refusal is not None:
            raise ConfigError(sharing.refusal)
        if sharing.disturbs:
            self._emit(fault_reports.interference(sharing, self._runners, self.mode))

    def _on_created(self, env: EnvState, spec: EnvSpec | None, traits: messages.EnvTraits | None) -> None:
        if env.health is not Health.BUILDING:
            return
        if traits is not None:
            self._learn_traits(traits)
        if spec is not None:
            self.spec, self.slot_map = spec, spec.slot_map
            self.history = ActionHistory(spec, self.memory.buffers(spec))
            del self.envs[self.slot_map.count_instances(len(self._identities)) :]
            if surplus := env not in self.envs:
                self._take_down(env, End.ABANDONED)
                self.assignment.set_probe(self.envs[0], in_place_of=env)
            self._down &= set(self.envs)
            if surplus:
                return
        env.health = Health.UP
        self.assignment.awaited.discard(env)
        self.changes.append(EnvChange(self.slots_of(env), None, after_fault=env.after_fault))
        if env.after_fault:
            identity = self._identities[env.index]
            self._emit(EnvRestart(**fault_reports.identity_fields(identity), restarts=identity.restarts))
            env.after_fault = False

    def _on_refused(self, env: EnvState, message: str) -> None:
        if not env.has_worked and not self._steps_of(env):
            raise ConfigError(message)
        self.fail(messages.Failed(env.index, "bad_data", "create", message))

    def _on_exit(self, host: Host, host_exit: HostExit) -> None:
        if host_exit.orderly or (self.closing and host_exit.call.phase != "close" and host_exit.timed_out):
            return
        failure = fault_reports.failure_from(host_exit, self.hangs, at_shutdown=self.closing)
        faulty = failure.index if _is_current(self._by_index[failure.index], failure) else None
        siblings = (self._by_index[index] for index in host.indices if index != faulty)
        for sibling in siblings:
            if sibling.health in (Health.UP, Health.BUILDING):
                sibling.after_fault |= sibling.health is Health.UP
                self._take_down(sibling, End.ABANDONED, renew=sibling.health is Health.UP)
        self.fail(failure, exit_code=host_exit.code)

    def _fault_event(
        self, env: EnvState, failure: messages.Failed, slot: int | None, exit_code: int | None
    ) -> EnvFault:
        details = {}
        if self.history is not None and failure.phase in ("reset", "step"):
            row = self.slots_of(env).start if slot is None else slot
            details = self.history.details(row, in_step=failure.phase == "step")
        return EnvFault(
            **fault_reports.identity_fields(self._identities[env.index]),
            kind=failure.kind,
            phase=failure.phase,
            message=failure.message,
            traceback=failure.traceback,
            exit_code=exit_code,
            output=env.host.log.tail() if env.host and self._remote else "",
            **details,
        )

    def _take_down(self, env: EnvState, end: End, *, renew: bool = True, planned: bool = False) -> None:
        if env.health is Health.UP:
            self.changes.append(EnvChange(self.slots_of(env), end, planned))
        if renew:
            self._identities.renew(env.index)
        env.health = Health.DOWN
        self._down.add(env)
        self.assignment.awaited.discard(env)
        host = env.host
        if host is not None and host.connection is not None and host.accepting:
            # A host of its own goes too, and with it whatever the env leaked or left running.
            if len(host.indices) == 1:
                host.quit()
            else:
                host.request(messages.Close(env.index))

    def _back_off_or_retire(self, env: EnvState) -> None:
        steps, backoff = self._steps_of(env), env.backoff
        env.due = time.monotonic() + backoff.fail(steps)
        env.has_worked |= steps > 0
        if env.has_worked:
            retire = backoff.failures > 1 and backoff.failing_s > self._faults.outage_s
        else:
            retire = backoff.failures >= _ATTEMPTS_BEFORE_RETIRING
        if retire:
            env.health = Health.RETIRED
            self._down.discard(env)
            self._emit(EnvRetired(**fault_reports.identity_fields(self._identities[env.index])))

    def _never_starts(self, env: EnvState) -> bool:
        return not env.has_worked and env.backoff.failures >= _FIRST_ATTEMPTS and not self._steps_of(env)

    def _replace_probe(self, probe: EnvState) -> bool:
        """After a failure. It may be the only broken env, so others are tried. False if none is left.

        With the spec known, all can be built at once, so only one other is tried for its timing.
        """
        envs, has_spec = self.envs, self.spec is not None
        if self.assignment.sizing is None or probe.host is None:
            return True
        if has_spec or probe.index == 0:
            if probe.backoff.failures < _FIRST_ATTEMPTS and probe.health is not Health.RETIRED:
                return True
            if has_spec and (probe.index > 0 or len(envs) == 1):
                self.assignment.sizing.stop_timing()
                return True
        # Only a runner whose envs have worked goes round again: that is an outage, and not a bug.
        others = envs[probe.index + 1 :] + [env for env in envs[: probe.index + 1] if env.has_worked]
        others = [env for env in others if env.health is not Health.RETIRED]
        out_of_time = probe.index > 0 and not probe.has_worked and envs[0].backoff.failing_s > _PROBING_S
        if not others or out_of_time:
            return False
        self.assignment.set_probe(others[0], in_place_of=probe)
        return True

    def _advance(self) -> None:
        """Build all that is due."""
        if self.closing or self.error:
            return
        if self.spec is not None:
            self.assignment.spread(self.mode, self.slot_map, self._launcher.sharing)
        for env in list(self.assignment.leaving):
            self._move_to_own_host(env)
        now = time.monotonic()
        staying = self._down - self.assignment.leaving
        due = (env for env in staying if env.host and env.host.accepting and env.due <= now)
        for env in sorted(due, key=lambda env: env.index):
            assert env.host is not None
            self._down.remove(env)
            env.health = Health.BUILDING
            setup = [wrap(function, remote=self._remote) for function in self._identities.setup.values()]
            identity, limit = self._identities[env.index], self._step_limit
            env.host.request(messages.Create(env.index, identity, self.spec, setup, limit, self._needs_trial))

    @property
    def _needs_trial(self) -> bool:
        is_alone = self._remote and (self._runners.num_envs == 1 or self._runners.envs_per_host == 1)
        return self._launcher.sharing is None and not is_alone

    def _move_to_own_host(self, env: EnvState) -> None:
        """Take the next step of the move. It waits for the old host to be idle, so that no call is lost."""
        host = env.host
        if host is None or len(host.indices) == 1 or env.health is Health.RETIRED:
            self.assignment.leaving.remove(env)
        elif host.busy:
            return
        elif env.health is Health.DOWN:
            self.assignment.separate(env)
        elif self.may_interrupt:
            self._take_down(env, End.ABANDONED, planned=True)

    def _new_host(self, number: int, idle: Array) -> Host:
        first = self._identities[0]
        owner = "evaluation" if first.in_evaluation else f"runner-{first.worker_index}"
        log = self._launcher.log(f"{owner}-host-{number}")
        return Host(self._connect, log, self.memory.heartbeat, idle, self._on_report)

    @property
    def _remote(self) -> bool:
        return self.mode == "process"

    def _steps_of(self, env: EnvState) -> int:
        return int(self.history.steps[self.slots_of(env)].sum()) if self.history else 0

    def _give_up(self, error: Exception) -> None:
        self.error = self.error or error
        self.wake.set()


def _is_current(env: EnvState, failure: messages.Failed) -> bool:
    """Whether the failure is the current instance's, rather than of one that has been given up already."""
    return env.health is (Health.BUILDING if failure.phase == "create" else Health.UP)
