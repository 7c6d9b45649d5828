"""The defaults that depend on the env, and the memory that follows from them."""

from contextlib import suppress
from typing import Any

import anyio
import torch
from msgspec import Struct
from msgspec.structs import replace

from asyncrl.config import Config
from asyncrl.config.algorithms import FEW_AGENTS
from asyncrl.envs.messages import Traits
from asyncrl.envs.roster import Roster
from asyncrl.envs.spaces import EnvSpec
from asyncrl.episodes.buffer.memory import free_bytes
from asyncrl.errors import ConfigError
from asyncrl.learner.learner import Learner, LearnerState, open_learner
from asyncrl.policies.heads import with_default_sizes
from asyncrl.policies.policy import Policy
from asyncrl.policies.weights import SOLO, Design, Lineup
from asyncrl.runs.checkpoints.resuming import History, with_stored_sizes
from asyncrl.runs.launches import by_path
from asyncrl.runs.lineups import starting_lineup


class RunSize(Struct):
    encoders: dict[str, str]
    parameters: int
    batch_steps: int
    batch_bytes: int
    checkpoint_bytes: int


def measure_run(config: Config, spec: EnvSpec, traits: Traits, *, atari: bool) -> RunSize:
    """Build a new run's learner, on the CPU, to see its size. Raises `ConfigError` as the run would."""
    config = resolved(config, spec, traits, History(), atari=atari)
    state = LearnerState(starting_lineup(config, spec))
    batch_steps, size = config.algorithm.steps_in_batch, step_bytes(state.lineup, traits)
    check_room_for_batches(config, size)

    async def build() -> Learner:
        async with open_learner(config, state, torch.device("cpu"), lambda _: None) as learner:
            return learner

    learner = anyio.run(build)
    return RunSize(
        learner.encoders(), learner.parameter_count, batch_steps, batch_steps * size, learner.state.nbytes
    )


def training_envs(config: Config, spec: EnvSpec) -> int:
    """This differs from `runners.num_envs` where VectorEnvs do not fit into that."""
    rosters = [] if config.algorithm.plays_back else Roster.for_training(config, config.seed)
    return sum(len(roster.slots(spec.width)) for roster in rosters)


def resolved(config: Config, spec: EnvSpec, traits: Traits, history: History, *, atari: bool) -> Config:
    """A resumed run keeps its encoders, and the sizes of its batches while it keeps its number of envs."""
    config = with_stored_sizes(config, history.latest)
    given = _with_earlier_sizes(config, by_path(history.settings))
    design = Design.of(config, measures_scales=history.measures_scales)
    images = any(
        design.observed(agent.observation).has_images for agent in (spec.agents or {"": spec}).values()
    )
    envs, agents = training_envs(config, spec), traits.agents_at_once
    algorithm = given.resolved_algorithm(images=images, atari=atari, envs=envs, agents=agents)
    if spec.agents is None:
        return replace(config, algorithm=algorithm, model=with_default_sizes(design, spec).model)
    if agents > FEW_AGENTS and getattr(given.algorithm, "minibatch_size", 0) is None:
        algorithm = replace(algorithm, minibatch_size=None)  # it follows the agents that do act
    return replace(config, algorithm=algorithm)


def step_bytes(lineup: Lineup, traits: Traits) -> int:
    """About what one env step takes in a batch."""
    names = [name for name in lineup.roles.values() or [SOLO] if name in lineup.weights]
    kinds = [(lineup.weights[name].spec, lineup.weights[name].design) for name in names]
    sizes: list[int] = []
    for place, kind in enumerate(kinds):
        first = kinds.index(kind)  # a thousand agents are seldom of more than a few kinds
        sizes.append(sizes[first] if first < place else Policy(*kind, seed=None).step_bytes)
    return sum(sorted(sizes, reverse=True)[: traits.agents_at_once])


def check_room_for_batches(config: Config, step_bytes: int) -> None:
    """Raises `ConfigError` if those that the lag allows, and one more, would not fit in memory."""
    batch_steps, batches = config.algorithm.steps_in_batch, min(config.algorithm.max_policy_lag, 1) + 2
    needed, free = batches * batch_steps * step_bytes, free_bytes()
    if needed > free:
        raise ConfigError(
            f"algorithm.batch_steps = {batch_steps}: with {step_bytes / 1e6:,.2f} MB in each step, {batches} "
            f"batches need {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of memory is free. Up to "
            f"{free // (batches * step_bytes):,} steps would fit; or make the observations smaller"
        )


def _with_earlier_sizes(config: Config, earlier: dict[str, Any]) -> Config:
    algorithm = config.algorithm
    if algorithm.batch_steps is not None or earlier.get("runners.num_envs") != config.runners.num_envs:
        return config
    unset = [key for key in ("batch_steps", "minibatch_size") if getattr(algorithm, key, 0) is None]
    with suppress(ConfigError):  # a minibatch that has been given since may not fit
        return replace(
            config, algorithm=replace(algorithm, **{key: earlier.get(f"algorithm.{key}") for key in unset})
        )
    return config
