"""Faults on purpose, for tests and demos. Importing this registers `FlakyCartPole-v1`."""

import ctypes
import os
import random
import time
from collections.abc import Collection, Sequence
from typing import Any, Literal, get_args

import anyio
import gymnasium
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv
from msgspec import Struct

from asyncrl.envs.adapters.pettingzoo import is_multi_agent
from asyncrl.envs.async_env import AsyncEnv, is_async_env
from asyncrl.envs.context import EnvContext
from asyncrl.errors import ConfigError
from asyncrl.events import FaultPhase

_InjectedKind = Literal["crash", "stall", "segfault", "exit", "nan"]

_A_YEAR_S = 365 * 24 * 3600.0


class InjectedFault(RuntimeError):
    """What a fault of the kind "crash" raises."""


class Fault(Struct, frozen=True):
    """What goes wrong, and when. It occurs where all of the conditions that are given hold."""

    kind: _InjectedKind = "crash"
    """crash raises; stall sleeps; segfault and exit end the process; nan replaces a reward or observation."""
    phase: FaultPhase = "step"
    probability: float = 1.0
    at_call: int | None = None
    """Only at this call of its phase in each instance, from 1."""
    slots: Collection[int] | None = None
    """Only in the sub-envs with these values of `env_index`."""
    lives: int | None = None
    """Only in the first so many instances of a slot."""
    stall_s: float = _A_YEAR_S

    def __post_init__(self) -> None:
        for name, allowed in (("kind", get_args(_InjectedKind)), ("phase", get_args(FaultPhase))):
            if (value := getattr(self, name)) not in allowed:
                raise ConfigError(f"a fault's {name} is {value!r}: expected {' or '.join(allowed)}")
        if not 0 <= self.probability <= 1:
            raise ConfigError(f"a fault's probability is {self.probability!r}: expected a number from 0 to 1")
        if self.kind == "nan" and self.phase not in ("step", "reset"):
            raise ConfigError(f"a nan fault needs data to corrupt, and {self.phase} returns none")


def inject_faults(
    env: Any, *faults: Fault, context: EnvContext | None = None, seed: int | None = None
) -> Any:
    """Wrap a gymnasium, PettingZoo or async env, so that it suffers `faults`. Those of "create" occur here.

    `context` is needed for faults that name `slots` or `lives`. The random numbers follow from `seed` and
    the context, so that a run is repeatable and yet each instance fails at different times.
    """
    injector = _Injector(faults, context, seed)
    if not is_async_env(env):
        injector.inject("create")
        return _FaultySync(env, injector) if is_multi_agent(env) else _FaultyEnv(env, injector)
    return _build_async(env, injector) if injector.has_faults_in("create") else _FaultyAsyncEnv(env, injector)


def flaky_cartpole(context: EnvContext | None = None, **options: Any) -> Any:
    """CartPole that fails by chance. The options may also come as the items of `context`."""
    return _flaky_cartpole(context, **{**(context or {}), **options})


def _flaky_cartpole(
    context: EnvContext | None,
    step_probability: float = 0.001,
    reset_probability: float = 0.0,
    kind: _InjectedKind = "crash",
    render_mode: str | None = None,
    **unknown: Any,
) -> Any:
    if unknown.keys() - {"max_episode_steps"}:
        known = "step_probability, reset_probability and kind"
        raise ConfigError(f"FlakyCartPole takes {known}, not {[*unknown]}")
    env = CartPoleEnv(render_mode=render_mode)
    faults = Fault(kind, "step", step_probability), Fault(kind, "reset", reset_probability)
    return inject_faults(env, *faults, context=context)


gymnasium.register(
    "FlakyCartPole-v1", f"{__name__}:flaky_cartpole", max_episode_steps=500, reward_threshold=475.0
)


