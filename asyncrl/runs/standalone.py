"""A runner or an evaluator on its own, outside any training run."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio

from asyncrl.actors.supervisor import unwrapped_errors
from asyncrl.algorithms.devices import choose_device, single_threaded
from asyncrl.config import Config
from asyncrl.envs.hosts.launcher import Launcher
from asyncrl.envs.pool import open_pool
from asyncrl.envs.roster import Roster
from asyncrl.evaluation.evaluator import Evaluator
from asyncrl.evaluation.match import OnTick
from asyncrl.events import EvaluationResult, Event
from asyncrl.policies.policy import Policy
from asyncrl.runners.acting import open_actor
from asyncrl.runners.runner import Runner
from asyncrl.runners.sampling import Sampler
from asyncrl.seeding import Stream, derive_seed


def _ignore(event: Event) -> None:
    pass


@asynccontextmanager
async def open_sampler(config: Config, launcher: Launcher, policy: Policy | None) -> AsyncIterator[Sampler]:
    device = choose_device(config.device)
    roster = Roster.join(Roster.split(config.runners.num_envs, config.runners.num_env_runners, config.seed))
    with single_threaded():
        async with open_pool(config, roster, launcher, _ignore) as pool:
            policy = policy or Policy(pool.spec, config.model, derive_seed(config.seed, Stream.LEARNER, 0))
            async with open_actor(policy, pool.spec, device, roster.seed_for(Stream.ACTING)) as actor:
                yield Sampler(Runner(config, roster, pool, actor))


async def evaluate_once(
    config: Config,
    launcher: Launcher,
    policy: Policy,
    env_steps: int = 0,
    emit: Callable[[Event], None] = _ignore,
    on_tick: OnTick | None = None,
) -> EvaluationResult:
    evaluator = Evaluator(config, launcher, choose_device(config.device), config.seed, emit)
    evaluator.on_tick = on_tick
    with single_threaded(), unwrapped_errors():
        async with anyio.create_task_group() as group:
            group.start_soon(evaluator.serve)
            result = await evaluator.evaluate(policy, env_steps)
            group.cancel_scope.cancel()
    return result
