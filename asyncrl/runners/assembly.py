"""Putting a runner together for an env of whichever kind."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import count

import anyio
import numpy as np
import torch

from asyncrl.actors.thread import WorkerThread
from asyncrl.callbacks import Hooks
from asyncrl.config import Config, MultiAgent
from asyncrl.config.imports import load
from asyncrl.envs.pool import EnvPool
from asyncrl.envs.roster import Roster
from asyncrl.envs.spaces import EnvSpec
from asyncrl.errors import ConfigError
from asyncrl.policies.weights import SOLO, Lineup, Weights
from asyncrl.runners.acting import Actor, Stage
from asyncrl.runners.agents import Agents
from asyncrl.runners.casting import Casting
from asyncrl.runners.collector import Collector
from asyncrl.runners.lane import Lane
from asyncrl.runners.recorder import Recorder
from asyncrl.runners.runner import Runner
from asyncrl.runners.transcripts import Transcripts
from asyncrl.seeding import Stream, derive_seed

_LAST_CALLBACKS_S = 1.0


@asynccontextmanager
async def assemble(
    config: Config, roster: Roster, pool: EnvPool, lineup: Lineup, device: torch.device, hooks: Hooks
) -> AsyncIterator[Runner]:
    """Raises `ConfigError` if the policies were made for other spaces than the pool's."""
    random, recorders = np.random.default_rng(roster.seed_for(Stream.ACTING)), count()
    greedy = pool.in_evaluation and config.evaluation.greedy
    casting = (
        None if pool.spec.agents is None else Casting(config, pool.spec, in_evaluation=pool.in_evaluation)
    )

    def new_recorder(spec: EnvSpec, slots: int) -> Recorder:
        # The ids of one recorder count up from a random start, so they differ from all others.
        first_id = derive_seed(roster.seed_for(Stream.EPISODE_IDS), next(recorders)) << 32
        transcripts = Transcripts(spec, in_evaluation=pool.in_evaluation) if hooks.watch_episodes else None
        return Recorder(spec.action, slots, first_id, pool.first_slot, transcripts)

    def new_lane(name: str, weights: Weights, version: int, slots: int) -> Lane:
        draws = not greedy or (casting is not None and casting.is_random(name))
        actor = Actor(weights, slots, stage, random if draws else None)
        return Lane(actor, new_recorder(weights.spec, slots), version, name)

    with WorkerThread("actor") as thread:
        stage = Stage(device, thread)
        collector: Collector
        if casting is None:
            collector = new_lane(SOLO, _solo(lineup, pool), lineup.version, pool.size)
        else:
            collector = Agents(pool, new_recorder(pool.spec, pool.size), casting, lineup, new_lane)
        runner = runner_class(config)(config, pool, collector, lineup, hooks)
        try:
            yield runner
        finally:
            with anyio.move_on_after(_LAST_CALLBACKS_S, shield=True):
                await runner.close()


def runner_class(config: Config) -> type[Runner]:
    found = load("runners.runner_class", config.runners.runner_class or Runner)
    if not (isinstance(found, type) and issubclass(found, Runner)):
        raise ConfigError(f"runners.runner_class = {found!r:.80}: expected a subclass of asyncrl.Runner")
    return found


def check_solo(config: Config) -> None:
    if config.multi_agent != MultiAgent() or config.evaluation.opponent:
        raise ConfigError(
            "[multi_agent] and evaluation.opponent need a PettingZoo env, and this one has one agent"
        )


def _solo(lineup: Lineup, pool: EnvPool) -> Weights:
    if SOLO not in lineup.weights or lineup.roles:
        raise ConfigError(
            "the env has one agent, and the policies are a multi-agent run's: pick one by its name"
        )
    if difference := pool.traits.mismatch(pool.spec, lineup.weights[SOLO].spec):
        raise ConfigError(f"the env does not suit the policy: {difference}")
    return lineup.weights[SOLO]
