"""A runner's sub-envs as arrays of slots, wherever they live, and the status of each slot."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import anyio
import numpy as np
from msgspec.structs import replace

from asyncrl.actors.supervisor import unwrapped_errors
from asyncrl.config import Config, Faults
from asyncrl.envs.agent_steps import write_actions
from asyncrl.envs.calls import EnvCall
from asyncrl.envs.env_state import EnvChange, EnvState, Health
from asyncrl.envs.hosts.host import Host
from asyncrl.envs.hosts.launcher import Launcher
from asyncrl.envs.hosts.messages import Done, Failed, Tick
from asyncrl.envs.identities import EnvIdentities
from asyncrl.envs.results import Results, ValueCheck, read_agents, read_results
from asyncrl.envs.shared_memory import NO_SEED, RESET, STARTED, STEP, TERMINATED
from asyncrl.envs.supervisor import EnvSupervisor
from asyncrl.episodes.chunks import Array, Columns
from asyncrl.events import Event, FaultPhase, RunWarning
from asyncrl.live import SlotStatus

_BURSTS, _SMALLEST_BURST = 16, 16
_INSPECT_S = 0.05
_INSPECTIONS_PER_TRIM = 4
# At shutdown: finish the call in progress; then break it off and close; then be killed.
_FINISH_S, _CLOSE_S, _KILL_S = 0.5, 2.5, 1.0
_SMOOTHING = 0.3


class EnvPool:
    """`reset` and `step` queue commands, `submit` sends them, and `collect` takes what has come back.

    Nothing but `wait` blocks, so a slot that is slow or broken holds up only the others in its host.
    """

    def __init__(self, supervisor: EnvSupervisor, identities: EnvIdentities, faults: Faults) -> None:
        assert supervisor.spec is not None and supervisor.history is not None
        self.spec = supervisor.spec
        self.traits = supervisor.traits
        self.wake = supervisor.wake
        self.first_slot = identities.slots(self.spec.slot_map).start
        self.size = supervisor.slot_map.count_slots(len(supervisor.envs))
        self.in_evaluation = identities[0].in_evaluation
        self.timed = False
        """Set this to have `last_tick` tell the time."""
        self._supervisor = supervisor
        self._history = supervisor.history
        self._slot_map = supervisor.slot_map
        self._buffers = supervisor.memory.buffers(self.spec)
        self._check = ValueCheck(self.spec)
        self._status = _SlotStatusReader(supervisor, identities, self.first_slot)
        self._first_env_index = identities[0].env_index
        self._instance_of = self._slot_map.instance_of(np.arange(self.size))
        self._queued = np.zeros(self.size, np.uint8)
        self._recycle_after = faults.recycle_episodes
        self._burst = max(_SMALLEST_BURST, self.size // _BURSTS)
        self._burst_start = 0
        self._staggering = False
        self._resets = np.zeros(self.size, np.int64)

    @property
    def healthy(self) -> int:
        """The number of slots that have a working env."""
        return self._slot_map.count_slots(sum(env.health is Health.UP for env in self._supervisor.envs))

    @property
    def failed(self) -> bool:
        """Whether `collect` will raise."""
        return self._supervisor.error is not None

    @property
    def starting(self) -> bool:
        """Whether most envs are still being built, and should be given a moment."""
        return bool(self._supervisor.assignment.awaited)

    @property
    def is_idle(self) -> bool:
        return self._supervisor.is_idle and not self._staggering

    @property
    def last_tick(self) -> Done | None:
        """How long the first host's last tick took."""
        return self._supervisor.hosts[0].last_tick

    def slots(self) -> list[SlotStatus]:
        return self._status.read()

    def allow_interruptions(self) -> None:
        """From now on, an env that holds up its host is moved at once, and its episode is abandoned."""
        self._supervisor.may_interrupt = True

    def env_index(self, slot: int) -> int:
        """As in the `EnvContext` of the instance that has this slot."""
        return self._first_env_index + self._slot_map.instance_of(slot)

    def episode_seed(self, slot: int) -> int:
        return int(self._buffers.seeds[slot])

    def final_info(self, slot: int) -> dict[str, float]:
        """The numbers in the last `info` of the episode that has just ended in `slot`."""
        return self._supervisor.final_infos.pop(slot, {})

    async def call_envs(self, function: EnvCall) -> list[Any]:
        """The results of running `function` on each live instance. Raises `EnvError` if it raises."""
        return await self._supervisor.call_envs(function)

    def note_retries(self, slots: Array, retries: int) -> None:
        """Before a reset with a seed: how often that episode has been tried, for the global generators."""
        self._buffers.retries[slots] = retries

    def reset(self, slots: Array, seeds: Array | int = NO_SEED) -> None:
        self._queued[slots], self._buffers.seeds[slots] = RESET, seeds
        self._history.note_reset(slots)
        if self._recycle_after:
            self._resets[slots] += 1
            due = self._slot_map.by_instance(self._resets > self._recycle_after).all(1)
            for index in np.flatnonzero(due).tolist():
                self._supervisor.recycle(index)
        for env in list(self._supervisor.assignment.leaving):
            if np.count_nonzero(self._instance_of[slots] == env.index) == self._slot_map.width:
                self._supervisor.recycle(env.index)

    def step(self, slots: Array, actions: Columns) -> None:
        self._queued[slots] = STEP
        write_actions(self._buffers, slots, actions)
        self._history.note_actions(slots, actions)

    def submit(self) -> None:
        """Send the queued commands of every host that is idle. The rest stay queued."""
        supervisor = self._supervisor
        for change in supervisor.changes:  # the runner has yet to hear that these envs are gone
            self._queued[change.slots] = 0
        hosts = self._hosts()
        slots = (self._queued * supervisor.assignment.idle[hosts]).nonzero()[0]
        self._staggering = supervisor.mode == "task" and len(slots) > self._burst
        if self._staggering:
            slots = self._next_burst(slots)
        self._buffers.commands[slots] = self._queued[slots]
        self._queued[slots] = 0
        tick = Tick(self.timed or supervisor.assignment.sizing is not None)
        for number in set(hosts[slots].tolist()):
            supervisor.hosts[number].request(tick)

    async def wait(self) -> None:
        """Return once there may be something to collect, or somebody else has set `wake`."""
        if self.wake.is_set():
            await anyio.lowlevel.checkpoint()
        await self.wake.wait()
        self.wake.clear()

    def collect(self) -> tuple[Results, list[EnvChange]]:
        """The results that have come in, and then what has happened to instances since.

        Raises `EnvError` or `ConfigError` if the run cannot go on.
        """
        supervisor, buffers = self._supervisor, self._buffers
        readable = supervisor.assignment.idle[self._hosts()]
        for change in supervisor.changes:  # keep the steps that a host finished before it died
            readable[change.slots] = True
        slots = (buffers.outcomes[: self.size] * readable).nonzero()[0]
        results = read_results(buffers, slots)
        buffers.outcomes[slots] = 0
        results = self._without_bad_data(results)
        self._history.steps[results.slots] += results.outcomes != STARTED
        if supervisor.error is not None:
            raise supervisor.error
        changes, supervisor.changes = supervisor.changes, []
        for change in changes:
            self._queued[change.slots] = self._resets[change.slots] = 0
        return results, changes

    def _next_burst(self, slots: Array) -> Array:
        """Async envs that start together finish together, and then queue for the loop. So stagger them."""
        slots = np.roll(slots, -np.searchsorted(slots, self._burst_start))[: self._burst]
        self._burst_start = slots[-1] + 1
        self.wake.set()
        return slots

    def _hosts(self) -> Array:
        numbers = self._supervisor.assignment.numbers
        return numbers if self._slot_map.width == 1 else numbers[self._instance_of]

    def _without_bad_data(self, results: Results) -> Results:
        live = results.outcomes < TERMINATED
        problems = self._check.problems(results.observations, results.rewards, results.masks, live)
        if self.spec.agents is not None:
            results.agents = read_agents(self._buffers, results.slots, self._history.codecs)
            for agents in results.agents:
                for slot, problem in agents.problems().items():
                    problems[int(results.slots.searchsorted(slot))] = problem
        if not problems:
            return results
        # One fault for each instance, however many rows of a VectorEnv are bad.
        rows = {self._slot_map.instance_of(results.slots.item(row)): row for row in problems}
        for index, row in rows.items():
            phase: FaultPhase = "reset" if results.outcomes[row] == STARTED else "step"
            failure = Failed(index, "bad_data", phase, problems[row])
            self._supervisor.fail(failure, slot=results.slots.item(row))
        return self._without_bad_data(results.select(np.delete(np.arange(len(live)), list(problems))))


