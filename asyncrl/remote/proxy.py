"""The trainer's side: it joins a remote runner's link to the run's own channels."""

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
from asyncrl.remote.messages import Instructions, Link, Report
from asyncrl.runners.channels import RunnerChannels
from asyncrl.runners.collector import EncodedRollout
from asyncrl.runners.rate_limiter import RunnerSteps


class RunnerProxy:
    """A remote runner's `RunnerHandle`."""

    spec: EnvSpec
    traits: EnvTraits

    def __init__(
        self, link: Link, identities: EnvIdentities, channels: RunnerChannels, steps: RunnerSteps
    ) -> None:
        self.outstanding = 0
        """The steps that have been granted and not yet queued."""
        self._link = link
        self._identities = identities
        self._channels = channels
        self._steps = steps
        self._wake_sender = steps.wake.set
        self._grant_steps = 0
        self._unsent = Instructions()
        self._last_report = Report()
        self._arriving = EncodedRollout(0, [])
        """A grant's steps are passed on in one piece, so that batches stay whole if the runner dies."""
        self._arrived: Channel[EncodedRollout] = Channel(steps=float("inf"))  # the grants bound it
        self._arrived_steps = 0
        self._slots: list[SlotStatus] = []
        self._pending_calls: dict[int, asyncio.Future[list[Any]]] = {}
        self._call_ids = count()
        self._is_stopping = False

    @property
    def healthy(self) -> int:
        return self._last_report.healthy

    @property
    def is_idle(self) -> bool:
        return self._last_report.is_idle

    def slots(self) -> list[SlotStatus]:
        return [replace(slot) for slot in self._slots]

    async def call_envs(self, call: EnvCall) -> list[Any]:
        cloudpickle.dumps(call)  # here, so that an error is the caller's and not the runner's
        if self._is_stopping:
            return []
        call_id = next(self._call_ids)
        self._unsent.calls[call_id] = call
        self._pending_calls[call_id] = asyncio.get_running_loop().create_future()
        self._wake_sender()
        return await asyncio.shield(self._pending_calls[call_id])

    def grant(self, steps: int) -> None:
        self._unsent.grants += 1
        self._unsent.grant_steps = self._grant_steps = steps
        self.outstanding += steps
        self._update_rate_limiter()
        self._wake_sender()

    async def send_instructions(self, issue_grants: Callable[[RunnerChannels], None]) -> None:
        """Each report wakes this too, which is how the gate and the curriculum are noticed."""
        channels, wake = self._channels, self._steps.wake
        last_sent: PolicyWeights | None = None
        gate_closed = False
        setup = self._identities.setup.copy()
        while True:
            await wake.wait()
            issue_grants(channels)
            wake.clear()
            instructions, self._unsent = self._unsent, Instructions()
            if (policies := channels.policies.value) is not None and policies is not last_sent:
                before = last_sent.weights if last_sent else {}
                new = {name: w for name, w in policies.weights.items() if before.get(name) is not w}
                instructions.policies = replace(policies, weights=new)
                instructions.unchanged = [*policies.weights.keys() - new.keys()]
                last_sent = policies
            if self._identities.setup != setup:
                instructions.setup = setup = self._identities.setup.copy()
            if instructions != Instructions() or gate_closed != channels.gate.closed:
                instructions.gate_closed = gate_closed = channels.gate.closed
                with suppress(RunnerLost):  # `receive` will say why
                    await self._link.send(cloudpickle.dumps(instructions))

    async def forward_rollouts(self) -> None:
        while True:
            rollout = await self._arrived.receive()
            await self._channels.queue.send(rollout, steps=rollout.env_steps, size=rollout.size)
            self._channels.sent += rollout.env_steps
            self.outstanding -= rollout.env_steps
            self._arrived_steps -= rollout.env_steps
            self._update_rate_limiter(sent=rollout.env_steps)
            del rollout  # or it would be held until the next one comes

    async def receive(self, timeout_s: float) -> Report:
        with anyio.move_on_after(timeout_s):
            report: Report = pickle.loads(await self._link.receive())
            await self._apply(report)
            return report
        raise RunnerLost(f"the runner has not been heard from for {timeout_s:g} s")

    async def stop(self) -> None:
        """Have the runner close its envs, and pass on its events meanwhile."""
        self._is_stopping = True
        for future in self._pending_calls.values():
            future.set_result([])
        self._pending_calls.clear()
        with suppress(RunnerLost):
            await self._link.send(pickle.dumps(Instructions(stop=True)))
            while True:
                for event in pickle.loads(await self._link.receive()).events:
                    self._channels.emit(event)

    async def _apply(self, report: Report) -> None:
        channels = self._channels
        if report.spec is not None and report.traits is not None:
            self.spec, self.traits = report.spec, report.traits
        self._slots = report.slots or self._slots
        channels.busy.add(report.acting_s - self._last_report.acting_s)
        channels.hooks.logged_elsewhere |= report.logged
        if report.restarts is not None:
            self._identities.catch_up(report.restarts)
        for event in report.events:
            channels.emit(event)
        if report.rollout is not None:
            self._arriving.env_steps += report.rollout.env_steps
            self._arriving.messages += report.rollout.messages
            if self._arriving.env_steps >= self._grant_steps:
                whole, self._arriving = self._arriving, EncodedRollout(0, [])
                self._arrived_steps += whole.env_steps
                await self._arrived.send(whole, steps=whole.env_steps)
        self._last_report = replace(report, rollout=None)
        self._update_rate_limiter()
        for episode, interruption in report.episodes:
            if interruption is None:
                channels.listener.finished(0, episode)
            else:
                channels.listener.interrupted(0, episode, interruption)
        for call_id, result in report.call_results.items():
            future = self._pending_calls.pop(call_id)
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)
        self._wake_sender()

    def _update_rate_limiter(self, sent: int = 0) -> None:
        # A VectorEnv may overshoot its grants, and a runner with no working env cannot use its own. Neither
        # may keep the next grant from being issued.
        promised = max(0, self.outstanding) if self.healthy else self._arrived_steps
        held = min(promised, self._arrived_steps + self._last_report.steps_held)
        self._channels.rate_limiter.update(self._steps, in_flight=promised - held, held=held, sent=sent)
