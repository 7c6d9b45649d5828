"""Starting remote runners, and limiting their rate."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, ExitStack
from functools import cache

import anyio
import cloudpickle
from msgspec.structs import replace

from asyncrl.actors.supervisor import unwrapped_errors
from asyncrl.config import PPO, Config
from asyncrl.config.serialization import name_of
from asyncrl.envs.hosts.launcher import Launcher
from asyncrl.envs.hosts.pickling import pack
from asyncrl.envs.identities import EnvIdentities
from asyncrl.errors import ConfigError
from asyncrl.remote.messages import Link, Start
from asyncrl.remote.proxy import RunnerProxy
from asyncrl.runners.channels import RunnerChannels

OpenLink = Callable[[], AbstractAsyncContextManager[Link]]

_MIN_TIMEOUT_S = 10.0
_CLOSE_S = 4.0


class Dispatcher:
    """Limits remote runners with grants: each allows a share of one batch, and is answered by its steps.

    A grant goes to whichever runner has the fewest, and none holds more than its share of what the lag
    allows. So a slow or stuck one does not hold up the others.
    """

    def __init__(self, config: Config, launcher: Launcher, open_link: OpenLink) -> None:
        self._launcher = launcher
        self._open_link = open_link
        self._proxies: list[RunnerProxy] = []
        device = config.device if config.runners.placement == "process" else "cpu"  # Ray reserves no GPU
        self._max_lag = config.algorithm.max_policy_lag
        # The env is sent separately, and a user's algorithm settings may not be importable there.
        # Their stand-in must not allow CUDA graphs, which the user's code may not be safe beside.
        algorithm = config.algorithm if config.algorithm.is_built_in else PPO(compile=False)
        evaluation = replace(config.evaluation, env=None, env_config={})
        self._config = replace(
            config, env=name_of(config.env), algorithm=algorithm, evaluation=evaluation, device=device
        )
        self._env_factory = pack(launcher.factory)

    async def run_training_runner(self, identities: EnvIdentities, channels: RunnerChannels) -> None:
        """Start one runner, and serve it until this is cancelled, or the runner fails."""
        start = Start(self._config, self._env_factory, identities, str(self._launcher.logs))
        try:
            message = cloudpickle.dumps(start)
        except Exception as error:
            placement = self._config.runners.placement
            raise ConfigError(
                f'runners.placement = "{placement}" needs a config that can be pickled: {error}'
            ) from None
        async with self._open_link() as link:
            with anyio.move_on_after(self._config.faults.start_timeout_s):
                await link.send(message)
            with (
                channels.rate_limiter.register(asyncio.Event()) as steps,
                ExitStack() as joined,
                unwrapped_errors(),
            ):
                proxy = RunnerProxy(link, identities, channels, steps)
                try:
                    async with anyio.create_task_group() as group:
                        group.start_soon(proxy.send_instructions, self._issue_grants)
                        group.start_soon(proxy.forward_rollouts)
                        await self._receive_reports(proxy, channels, joined)
                finally:
                    with anyio.move_on_after(_CLOSE_S, shield=True):
                        await proxy.stop()

    async def _receive_reports(self, proxy: RunnerProxy, channels: RunnerChannels, joined: ExitStack) -> None:
        faults = self._config.faults
        timeout_s = faults.start_timeout_s
        while True:
            report = await proxy.receive(max(timeout_s, _MIN_TIMEOUT_S))
            if report.error is not None:
                raise report.error
            if report.spec is not None:
                joined.enter_context(channels.join(proxy))
                self._proxies.append(proxy)
                joined.callback(self._proxies.remove, proxy)
                # An inline env blocks its runner for as long as any of its calls takes.
                is_inline = self._launcher.mode == "inline"
                timeout_s = max(timeout_s, faults.reset_timeout_s) if is_inline else faults.step_timeout_s

    def _issue_grants(self, channels: RunnerChannels) -> None:
        if channels.policies.value is None:
            return
        batch_steps, runners = channels.rate_limiter.batch_steps, self._config.runners.num_env_runners
        grant_steps = _grant_steps(batch_steps, runners)
        most_outstanding = (self._max_lag + 1) * batch_steps / runners
        while channels.rate_limiter.allowance >= grant_steps:
            ready = [p for p in self._proxies if p.healthy and p.outstanding < most_outstanding]
            if not ready:
                return
            min(ready, key=lambda proxy: proxy.outstanding).grant(grant_steps)


@cache
def _grant_steps(batch_steps: int, runners: int) -> int:
    return next(n for n in range(max(1, batch_steps // runners), 0, -1) if batch_steps % n == 0)
