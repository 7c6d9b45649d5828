"""A runner or an evaluator on its own, outside any training run."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio

from asyncrl.actors.supervisor import unwrapped_errors
from asyncrl.actors.thread import run_in_thread
from asyncrl.callbacks import Hooks
from asyncrl.compute.devices import check_device, single_threaded
from asyncrl.config import Config
from asyncrl.envs.hosts.launcher import Launcher
from asyncrl.envs.identities import EnvIdentities
from asyncrl.envs.pool import open_pool
from asyncrl.evaluation.evaluator import Evaluator
from asyncrl.evaluation.round import EvaluationObservers
from asyncrl.events import EvaluationResult, Event
from asyncrl.policies.weights import PolicyWeights
from asyncrl.runners.factory import open_pool_runner
from asyncrl.runners.sampling import Sampler
from asyncrl.runs.initial_policies import evaluation_opponents, initial_policies


@asynccontextmanager
async def open_sampler(
    config: Config, launcher: Launcher, policies: PolicyWeights | None
) -> AsyncIterator[Sampler]:
    await run_in_thread(check_device, config.device)
    hooks = Hooks(config.callbacks)
    by_runner = EnvIdentities.split(config.runners.num_envs, config.runners.num_env_runners, config.seed)
    identities = EnvIdentities.join(by_runner)
    with single_threaded():
        async with open_pool(config, identities, launcher, lambda _: None) as pool:
            policies = policies or initial_policies(config, pool.spec)
            async with open_pool_runner(config, identities, pool, policies, hooks) as runner:
                yield Sampler(runner)


async def evaluate_once(
    config: Config,
    launcher: Launcher,
    policies: PolicyWeights,
    env_steps: int = 0,
    emit: Callable[[Event], None] = lambda _: None,
    observers: EvaluationObservers | None = None,
) -> EvaluationResult:
    hooks = Hooks(config.callbacks)
    await run_in_thread(check_device, config.device)
    evaluator = Evaluator(config, launcher, config.seed, hooks, emit)
    evaluator.observers = observers or EvaluationObservers()
    evaluator.opponents = await run_in_thread(evaluation_opponents, config)
    with single_threaded(), unwrapped_errors():
        async with anyio.create_task_group() as group:
            group.start_soon(evaluator.serve)
            result, _ = await evaluator.evaluate(policies, env_steps)
            group.cancel_scope.cancel()
    await hooks.fire("on_evaluation_end", result)
    return result
