"""The trainer's side: it joins a remote runner's link to the run's own ports."""

import asyncio
import pickle
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

import anyio
import cloudpickle
from msgspec.structs import replace

from asyncrl.actors.channel import Channel
from asyncrl.envs.calls import EnvCall
from asyncrl.envs.hosts.messages import EnvTraits
from asyncrl.envs.identities import EnvIdentities
from asyncrl.envs.spaces import EnvSpec
from asyncrl.errors import RunnerLost
from asyncrl.live import SlotStatus
from asyncrl.policies.weights import PolicyWeights
from asyncrl.remote.messages import Link, Orders, Report
from asyncrl.runners.collector import EncodedRollout
from asyncrl.runners.rate_limiter import RunnerSteps
from asyncrl.runners.runner import RunnerChannels


class RunnerProxy:
    """Stands in for a remote runner's pool."""

    spec: EnvSpec
    traits: EnvTraits

    def __init__(
        self, link: Link, roster: EnvIdentities, channels: RunnerChannels, account: RunnerSteps
    ) -> None:
        self.outstanding = 0
        """The steps that have been granted and not yet queued."""
        self._link, self._roster, self._channels, self._account = link, roster, channels, account
        self._grant_steps, self._orders, self._last = 0, Orders(), Report()
        self._arriving = EncodedRollout(0, [])
        """A grant's steps are passed on in one piece, so that batches stay whole if the runner dies."""
        self._arrived: Channel[EncodedRollout] = Channel(steps=float("inf"))  # the grants bound it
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

    async def ask(self, errand: EnvCall) -> list[Any]:
        cloudpickle.dumps(errand)  # here, so that an error is the caller's and not the runner's
        if self._is_over:
            return []
        number = next(self._numbers)
        self._orders.errands[number] = errand
        self._answers[number] = asyncio.get_running_loop().create_future()
        self._account.wake.set()
        return await asyncio.shield(self._answers[number])

    def grant(self, steps: int) -> None:
        self._orders.grants += 1
        self._orders.grant_steps = self._grant_steps = steps
        self.outstanding += steps
        self._update_account()
        self._account.wake.set()

    async def send_orders(self, deal: Callable[[RunnerChannels], None]) -> None:
        """Each report wakes this too, which is how the gate and the curriculum are noticed."""
        channels, wake = self._channels, self._account.wake
        known: PolicyWeights | None = None
        held, setup = False, self._roster.setup.copy()
        while True:
            await wake.wait()
            deal(channels)
            wake.clear()
            orders, self._orders = self._orders, Orders()
            if (policies := channels.policies.value) is not None and policies is not known:
                new = {
                    k: w
                    for k, w in policies.weights.items()
                    if known is None or known.weights.get(k) is not w
                }
                orders.policies, orders.kept = (
                    replace(policies, weights=new),
                    [*policies.weights.keys() - new.keys()],
                )
                known = policies
            if self._roster.setup != setup:
                orders.setup = setup = self._roster.setup.copy()
            if orders != Orders() or held != channels.gate.closed:
                orders.held = held = channels.gate.closed
                with suppress(RunnerLost):  # `receive` will say why
                    await self._link.send(cloudpickle.dumps(orders))

    async def forward(self) -> None:
        while True:
            delivery = await self._arrived.receive()
            await self._channels.queue.send(delivery, steps=delivery.env_steps, size=delivery.size)
            self._channels.sent += delivery.env_steps
            self.outstanding -= delivery.env_steps
            self._arrived_steps -= delivery.env_steps
            self._update_account(sent=delivery.env_steps)
            del delivery  # or it would be held until the next one comes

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
                    self._channels.emit(event)

    async def _take_in(self, report: Report) -> None:
        channels = self._channels
        if report.spec is not None and report.traits is not None:
            self.spec, self.traits = report.spec, report.traits
        self._slots = report.slots or self._slots
        channels.busy.add(report.acting_s - self._last.acting_s)
        channels.hooks.logged_elsewhere |= report.logged
        if report.restarts is not None:
            self._roster.catch_up(report.restarts)
        for event in report.events:
            channels.emit(event)
        if report.delivery is not None:
            self._arriving.env_steps += report.delivery.env_steps
            self._arriving.messages += report.delivery.messages
            if self._arriving.env_steps >= self._grant_steps:
                whole, self._arriving = self._arriving, EncodedRollout(0, [])
                self._arrived_steps += whole.env_steps
                await self._arrived.send(whole, steps=whole.env_steps)
        self._last = replace(report, delivery=None)
        self._update_account()
        for score, interruption in report.episodes:
            if interruption is None:
                channels.listener.finished(0, score)
            else:
                channels.listener.interrupted(0, score, interruption)
        for number, answer in report.answers.items():
            future = self._answers.pop(number)
            if isinstance(answer, Exception):
                future.set_exception(answer)
            else:
                future.set_result(answer)
        self._account.wake.set()

    def _update_account(self, sent: int = 0) -> None:
        # A VectorEnv may overshoot its grants, and a runner with no working env cannot use its own. Neither
        # may keep the next grant from being dealt.
        promised = max(0, self.outstanding) if self.healthy else self._arrived_steps
        held = min(promised, self._arrived_steps + self._last.steps_held)
        self._channels.rate_limiter.update(self._account, in_flight=promised - held, held=held, sent=sent)
