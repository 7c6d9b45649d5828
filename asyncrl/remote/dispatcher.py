"""Starting remote runners, and pacing them."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, ExitStack
from functools import cache

import anyio
import cloudpickle
import torch
from msgspec.structs import replace

from asyncrl.actors.supervisor import unwrapped_errors
from asyncrl.config import PPO, Config
from asyncrl.config.algorithms import ALGORITHMS
from asyncrl.config.serialization import name_of
from asyncrl.envs.hosts.launcher import Launcher
from asyncrl.envs.hosts.pickling import pack
from asyncrl.envs.identities import EnvIdentities
from asyncrl.errors import ConfigError
from asyncrl.remote.messages import Link, Start
from asyncrl.remote.proxy import RunnerProxy
from asyncrl.runners.runner import RunnerChannels

OpenLink = Callable[[], AbstractAsyncContextManager[Link]]

_LEAST_SILENCE_S = 10.0
_CLOSE_S = 4.0


class Dispatcher:
    """Paces remote runners with grants: each allows a share of one batch, and is answered by its steps.

    A grant goes to whichever runner has the fewest, and none holds more than its share of what the lag
    allows. So a slow or stuck one does not hold up the others.
    """

    def __init__(self, config: Config, launcher: Launcher, device: torch.device, open_link: OpenLink) -> None:
        self._faults, self._open_link, self._relays = config.faults, open_link, list[RunnerProxy]()
        self._is_inline, self._launcher = launcher.mode == "inline", launcher
        self._device = str(device) if config.runners.placement == "process" else "cpu"  # Ray reserves no GPU
        self._runners, self._max_lag = config.runners.num_env_runners, config.algorithm.max_policy_lag
        # The envs travel by themselves, and the settings of a user's algorithm may not be importable there.
        algorithm = config.algorithm if type(config.algorithm) in ALGORITHMS.values() else PPO()
        evaluation = replace(config.evaluation, env=None, env_config={})
        self._config = replace(config, env=name_of(config.env), algorithm=algorithm, evaluation=evaluation)
        self._env = pack(launcher.source)

    async def work(self, roster: EnvIdentities, channels: RunnerChannels) -> None:
        """One life of a runner. It runs until it is cancelled, or fails."""
        start = Start(self._config, self._env, roster, self._device, str(self._launcher.logs))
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
            with (
                channels.rate_limiter.account(asyncio.Event()) as account,
                ExitStack() as joined,
                unwrapped_errors(),
            ):
                relay = RunnerProxy(link, roster, channels, account)
                try:
                    async with anyio.create_task_group() as group:
                        group.start_soon(relay.send_orders, self._deal)
                        group.start_soon(relay.forward)
                        await self._listen(relay, channels, joined)
                finally:
                    with anyio.move_on_after(_CLOSE_S, shield=True):
                        await relay.dismiss()

    async def _listen(self, relay: RunnerProxy, channels: RunnerChannels, joined: ExitStack) -> None:
        faults, patience_s = self._faults, self._faults.start_timeout_s
        while True:
            report = await relay.receive(max(patience_s, _LEAST_SILENCE_S))
            if report.error is not None:
                raise report.error
            if report.spec is not None:
                joined.enter_context(channels.join(relay))
                self._relays.append(relay)
                joined.callback(self._relays.remove, relay)
                # An inline env blocks its runner for as long as any of its calls takes.
                patience_s = (
                    max(patience_s, faults.reset_timeout_s) if self._is_inline else faults.step_timeout_s
                )

    def _deal(self, channels: RunnerChannels) -> None:
        grant_steps = _grant_steps(channels.rate_limiter.batch_steps, self._runners)
        most_open = (self._max_lag + 1) * channels.rate_limiter.batch_steps / self._runners
        while (
            self._relays
            and channels.policies.value is not None
            and channels.rate_limiter.allowance >= grant_steps
        ):
            working = [relay for relay in self._relays if relay.healthy and relay.outstanding < most_open]
            if not working:
                return
            min(working, key=lambda relay: relay.outstanding).grant(grant_steps)


@cache
def _grant_steps(batch_steps: int, runners: int) -> int:
    return next(n for n in range(max(1, batch_steps // runners), 0, -1) if batch_steps % n == 0)
