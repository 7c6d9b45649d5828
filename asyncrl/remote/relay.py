"""The trainer's side: it joins each remote runner's link to the run's own ports."""

import asyncio
import pickle
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, ExitStack, suppress
from itertools import count
from typing import Any

import anyio
import cloudpickle
import numpy as np
import torch
from msgspec.structs import replace

from asyncrl.actors.channel import Channel
from asyncrl.actors.supervisor import unwrapped_errors
from asyncrl.config import PPO, Config, Evaluation, Stop
from asyncrl.envs.errands import Errand
from asyncrl.envs.hosts.launcher import Launcher
from asyncrl.envs.hosts.shipping import pack
from asyncrl.envs.roster import Roster
from asyncrl.envs.spaces import EnvSpec
from asyncrl.errors import ConfigError
from asyncrl.live import SlotStatus
from asyncrl.policies.weights import Lineup
from asyncrl.remote.messages import Link, Orders, Report, RunnerLost, Start
from asyncrl.runners.collector import Delivery
from asyncrl.runners.feeding import Ports
from asyncrl.runners.pacing import Account

OpenLink = Callable[[], AbstractAsyncContextManager[Link]]

_LEAST_SILENCE_S = 10.0
_CLOSE_S = 4.0


class Dispatcher:
    """Paces remote runners with grants: each allows a share of one batch, and is answered by its steps.

    A grant goes to whichever runner has the fewest, so a slow or stuck one holds the others up least.
    """

    def __init__(self, config: Config, launcher: Launcher, device: torch.device, open_link: OpenLink) -> None:
        batch_steps, runners = config.algorithm.batch_steps, config.runners.num_env_runners
        self._grant_steps = next(
            n for n in range(max(1, batch_steps // runners), 0, -1) if batch_steps % n == 0
        )
        self._faults, self._open_link, self._relays = config.faults, open_link, list[_Relay]()
        self._is_inline, self._launcher = launcher.mode == "inline", launcher
        self._device = (
            str(device) if config.runners.placement == "process" or device.type == "cpu" else "auto"
        )
        # The env travels by itself, and the rest is of no use to a runner.
        self._config = replace(
            config, env="shipped", env_config={}, algorithm=PPO(), evaluation=Evaluation(), stop=Stop()
        )
        self._env = pack(launcher.source)

    async def work(self, roster: Roster, ports: Ports) -> None:
        """One life of a runner. It runs until it is cancelled, or fails."""
        start = Start(
            self._config, self._env, roster, self._device, str(self._launcher.logs), self._grant_steps
        )
        try:
            message = cloudpickle.dumps(start)
        except Exception as error:
            placement = self._config.runners.placement
            raise ConfigError(
                f'runners.placement = "{placement}" needs a config that can be pickled: {error}'
            ) from None
        async with self._open_link() as link:
            with anyio.move_on_after(self._faults.start_timeout_s):
                await link.send(message)
            with ports.pacer.account(asyncio.Event()) as account, ExitStack() as joined, unwrapped_errors():
                relay = _Relay(link, roster, ports, account, self._grant_steps)
                try:
                    async with anyio.create_task_group() as group:
                        group.start_soon(relay.send_orders, self._deal)
                        group.start_soon(relay.forward)
                        await self._listen(relay, ports, joined)
                finally:
                    with anyio.move_on_after(_CLOSE_S, shield=True):
                        await relay.dismiss()

    async def _listen(self, relay: "_Relay", ports: Ports, joined: ExitStack) -> None:
        faults, patience_s = self._faults, self._faults.start_timeout_s
        while True:
            report = await relay.receive(max(patience_s, _LEAST_SILENCE_S))
            if report.error is not None:
                raise report.error
            if report.spec is not None:
                joined.enter_context(ports.join(relay))
                self._relays.append(relay)
                joined.callback(self._relays.remove, relay)
                # An inline env blocks its runner for as long as any of its calls takes.
                patience_s = (
                    max(patience_s, faults.reset_timeout_s) if self._is_inline else faults.step_timeout_s
                )

    def _deal(self, ports: Ports) -> None:
        while self._relays and ports.lineup.value is not None and ports.pacer.allowance >= self._grant_steps:
            min(self._relays, key=lambda relay: relay.outstanding).grant()


class _Relay:
    """Stands in for a remote runner's pool."""

    spec: EnvSpec

    def __init__(self, link: Link, roster: Roster, ports: Ports, account: Account, grant_steps: int) -> None:
        self.outstanding = 0
        """The steps that have been granted and not yet queued."""
        self._link, self._roster, self._ports, self._account = link, roster, ports, account
        self._grant_steps, self._orders, self._last = grant_steps, Orders(), Report()
        self._arrived: Channel[Delivery] = Channel(steps=float("inf"))  # the grants bound it
        self._arrived_steps, self._slots = 0, list[SlotStatus]()
        self._answers: dict[int, asyncio.Future[list[Any]]] = {}
        self._numbers, self._is_over = count(), False

    @property
    def healthy(self) -> int:
        return self._last.healthy

    @property
    def settled(self) -> bool:
        return self._last.at_rest

    def slots(self) -> list[SlotStatus]:
        return [replace(slot) for slot in self._slots]

    async def ask(self, errand: Errand) -> list[Any]:
        cloudpickle.dumps(errand)  # here, so that an error is the caller's and not the runner's
        if self._is_over:
            return []
        number = next(self._numbers)
        self._orders.errands[number] = errand
        self._answers[number] = asyncio.get_running_loop().create_future()
        self._account.wake.set()
        return await asyncio.shield(self._answers[number])

    def grant(self) -> None:
        self._orders.grants += 1
        self.outstanding += self._grant_steps
        self._update_account()
        self._account.wake.set()

    async def send_orders(self, deal: Callable[[Ports], None]) -> None:
        """Each report wakes this too, which is how the gate and the curriculum are noticed."""
        ports, wake = self._ports, self._account.wake
        known: Lineup | None = None
        held, setup = False, self._roster.setup.copy()
        while True:
            await wake.wait()
            deal(ports)
            wake.clear()
            orders, self._orders = self._orders, Orders()
            if (lineup := ports.lineup.value) is not None and lineup is not known:
                new = {
                    k: w for k, w in lineup.weights.items() if known is None or known.weights.get(k) is not w
                }
                orders.lineup, orders.kept = (
                    replace(lineup, weights=new),
                    [*lineup.weights.keys() - new.keys()],
                )
                known = lineup
            if self._roster.setup != setup:
                orders.setup = setup = self._roster.setup.copy()
            if orders != Orders() or held != ports.gate.closed:
                orders.held = held = ports.gate.closed
                with suppress(RunnerLost):  # `receive` will say why
                    await self._link.send(cloudpickle.dumps(orders))

    async def forward(self) -> None:
        while True:
            delivery = await self._arrived.receive()
            await self._ports.queue.send(delivery, steps=delivery.env_steps, size=delivery.size)
            self._ports.sent += delivery.env_steps
            self.outstanding -= delivery.env_steps
            self._arrived_steps -= delivery.env_steps
            self._update_account(sent=delivery.env_steps)

    async def receive(self, patience_s: float) -> Report:
        with anyio.move_on_after(patience_s):
            report: Report = pickle.loads(await self._link.receive())
            await self._take_in(report)
            return report
        raise RunnerLost(f"the runner has not been heard from for {patience_s:g} s")

    async def dismiss(self) -> None:
        """Have it close its envs, and pass on what it says meanwhile."""
        self._is_over = True
        for answer in self._answers.values():
            answer.set_result([])
        self._answers.clear()
        with suppress(RunnerLost):
            await self._link.send(pickle.dumps(Orders(stop=True)))
            while True:
                for event in pickle.loads(await self._link.receive()).events:
                    self._ports.emit(event)

    async def _take_in(self, report: Report) -> None:
        ports = self._ports
        if report.spec is not None:
            self.spec = report.spec
        self._slots = report.slots or self._slots
        ports.busy.add(report.acting_s - self._last.acting_s)
        ports.hooks.logged_elsewhere |= report.logged
        if report.restarts is not None:
            self._roster.catch_up(report.restarts)
        for event in report.events:
            ports.emit(event)
        if report.delivery is not None:
            self._arrived_steps += report.delivery.env_steps
            await self._arrived.send(report.delivery, steps=report.delivery.env_steps)
        self._last = replace(report, delivery=None)
        self._update_account()
        for score in report.scores:
            ports.score.finished(0, score)
        ports.score.interrupted(np.arange(report.interrupted))
        for number, answer in report.answers.items():
            future = self._answers.pop(number)
            if isinstance(answer, Exception):
                future.set_exception(answer)
            else:
                future.set_result(answer)
        self._account.wake.set()

    def _update_account(self, sent: int = 0) -> None:
        held = self._arrived_steps + self._last.steps_held
        self._ports.pacer.update(
            self._account, in_flight=max(0, self.outstanding - held), held=held, sent=sent
        )
