"""A runner on its own, outside any training run."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from asyncrl.algorithms.devices import choose_device, single_threaded
from asyncrl.config import Config
from asyncrl.envs.hosts.launcher import Launcher
from asyncrl.envs.pool import open_pool
from asyncrl.envs.roster import Roster
from asyncrl.errors import ConfigError
from asyncrl.policies.policy import Policy
from asyncrl.runners.acting import open_actor
from asyncrl.runners.runner import Runner
from asyncrl.runners.sampling import Sampler
from asyncrl.runs.tally import Tally
from asyncrl.seeding import Stream, derive_seed


@asynccontextmanager
async def open_sampler(config: Config, launcher: Launcher, policy: Policy | None) -> AsyncIterator[Sampler]:
    device = choose_device(config.device)
    roster = Roster.join(Roster.split(config.runners.num_envs, config.runners.num_env_runners, config.seed))
    with single_threaded():
        async with open_pool(config, roster, launcher, lambda _: None) as pool:
            policy = policy or Policy(pool.spec, config.model, derive_seed(config.seed, Stream.LEARNER, 0))
            if (policy.spec.observation, policy.spec.action) != (pool.spec.observation, pool.spec.action):
                raise ConfigError("the policy was made for an env with other spaces")
            seed = roster.seed_for(Stream.ACTING)
            async with open_actor(pool.spec, policy.model, policy.snapshot(), device, seed) as actor:
                yield Sampler(Runner(config, roster, pool, actor, Tally()))
