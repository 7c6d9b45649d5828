"""A quick look at an env before a long run: one instance, on the same path that training uses."""

import copy
import hashlib
import time
from functools import partial
from statistics import median
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from msgspec import Struct
from msgspec.structs import replace

from asyncrl.config import Config
from asyncrl.envs.board import TERMINATED
from asyncrl.envs.hosts.launcher import Launcher
from asyncrl.envs.layout import needs_own_host
from asyncrl.envs.messages import Done
from asyncrl.envs.pool import EnvPool, Results, open_pool
from asyncrl.envs.protocol import is_async_env
from asyncrl.envs.roster import Roster
from asyncrl.envs.spaces import BoxLeaf, ChoiceLeaf, EnvSpec
from asyncrl.episodes.chunks import Array, Columns

_MOST_STEPS, _MOST_S = 1200, 2.0
_REPLAYED_STEPS, _REPLAYED_S = 20, 0.5


class Findings(Struct, kw_only=True):
    mode: str
    spec: EnvSpec
    observation_space: str
    action_space: str
    build_s: float
    reset_s: float
    step_s: float
    slowest_step_s: float
    own_host: bool
    steps: int
    episodes: int
    masked: bool
    repeatable: bool
    """Whether one seed and the same actions give the same observations and rewards."""
    varies: bool
    """Whether another seed gives others."""
    wrong_dtypes: dict[str, str]
    """For each leaf that the env returns in another dtype than its space's, that dtype."""
    out_of_bounds: list[str]


async def examine(config: Config, launcher: Launcher) -> Findings:
    """Raises `EnvError` at the first fault, and `ConfigError` if the env cannot be trained on."""
    config = replace(config, faults=replace(config.faults, restart_envs=False, recycle_episodes=None))
    began = time.monotonic()
    async with open_pool(config, Roster.split(1, 1, config.seed)[0], launcher, lambda _: None) as pool:
        build_s = time.monotonic() - began
        [(observation_space, action_space)] = await pool.ask(_spaces)
        pool.collect()  # the notice that the env is ready
        pool.timed = True
        walker = _Walker(pool, observation_space)
        first = await walker.walk(1, _REPLAYED_STEPS, _REPLAYED_S)
        again, other = [await walker.walk(seed, len(first) - 1, np.inf) for seed in (1, 2)]
        await walker.walk(3, _MOST_STEPS, _MOST_S)
        dtypes = await walker.raw_dtypes()
    return Findings(
        mode=launcher.mode,
        spec=pool.spec,
        observation_space=str(observation_space),
        action_space=str(action_space),
        build_s=build_s,
        reset_s=median(call.wall_s for call in walker.resets),
        step_s=median(call.wall_s for call in walker.steps),
        slowest_step_s=max(call.wall_s for call in walker.steps),
        own_host=needs_own_host(walker.steps),
        steps=len(walker.steps) * pool.size,
        episodes=walker.episodes,
        masked=walker.masked,
        repeatable=first == again,
        varies=first != other,
        wrong_dtypes=dtypes,
        out_of_bounds=sorted(walker.out_of_bounds),
    )


class _Walker:
    """Takes random actions that the masks allow, and notes what it sees."""

    def __init__(self, pool: EnvPool, observation_space: Any) -> None:
        self.resets: list[Done] = []
        self.steps: list[Done] = []
        self.episodes, self.masked = 0, False
        self.out_of_bounds: set[str] = set()
        self._pool, self._slots = pool, np.arange(pool.size)
        self._boxes = {
            leaf.name: box
            for leaf in pool.spec.observation.leaves
            if isinstance(box := leaf.pick(observation_space), spaces.Box)
        }

    async def walk(self, seed: int, steps: int, limit_s: float) -> list[bytes]:
        """Return what each tick gave. The actions are the same whatever the env's seed."""
        pool, random, deadline = self._pool, np.random.default_rng(0), time.monotonic() + limit_s
        results = await self._reset(seed)
        trace = [_digest(results)]
        while len(trace) <= steps and (len(trace) < 3 or time.monotonic() < deadline):
            ended = results.outcomes >= TERMINATED
            self.episodes += int(ended.sum())
            if ended.any():  # starting all afresh suits every autoreset mode
                results = await self._reset(seed + len(trace))
            pool.step(self._slots, _random_actions(pool.spec, results.masks, random))
            results = await self._tick(self.steps)
            trace.append(_digest(results))
        return trace

    async def raw_dtypes(self) -> dict[str, str]:
        """The board converts dtypes, so this looks at one step and one reset directly."""
        spec = self._pool.spec
        actions = _random_actions(spec, (await self._reset(4)).masks, np.random.default_rng(0))
        [observations] = await self._pool.ask(partial(_raw_observations, spec, actions))
        values = (
            (leaf, leaf.pick(observation)) for observation in observations for leaf in spec.observation.leaves
        )
        return {
            leaf.name: str(getattr(value, "dtype", type(value).__name__))
            for leaf, value in values
            if leaf.name in self._boxes and getattr(value, "dtype", None) != np.dtype(leaf.dtype)
        }

    async def _reset(self, seed: int) -> Results:
        self._pool.reset(self._slots, seed)
        return await self._tick(self.resets)

    async def _tick(self, timings: list[Done]) -> Results:
        pool = self._pool
        while True:
            results, _ = pool.collect()
            if len(results.slots):
                break
            pool.submit()
            await pool.wait()
        assert pool.last_call is not None
        timings.append(pool.last_call)
        self.masked |= not results.masks.all()
        for name, box in self._boxes.items():
            if ((results.observations[name] < box.low) | (results.observations[name] > box.high)).any():
                self.out_of_bounds.add(name)
        return results


def _digest(results: Results) -> bytes:
    return hashlib.sha1(
        b"".join(a.tobytes() for a in (*results.observations.values(), results.rewards))
    ).digest()


def _random_actions(spec: EnvSpec, masks: Array, random: np.random.Generator) -> Columns:
    actions, scores = {}, iter(np.split(masks + random.random(masks.shape), spec.choice_starts[1:], axis=1))
    for leaf in spec.action.leaves:
        if isinstance(leaf, ChoiceLeaf):
            values = np.stack([next(scores).argmax(1) + start for start in leaf.starts], 1)
        else:
            assert isinstance(leaf, BoxLeaf)
            low, high = np.array(leaf.low), np.array(leaf.high)
            values = random.uniform(low.clip(-1e3, 1e3), high.clip(-1e3, 1e3), (len(masks), leaf.size)).clip(
                low, high
            )
        actions[leaf.name] = values.reshape(len(masks), *leaf.shape).astype(leaf.dtype)
    return actions


def _spaces(env: Any) -> tuple[Any, Any]:
    prefix = "single_" if isinstance(env, VectorEnv) else ""
    return getattr(env, f"{prefix}observation_space"), getattr(env, f"{prefix}action_space")


def _raw_observations(spec: EnvSpec, actions: Columns, env: Any) -> Any:
    action = spec.action.nest(
        actions if isinstance(env, VectorEnv) else {k: v[0] for k, v in actions.items()}
    )

    async def from_async_env() -> list[Any]:
        return [copy.deepcopy((await env.step(action))[0]), (await env.reset(seed=5))[0]]

    return (
        from_async_env() if is_async_env(env) else [copy.deepcopy(env.step(action)[0]), env.reset(seed=5)[0]]
    )
