"""Building a runner for a pool of envs: its collector, its recorders and its class."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from itertools import count

import anyio
import numpy as np

from asyncrl.actors.thread import WorkerThread
from asyncrl.callbacks import Hooks
from asyncrl.config import Config, MultiAgent
from asyncrl.config.imports import load
from asyncrl.envs.hosts.launcher import Launcher
from asyncrl.envs.identities import EnvIdentities
from asyncrl.envs.pool import EnvPool, open_pool
from asyncrl.envs.spaces import EnvSpec
from asyncrl.errors import ConfigError
from asyncrl.policies.mapping import PolicyMapper
from asyncrl.policies.noise import Noise
from asyncrl.policies.weights import SINGLE_POLICY, Opponent, PolicyKey, PolicyWeights, Weights
from asyncrl.runners.channels import RunnerChannels
from asyncrl.runners.collector import Collector, InferenceThread, PolicyCollector
from asyncrl.runners.episode_hooks import CallbackEpisodes
from asyncrl.runners.multi_agent import MultiAgentCollector
from asyncrl.runners.recorder import Recorder
from asyncrl.runners.runner import Runner, training_loop
from asyncrl.seeding import Stream, derive_seed

_LAST_CALLBACKS_S = 1.0


@asynccontextmanager
async def open_pool_runner(
    config: Config,
    identities: EnvIdentities,
    pool: EnvPool,
    policies: PolicyWeights,
    hooks: Hooks,
) -> AsyncIterator[Runner]:
    """Raises `ConfigError` if the policies were made for other spaces than the pool's."""
    random = np.random.default_rng(identities.seed_for(Stream.ACTING))
    recorders = count()
    greedy = pool.in_evaluation and config.evaluation.greedy
    mapper = None
    if pool.spec.agents is not None:
        mapper = PolicyMapper(config, pool.spec, in_evaluation=pool.in_evaluation)

    def new_recorder(spec: EnvSpec, slots: int) -> Recorder:
        # The ids of one recorder count up from a random start, so they differ from all others.
        first_id = derive_seed(identities.seed_for(Stream.EPISODE_IDS), next(recorders)) << 32
        episodes = CallbackEpisodes(spec, in_evaluation=pool.in_evaluation) if hooks.wants_episodes else None
        return Recorder(spec.action, slots, first_id, pool.first_slot, episodes)

    def new_collector(key: PolicyKey, weights: Weights, version: int, slots: int) -> PolicyCollector:
        explores = not greedy or (mapper is not None and mapper.is_random(key))
        recorder = new_recorder(weights.spec, slots)
        learns = not (pool.in_evaluation or isinstance(key, Opponent) or key in config.multi_agent.frozen)
        noise = Noise(random, policies.noise_steps if learns else 1)
        return PolicyCollector(key, weights, version, recorder, thread, noise if explores else None)

    with WorkerThread("inference") as worker, closing(InferenceThread(config, worker)) as thread:
        collector: Collector
        if mapper is None:
            weights = _single_agent_weights(policies, pool)
            collector = new_collector(SINGLE_POLICY, weights, policies.version, pool.size)
        else:
            recorder = new_recorder(pool.spec, pool.size)
            collector = MultiAgentCollector(pool, recorder, mapper, policies, new_collector)
        runner = runner_class(config)(config, pool, collector, policies, hooks)
        try:
            yield runner
        finally:
            with anyio.move_on_after(_LAST_CALLBACKS_S, shield=True):
                await runner.close()


async def run_training_runner(
    config: Config, launcher: Launcher, envs: EnvIdentities, channels: RunnerChannels
) -> None:
    """Open a training runner and its envs, and run it until it is cancelled or fails."""
    async with open_pool(config, envs, launcher, channels.emit) as pool:
        pool.allow_interruptions()
        with channels.join(pool):
            policies = await channels.policies.get()
            async with open_pool_runner(config, envs, pool, policies, channels.hooks) as runner:
                runner.listener = channels.listener
                try:
                    await training_loop(runner, channels)
                finally:
                    channels.busy.set(False)


def runner_class(config: Config) -> type[Runner]:
    found = load("runners.runner_class", config.runners.runner_class or Runner)
    if not (isinstance(found, type) and issubclass(found, Runner)):
        raise ConfigError(f"runners.runner_class = {found!r:.80}: expected a subclass of asyncrl.Runner")
    return found


def check_single_agent(config: Config) -> None:
    if config.multi_agent != MultiAgent() or config.evaluation.opponent:
        raise ConfigError(
            "[multi_agent] and evaluation.opponent need a PettingZoo env, and this one has one agent"
        )


def _single_agent_weights(policies: PolicyWeights, pool: EnvPool) -> Weights:
    if SINGLE_POLICY not in policies.weights or policies.roles:
        raise ConfigError(
            "the env has one agent, and the policies are a multi-agent run's: pick one by its name"
        )
    if difference := pool.traits.mismatch(pool.spec, policies.weights[SINGLE_POLICY].spec):
        raise ConfigError(f"the env does not suit the policy: {difference}")
    return policies.weights[SINGLE_POLICY]
