"""The ways to train, sample and evaluate from Python."""

import asyncio
import importlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import anyio
from msgspec.structs import replace

from asyncrl.actors.supervisor import unwrapped_errors
from asyncrl.actors.thread import run_in_thread
from asyncrl.config import Config
from asyncrl.envs.calls import call_method
from asyncrl.envs.hosts.launcher import open_launcher
from asyncrl.errors import AsyncRLError, ConfigError
from asyncrl.events import EvaluationResult, Event, StopReason, Summary
from asyncrl.runs.lifecycle import Lifecycle

if TYPE_CHECKING:  # these import torch, which is done off the loop
    from asyncrl.policies.policy import Policy
    from asyncrl.policies.team import Team
    from asyncrl.runners.sampling import Sampler
    from asyncrl.runs.training import Training

T = TypeVar("T")


class Trainer:
    """A run in progress. Get one from `open_trainer`, and use it from tasks on the same event loop."""

    def __init__(self, config: Config, lifecycle: Lifecycle, training: "Training") -> None:
        self._config = config
        self._lifecycle = lifecycle
        self._training = training
        self._error_seen = False

    @property
    def policy(self) -> "Policy | Team":
        """A snapshot of the newest weights. It never changes, works in any thread, and outlives the run.

        With a multi-agent env it is a `Team`.
        """
        return self._training.policy

    async def events(self) -> AsyncIterator[Event]:
        """The recent events, then each new one, until the run is over.

        There may be any number of subscribers. One that falls behind slows nothing, and gets a `Missed`.
        """
        async for batch in self._lifecycle.bus.batches():
            for event in batch:
                yield event

    async def pause(self) -> None:
        """Return once the counters stand still. No deadline runs against a paused env."""
        await self._training.pause()

    async def resume(self) -> None:
        self._training.resume()

    async def checkpoint(self) -> Path:
        """Save the run as of its last update, and return the file. After the run, return its last one."""
        return await self._training.checkpointer.save()

    async def evaluate(self) -> EvaluationResult:
        """Evaluate the newest weights, once any evaluation in progress is done."""
        result = await self._while_running(self._training.evaluate)
        if result is None:
            result = await evaluate(self._config, self.policy)
            result = replace(result, env_steps=self._training.learner.state.env_steps)
        return result

    async def call_envs(self, method: str, /, *args: Any, keep: bool = False, **keywords: Any) -> list[Any]:
        """Call a method of every live training env, between its steps, and return the results.

        With `keep`, every env that is built later gets the latest such call too. Raises `EnvError` if the
        method raises, which is not a fault of the env.
        """
        call = partial(call_method, method, args, keywords)
        return await self._training.runner_group.curriculum.run(call, keep_as=f"{method}()" if keep else None)

    async def set_env_value(self, name: str, value: Any) -> None:
        """Set an attribute of every training env, now and after each restart.

        Numbers, text, and lists and dicts of them also survive a resume. Raises `EnvError` if the envs have
        no such attribute.
        """
        await self._training.runner_group.curriculum.set_value(name, value)

    def stop(self, reason: StopReason = "stopped") -> None:
        """Ask the run to save and end now, with no final evaluation. `wait` returns once it has."""
        self._training.stop(reason)

    async def wait(self) -> Summary:
        """Wait for the end of the run, and return its summary or raise its error."""
        await self._lifecycle.over.wait()
        if self._lifecycle.error is not None:
            self._error_seen = True
            raise self._lifecycle.error
        assert self._lifecycle.summary is not None
        return self._lifecycle.summary

    async def _while_running(self, work: Callable[[], Awaitable[T]]) -> T | None:
        """The result of `work`, or None if the run is over first."""
        results = []
        with unwrapped_errors():
            async with anyio.create_task_group() as group:

                async def attempt() -> None:
                    results.append(await work())
                    group.cancel_scope.cancel()

                group.start_soon(attempt)
                await self._lifecycle.over.wait()
                group.cancel_scope.cancel()
        return results[0] if results else None


@asynccontextmanager
async def open_trainer(config: Config) -> AsyncIterator[Trainer]:
    """Train in the background of the caller's event loop. Enters once `trainer.policy` works.

    Leaving the block stops the run, saves it, and waits until every env is closed; so does cancelling.
    An error of the run is raised by `wait`, or else on leaving, and never as an exception group.
    """
    if not isinstance(config, Config):
        raise ConfigError(
            f"expected an asyncrl.Config, such as Config(env='CartPole-v1'), not {config!r:.60}"
        )
    lifecycle = Lifecycle(config)
    failure = None
    async with anyio.create_task_group() as group:
        group.start_soon(lifecycle.run)
        await lifecycle.ready.wait()
        if lifecycle.training is not None and not lifecycle.over.is_set():
            trainer = Trainer(config, lifecycle, lifecycle.training)
            try:
                yield trainer
            except anyio.get_cancelled_exc_class():
                raise
            except BaseException as error:  # raised below, where the task group cannot wrap it
                failure = error
            trainer.stop()
            if trainer._error_seen:
                lifecycle.error = None
    if failure := failure or lifecycle.error:
        raise failure


async def train(config: Config) -> Summary:
    """Train until a stop rule is met.

    Raises `ConfigError` for a setting or env that cannot be used, and `EnvError` if env faults end the run.
    """
    async with open_trainer(config) as trainer:
        return await trainer.wait()


def run(config: Config) -> Summary:
    """The blocking form of `train`, on an event loop of its own."""
    if asyncio._get_running_loop() is not None:
        raise AsyncRLError("an event loop is running here already: use `await asyncrl.train(config)`")
    return anyio.run(train, config, backend_options={"use_uvloop": True})


@asynccontextmanager
async def open_runner(config: Config, policy: "Policy | Team | None" = None) -> "AsyncIterator[Sampler]":
    """Sample episodes with no learner and no run folder, from a fresh policy unless one is given."""
    async with open_launcher(config) as launcher:
        standalone = await run_in_thread(importlib.import_module, "asyncrl.runs.standalone")
        policies = None if policy is None else policy.policies()
        async with standalone.open_sampler(config, launcher, policies) as sampler:
            yield sampler


async def evaluate(config: Config, policy: "Policy | Team") -> EvaluationResult:
    """Evaluate any policy as `config.evaluation` says, with no training and no run folder."""
    async with open_launcher(config.for_evaluation()) as launcher:
        standalone = await run_in_thread(importlib.import_module, "asyncrl.runs.standalone")
        result: EvaluationResult = await standalone.evaluate_once(config, launcher, policy.policies())
    return result