@asynccontextmanager
async def open_pool(
    config: Config, identities: EnvIdentities, launcher: Launcher, emit: Callable[[Event], None]
) -> AsyncIterator[EnvPool]:
    """Enter once the first env is built. Leaving, even by cancellation, closes every env and host."""
    with unwrapped_errors():
        async with anyio.create_task_group() as group:
            supervisor = EnvSupervisor(config, identities, launcher, emit)
            try:
                supervisor.inspect()
                group.start_soon(_inspect, supervisor)
                while supervisor.spec is None:
                    await supervisor.wake.wait()
                    supervisor.wake.clear()
                    if supervisor.error is not None:
                        raise supervisor.error
                pool = EnvPool(supervisor, identities, config.faults)
                if pool.size != len(identities) and not identities[0].in_evaluation:
                    cause = f"each VectorEnv has {pool.spec.width} sub-envs, so a runner has {pool.size}"
                    message = f"{cause} in place of the {len(identities)} from runners.num_envs"
                    emit(RunWarning(message=message))
                yield pool
            finally:
                group.cancel_scope.cancel()
                with anyio.CancelScope(shield=True):
                    await _shut_down(supervisor)


async def _inspect(supervisor: EnvSupervisor) -> None:
    while True:
        for _ in range(_INSPECTIONS_PER_TRIM):
            await anyio.sleep(_INSPECT_S)
            supervisor.inspect()
        for host in supervisor.hosts:
            host.trim_log()


