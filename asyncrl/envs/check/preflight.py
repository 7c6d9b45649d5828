"""A quick look at an env before a long run: on the same path that training uses."""

import copy
import time
from functools import partial
from statistics import median
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from msgspec import Struct

from asyncrl.config import Config
from asyncrl.envs.adapters.pettingzoo import is_multi_agent, possible_agents
from asyncrl.envs.adapters.wrappers import mask_method, true_action_space
from asyncrl.envs.async_env import is_async_env
from asyncrl.envs.check.random_play import RandomPlayer, open_random_player
from asyncrl.envs.host_assignment import is_slow, waiting_s
from asyncrl.envs.hosts.launcher import Launcher
from asyncrl.envs.hosts.messages import EnvTraits
from asyncrl.envs.random_actions import random_actions
from asyncrl.envs.spaces import MASK_KEY, MASKS_KEY, EnvSpec
from asyncrl.episodes.chunks import Columns
from asyncrl.errors import EnvError

_MOST_STEPS, _MOST_S = 1200, 2.0
_REPLAYED_STEPS, _REPLAYED_S = 20, 0.5


class EnvReport(Struct, kw_only=True):
    mode: str
    is_atari: bool
    spec: EnvSpec
    observation_space: str
    action_space: str
    build_s: float
    reset_s: float
    step_s: float
    slowest_step_s: float
    own_host: bool
    waiting_s: float
    """The part of a step in which the env uses no CPU."""
    traits: EnvTraits
    steps: int
    episodes: int
    mask: str | None
    """Where the env gives one."""
    masked: bool
    repeatable: bool
    """Whether one seed and the same actions give the same observations and rewards."""
    varies: bool
    """Whether another seed gives others."""
    wrong_dtypes: dict[str, str]
    """For each leaf that the env returns in another dtype than its space's, that dtype."""
    out_of_bounds: list[str]
    fault: EnvError | None


async def check_env(config: Config, launcher: Launcher) -> EnvReport:
    """Raises `EnvError` for a fault in the first steps, and `ConfigError` if the env cannot be used."""
    began = time.monotonic()
    async with open_random_player(config, launcher) as player:
        build_s, pool = time.monotonic() - began, player.pool
        [(observation_space, action_space, has_mask_method)] = await pool.call_envs(_spaces)
        declared = {leaf.name: leaf.pick(observation_space) for leaf in pool.spec.observation.leaves}
        boxes = {name: space for name, space in declared.items() if isinstance(space, spaces.Box)}
        out_of_bounds: set[str] = set()
        player.on_results = lambda results: out_of_bounds.update(_outside(boxes, results.observations))
        first = [await player.start(1), *await player.play(_REPLAYED_STEPS, _REPLAYED_S)]
        again = [await player.start(1), *await player.play(len(first) - 1, np.inf)]
        other = [await player.start(2), *await player.play(len(first) - 1, np.inf)]
        dtypes = await _wrong_dtypes(player, boxes) if boxes else {}
        fault = None
        try:
            await player.start(3)
            await player.play(_MOST_STEPS, _MOST_S)
        except EnvError as error:  # enough is known by now to be of use for an env that is merely flaky
            fault = error
    return EnvReport(
        mode=launcher.mode,
        is_atari=launcher.factory.is_atari,
        spec=pool.spec,
        observation_space=str(observation_space),
        action_space=str(action_space),
        build_s=build_s,
        reset_s=median(call.wall_s for call in player.resets),
        step_s=median(call.wall_s for call in player.steps),
        slowest_step_s=max(call.wall_s for call in player.steps),
        own_host=is_slow(player.steps),
        waiting_s=waiting_s(player.steps),
        traits=pool.traits,
        mask=_mask_source(pool.spec, has_method=has_mask_method, masked=player.masked),
        steps=len(player.steps) * pool.size,
        episodes=player.episodes,
        masked=player.masked,
        repeatable=first == again,
        varies=first != other,
        wrong_dtypes=dtypes,
        fault=fault,
        out_of_bounds=sorted(out_of_bounds),
    )


def _outside(boxes: dict[str, spaces.Box], observations: Columns) -> list[str]:
    values = {name: observations[name] for name in boxes}
    return [name for name, x in values.items() if ((x < boxes[name].low) | (x > boxes[name].high)).any()]


async def _wrong_dtypes(player: RandomPlayer, boxes: dict[str, spaces.Box]) -> dict[str, str]:
    """The step buffers convert dtypes, so this looks at one step and one reset directly."""
    spec = player.pool.spec
    await player.start(4)
    actions = random_actions(spec, player.latest, np.random.default_rng(0))
    [observations] = await player.pool.call_envs(partial(_raw_observations, spec, actions))
    values = ((leaf, leaf.pick(each)) for each in observations for leaf in spec.observation.leaves)
    return {
        leaf.name: str(getattr(value, "dtype", type(value).__name__))
        for leaf, value in values
        if leaf.name in boxes and getattr(value, "dtype", None) != np.dtype(leaf.dtype)
    }


def _mask_source(spec: EnvSpec, *, has_method: bool, masked: bool) -> str | None:
    leaves = (leaf for agent in (spec.agents or {"": spec}).values() for leaf in agent.observation.leaves)
    for leaf in leaves:
        if leaf.path[:1] in ((MASK_KEY,), (MASKS_KEY,)):
            return f"observation[{leaf.path[0]!r}]"
    return "action_masks()" if has_method else "info" if masked else None


def _spaces(env: Any) -> tuple[Any, Any, bool]:
    """And whether it has `action_masks()`."""
    has_mask_method = mask_method(env) is not None
    if is_multi_agent(env):
        agents = possible_agents(env)
        observation_spaces = {str(agent): env.observation_space(agent) for agent in agents}
        action_spaces = {str(agent): env.action_space(agent) for agent in agents}
        unknown = "as its agents join"
        return observation_spaces or unknown, action_spaces or unknown, has_mask_method
    prefix = "single_" if isinstance(env, VectorEnv) else ""
    return getattr(env, f"{prefix}observation_space"), true_action_space(env), has_mask_method


def _raw_observations(spec: EnvSpec, actions: Columns, env: Any) -> Any:
    if not isinstance(env, VectorEnv):
        actions = {name: column[0] for name, column in actions.items()}
    action = spec.action.nest(actions)

    async def from_async_env() -> list[Any]:
        return [copy.deepcopy((await env.step(action))[0]), (await env.reset(seed=5))[0]]

    if is_async_env(env):
        return from_async_env()
    return [copy.deepcopy(env.step(action)[0]), env.reset(seed=5)[0]]
