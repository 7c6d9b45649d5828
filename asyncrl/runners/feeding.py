"""A runner's life in training: act with the newest weights, and feed the learner's queue."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import anyio
import torch

from asyncrl.actors.channel import Channel
from asyncrl.actors.gate import Gate
from asyncrl.actors.latest import Latest
from asyncrl.actors.stopwatch import Stopwatch
from asyncrl.callbacks import Hooks
from asyncrl.config import Config
from asyncrl.envs.errands import Errand
from asyncrl.envs.hosts.launcher import Launcher
from asyncrl.envs.messages import Traits
from asyncrl.envs.pool import open_pool
from asyncrl.envs.roster import Roster
from asyncrl.envs.spaces import EnvSpec
from asyncrl.events import Event
from asyncrl.live import SlotStatus
from asyncrl.policies.weights import Lineup
from asyncrl.runners.assembly import assemble
from asyncrl.runners.collector import Delivery
from asyncrl.runners.pacing import Pacer
from asyncrl.runners.runner import IDLE, Runner, Scorekeeper


class Station(Protocol):
    """A working runner's envs, as the rest of the run sees them: an `EnvPool`, or a stand-in for one."""

    @property
    def spec(self) -> EnvSpec: ...

    @property
    def traits(self) -> Traits: ...

    @property
    def healthy(self) -> int: ...

    @property
    def settled(self) -> bool: ...

    def slots(self) -> list[SlotStatus]: ...

    async def ask(self, errand: Errand) -> list[Any]: ...


@dataclass
class Ports:
    """All that one training runner is connected to."""

    lineup: Latest[Lineup]
    pacer: Pacer
    queue: Channel[Delivery]
    gate: Gate
    score: Scorekeeper
    hooks: Hooks
    emit: Callable[[Event], None]
    join: Callable[[Station], AbstractContextManager[None]]
    """Entered once the first env is built, and left when the runner is done for."""
    busy: Stopwatch
    sent: int = 0


async def work(
    config: Config, launcher: Launcher, device: torch.device, roster: Roster, ports: Ports
) -> None:
    """One life of a runner. It runs until it is cancelled, or fails."""
    async with open_pool(config, roster, launcher, ports.emit) as pool:
        pool.allow_interruptions()
        with ports.join(pool):
            async with assemble(
                config, roster, pool, await ports.lineup.get(), device, ports.hooks
            ) as runner:
                runner.score = ports.score
                try:
                    await _feed(runner, ports)
                finally:
                    ports.busy.set(False)


async def _feed(runner: Runner, ports: Ports) -> None:
    recorder, pacer, gate = runner.recorder, ports.pacer, ports.gate
    runner.pool.wake.set()
    with pacer.account(runner.pool.wake) as account:
        while True:
            ports.busy.set(False)
            await runner.wait()
            await gate.wait()
            ports.busy.set(True)
            await runner.receive()
            in_flight = runner.steps_in_flight
            pacer.update(account, in_flight=in_flight, held=recorder.steps)

            # No await may come between this check and the allowance, which is for the newest weights.
            while (lineup := ports.lineup.value) is not None and lineup is not runner.lineup:
                await runner.load(lineup)
            if gate.closed:
                runner.pool.wake.set()
                continue
            # In lockstep, a reset waits like a step, or it would race with the update for its normaliser.
            if pacer.allowance or not runner.lockstep:
                runner.reset(runner.slots(IDLE))
            slots = runner.next_to_act(pacer.allowance)
            in_flight += len(slots)  # claimed before the await, during which other runners ask too
            pacer.update(account, in_flight=in_flight, held=recorder.steps)
            await runner.act(slots)

            while pacer.due and recorder.steps:
                ports.busy.set(False)
                async with pacer.sending:
                    for harvest in runner.take(pacer.due, as_episodes=ports.hooks.wants("on_sample_end")):
                        delivery = harvest.encoded()
                        await ports.hooks.fire("on_sample_end", harvest.episodes)
                        await ports.queue.send(delivery, steps=delivery.env_steps, size=delivery.size)
                        ports.sent += delivery.env_steps
                        pacer.update(
                            account, in_flight=in_flight, held=recorder.steps, sent=delivery.env_steps
                        )
                        await anyio.lowlevel.checkpoint()