async def _shut_down(supervisor: EnvSupervisor) -> None:
    supervisor.closing = True
    try:
        for stage, timeout_s in ((Host.quit, _FINISH_S), (Host.interrupt, _CLOSE_S), (Host.abort, _KILL_S)):
            for host in supervisor.hosts:
                stage(host)
            with anyio.move_on_after(timeout_s):
                while any(host.connection for host in supervisor.hosts):
                    await supervisor.wake.wait()
                    supervisor.wake.clear()
    finally:
        for host in supervisor.hosts:
            host.close()
        supervisor.memory.close()


class _SlotStatusReader:
    def __init__(self, supervisor: EnvSupervisor, identities: EnvIdentities, first_slot: int) -> None:
        self._supervisor = supervisor
        self._identities = identities
        self._first_slot = first_slot
        self._step_s = np.zeros(len(identities))

    def read(self) -> list[SlotStatus]:
        supervisor, latest = self._supervisor, self._supervisor.memory.heartbeat.step_s
        self._step_s += (latest - self._step_s) * np.where(self._step_s > 0, _SMOOTHING, 1)
        rows = {env.index: self._row(env) for env in supervisor.envs}
        for host in supervisor.hosts:
            if host.busy and (row := rows.get((call := host.current_call()).index)):
                row.phase, row.busy_s = call.phase, time.monotonic() - call.since
                row.deadline_s = supervisor.hangs.deadline_s(call.phase)
                if supervisor.hangs.looks_stuck(call.phase, row.busy_s, row.step_s or 0):
                    for index in rows.keys() & host.indices:
                        rows[index].state = "blocked"
                    row.state = "stuck"
        slots = range(supervisor.slot_map.count_slots(len(rows)))
        return [self._of_slot(rows[supervisor.slot_map.instance_of(slot)], slot) for slot in slots]

    def _of_slot(self, row: SlotStatus, slot: int) -> SlotStatus:
        history = self._supervisor.history
        assert history is not None
        steps, episode_steps = history.steps.item(slot), history.episode_steps(slot)
        return replace(row, env_index=self._first_slot + slot, steps=steps, episode_steps=episode_steps)

    def _row(self, env: EnvState) -> SlotStatus:
        identity = self._identities.members[env.index]
        step_s = self._step_s.item(env.index) or None
        place = {key: getattr(identity, key) for key in ("env_index", "worker_index", "in_evaluation")}
        return SlotStatus(**place, state=env.health.value, step_s=step_s)