class _Injector:
    def __init__(self, faults: Sequence[Fault], context: EnvContext | None, seed: int | None) -> None:
        if context is None and any(fault.slots is not None or fault.lives is not None for fault in faults):
            raise ConfigError("faults that name slots or lives need the EnvContext: pass context=...")
        self._faults: dict[str, list[Fault]] = {phase: [] for phase in get_args(FaultPhase)}
        for fault in faults:
            in_slot = context is None or fault.slots is None or context.env_index in fault.slots
            in_instance = context is None or fault.lives is None or context.restarts < fault.lives
            if in_slot and in_instance and fault.probability:
                self._faults[fault.phase].append(fault)
        self._calls = dict.fromkeys(self._faults, 0)
        is_seeded = seed is not None or context is not None
        self._random = random.Random(str((seed, getattr(context, "seed", None))) if is_seeded else None)

    def has_faults_in(self, phase: FaultPhase) -> bool:
        return bool(self._faults[phase])

    def inject(self, phase: FaultPhase) -> bool:
        """Carry out the fault that is due, if any. Return whether the result is to be replaced by NaN."""
        if (fault := self._due(phase)) is None:
            return False
        if fault.kind == "stall":
            time.sleep(fault.stall_s)
        return self._carry_out(fault)

    async def inject_async(self, phase: FaultPhase) -> bool:
        fault = self._due(phase)
        if fault and fault.kind == "stall":
            await anyio.sleep(fault.stall_s)
        return fault is not None and self._carry_out(fault)

    def _due(self, phase: FaultPhase) -> Fault | None:
        self._calls[phase] += 1
        for fault in self._faults[phase]:
            if fault.at_call in (None, self._calls[phase]) and self._random.random() < fault.probability:
                return fault
        return None

    @staticmethod
    def _carry_out(fault: Fault) -> bool:
        if fault.kind == "crash":
            raise InjectedFault(f"injected fault in {fault.phase}")
        if fault.kind == "segfault":
            ctypes.string_at(0)
        if fault.kind == "exit":
            os._exit(1)
        return fault.kind == "nan"


class _Faulty:
    """Passes every attribute on to the env. An AEC env's data comes from `last`, so NaN is put in there."""

    def __init__(self, env: Any, injector: _Injector) -> None:
        self.env, self._injector = env, injector
        self._nan_in_last = False

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.env, name)
        if name == "last" and self._nan_in_last:
            self._nan_in_last = False
            return lambda: _nan_reward(value())
        return value

    def _after_reset(self, result: Any, make_nan: bool) -> Any:
        self._nan_in_last = make_nan
        return (_all_nan(result[0]), result[1]) if make_nan and result is not None else result

    def _after_step(self, result: Any, make_nan: bool) -> Any:
        self._nan_in_last |= make_nan
        return _nan_reward(result) if make_nan and result is not None else result


class _FaultySync(_Faulty):
    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        make_nan = self._injector.inject("reset")
        return self._after_reset(self.env.reset(*arguments, **keywords), make_nan)

    def step(self, action: Any) -> Any:
        make_nan = self._injector.inject("step")
        return self._after_step(self.env.step(action), make_nan) if make_nan else self.env.step(action)

    def close(self) -> None:
        self._injector.inject("close")
        self.env.close()


class _FaultyEnv(_FaultySync, gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gymnasium.Env[Any, Any], injector: _Injector) -> None:
        gymnasium.Wrapper.__init__(self, env)
        super().__init__(env, injector)


class _FaultyAsyncEnv(_Faulty):
    async def reset(self, **keywords: Any) -> Any:
        make_nan = await self._injector.inject_async("reset")
        return self._after_reset(await self.env.reset(**keywords), make_nan)

    async def step(self, action: Any) -> Any:
        make_nan = await self._injector.inject_async("step")
        return self._after_step(await self.env.step(action), make_nan)

    async def close(self) -> None:
        await self._injector.inject_async("close")
        await self.env.close()


async def _build_async(env: AsyncEnv, injector: _Injector) -> _FaultyAsyncEnv:
    """A coroutine, which the host awaits, so that a stall leaves the event loop running."""
    await injector.inject_async("create")
    return _FaultyAsyncEnv(env, injector)


def _nan_reward(result: Any) -> Any:
    nan = float("nan")
    return result[0], dict.fromkeys(result[1], nan) if isinstance(result[1], dict) else nan, *result[2:]


def _all_nan(observation: Any) -> Any:
    if isinstance(observation, dict):
        return {key: _all_nan(part) for key, part in observation.items()}
    if isinstance(observation, tuple):
        return tuple(map(_all_nan, observation))
    return np.full(np.shape(observation), np.nan)
