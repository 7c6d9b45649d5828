"""Finding out whether two instances of an env disturb each other in one process.

The first instance takes the same random actions twice: alone, and alternating with a second. Each trial is in
a sandboxed fork, so both start from the same state, and the real instance is not touched.
"""

import asyncio
import time
import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace as replace_fields

from asyncrl.envs.agent_steps import AgentCodec, write_actions
from asyncrl.envs.async_env import run_at_once
from asyncrl.envs.hosts import sandbox
from asyncrl.envs.hosts.messages import Create, Failed, Refused, Report, Sharing, Tick
from asyncrl.envs.hosts.process_state import find_generators
from asyncrl.envs.hosts.worker import FirstEnv, HostSettings, Worker
from asyncrl.envs.random_actions import random_actions
from asyncrl.envs.results import Results, read_agents, read_results
from asyncrl.envs.shared_memory import RESET, STEP, TERMINATED, SharedMemory

_FEWEST_CALLS, _MOST_CALLS = 18, 128
_ENOUGH_S, _LONGEST_TRIAL_S, _LONGEST_BUILD_S = 0.05, 1.0, 10.0


class _CallRecord(msgspec.Struct, array_like=True):
    """Checksums of what one call of the first instance gave, and the time that it took."""

    observations: int = 0
    rewards: int = 0
    seconds: float = 0.0
    refusal: str | None = None


async def try_together(settings: HostSettings, first: FirstEnv, on_wait: Callable[[], None]) -> Sharing:
    """The verdict is unknown for an env that is slow, or that acts outside its process."""

    async def pause(seconds: float) -> None:
        on_wait()
        await (asyncio.sleep if settings.awaits else _block)(seconds)

    def work(write: sandbox.Write) -> None:
        write(msgspec.json.encode(_compare(settings, first)))

    if first.build_s > _LONGEST_BUILD_S or sandbox.shares_memory():
        return Sharing("unknown")
    try:
        limit_s = 6 * _LONGEST_TRIAL_S + 3 * first.build_s
        output = await sandbox.output_of_fork(work, limit_s, pause, own_group=True)
    except OSError:
        return Sharing("unknown")
    return msgspec.json.decode(output, type=Sharing) if output else Sharing("unknown")


async def _block(seconds: float) -> None:
    time.sleep(seconds)


def _compare(settings: HostSettings, first: FirstEnv) -> Sharing:
    # Sharing a stream of random numbers does no harm, so here each instance gets its own.
    generators = settings.generators if settings.owns_process else find_generators()
    settings = replace(settings, generators=generators, owns_process=True)
    alone = _trial_in_fork(settings, first, 1, None, _LONGEST_TRIAL_S)
    together = _trial_in_fork(settings, first, 2, len(alone), 2.5 * _LONGEST_TRIAL_S + 3 * first.build_s)
    if together and together[0].refusal:
        return Sharing("unknown", refusal=together[0].refusal)
    if len(alone) < _FEWEST_CALLS or len(together) < len(alone):
        return Sharing("unknown")
    reset_s = min(call.seconds for call in alone[:2])
    if _checksums(alone) == _checksums(together):
        return Sharing("independent", reset_s)
    if _checksums(alone) != _checksums(_trial_in_fork(settings, first, 1, len(alone), _LONGEST_TRIAL_S)):
        return Sharing("unknown", reset_s)  # it follows a clock, or samples the system's entropy
    has_same_rewards = all(a.rewards == b.rewards for a, b in zip(alone, together, strict=True))
    return Sharing("observations" if has_same_rewards else "rewards", reset_s)


def _checksums(calls: list[_CallRecord]) -> list[tuple[int, int]]:
    return [(call.observations, call.rewards) for call in calls]


def _trial_in_fork(
    settings: HostSettings, first: FirstEnv, instances: int, calls: int | None, limit_s: float
) -> list[_CallRecord]:
    def work(write: sandbox.Write) -> None:
        trial = _Trial(settings, first, instances).run(calls, lambda c: write(msgspec.json.encode(c) + b"\n"))
        if settings.awaits:
            asyncio.SelectorEventLoop().run_until_complete(trial)
        else:
            run_at_once(trial)

    output = run_at_once(sandbox.output_of_fork(work, limit_s, _block))
    return msgspec.json.Decoder(_CallRecord).decode_lines(output)


class _Trial:
    """Drives a worker by hand, with step buffers of its own. After a fault, an instance is only reset."""

    def __init__(self, settings: HostSettings, first: FirstEnv, instances: int) -> None:
        identity = first.request.identity
        self._first, self._instances = first, instances
        self._spec, self._slot_map = first.spec, first.spec.slot_map
        memory = SharedMemory(self._slot_map.count_slots(instances))
        self._buffers = memory.buffers(first.spec)
        self._reports: list[Report] = []
        self._codecs: dict[int, AgentCodec] = {}

        def build(given: dict[str, Any]) -> Any:
            return first.enter() if given["env_index"] == identity.env_index else settings.build(given)

        own_settings = replace(settings, build=build)
        self._worker = Worker(own_settings, memory, self._reports.append, own_generators=True)

    async def run(self, calls: int | None, write: Callable[[_CallRecord], object]) -> None:
        """With no number of `calls`, as many as are quick. The first two are resets."""
        sandbox.block_side_effects()
        if not await self._create(write):
            return
        began, latest = time.monotonic(), dict[int, Results | None]()
        randoms = [np.random.default_rng(index) for index in range(self._instances)]
        for number in range(_MOST_CALLS if calls is None else calls):
            if calls is None and number >= _FEWEST_CALLS and time.monotonic() - began > _ENOUGH_S:
                return
            for index, random in enumerate(randoms):
                start = time.monotonic()
                latest[index] = await self._call(index, latest[index] if number > 1 else None, random)
                if index == 0:
                    write(_record_of(latest[0], time.monotonic() - start))

    async def _create(self, write: Callable[[_CallRecord], object]) -> bool:
        request, identity = self._first.request, self._first.request.identity
        for index in range(self._instances):
            keys = ("env_index", "vector_index", "seed")
            own = replace_fields(identity, **{key: getattr(identity, key) + index for key in keys})
            await self._worker.handle(Create(index, own, self._spec, request.setup, request.step_limit))
        for report in self._reports:
            if isinstance(report, Refused):
                write(_CallRecord(refusal=report.message))
        return not any(isinstance(report, Refused | Failed) for report in self._reports)

    async def _call(self, index: int, before: Results | None, random: np.random.Generator) -> Results | None:
        spec, buffers = self._spec, self._buffers
        slots = np.r_[self._slot_map.slots_of(index)]
        if before is None or (before.outcomes >= TERMINATED).any():
            buffers.commands[slots], buffers.seeds[slots] = RESET, random.integers(2**31)
        else:
            buffers.commands[slots] = STEP
            write_actions(buffers, slots, random_actions(spec, before, random))
        self._reports.clear()
        await self._worker.handle(Tick())
        if any(isinstance(report, Failed) for report in self._reports):
            return None
        results = read_results(buffers, slots)
        if spec.agents is not None:
            results.agents = read_agents(buffers, slots, self._codecs)
        return results


def _record_of(results: Results | None, seconds: float) -> _CallRecord:
    parts = [] if results is None else results.parts
    observations = b"".join(a.tobytes() for part in parts for a in (*part.observations.values(), part.masks))
    rewards = b"".join(a.tobytes() for part in parts for a in (part.rewards, part.outcomes))
    return _CallRecord(zlib.crc32(observations), zlib.crc32(rewards), seconds)
