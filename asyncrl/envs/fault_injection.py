"""Faults on purpose, for tests, demos and drills. Importing this registers `FlakyCartPole-v1`."""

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

Kind = Literal["crash", "stall", "segfault", "exit", "nan"]

_A_YEAR_S = 365 * 24 * 3600.0


class InjectedFault(RuntimeError):
    """What a fault of the kind "crash" raises."""


class Fault(Struct, frozen=True):
    """What goes wrong, and when. It strikes where all of the conditions that are given hold."""

    kind: Kind = "crash"
    """crash raises; stall sleeps; segfault and exit end the process; nan spoils the reward or observation."""
    phase: FaultPhase = "step"
    probability: float = 1.0
    at_call: int | None = None
    """Only at this call of its phase in an instance's life, from 1."""
    slots: Collection[int] | None = None
    """Only in the sub-envs with these values of `env_index`."""
    lives: int | None = None
    """Only in the first so many instances of a slot."""
    stall_s: float = _A_YEAR_S

    def __post_init__(self) -> None:
        for name, allowed in (("kind", get_args(Kind)), ("phase", get_args(FaultPhase))):
            if getattr(self, name) not in allowed:
                raise ConfigError(
                    f"a fault's {name} is {getattr(self, name)!r}: expected {' or '.join(allowed)}"
                )
        if not 0 <= self.probability <= 1:
            raise ConfigError(f"a fault's probability is {self.probability!r}: expected a number from 0 to 1")
        if self.kind == "nan" and self.phase not in ("step", "reset"):
            raise ConfigError(f"a nan fault needs data to spoil, and {self.phase} returns none")


def inject_faults(
    env: Any, *faults: Fault, context: EnvContext | None = None, seed: int | None = None
) -> Any:
    """Wrap a gymnasium, PettingZoo or async env, so that it suffers `faults`. Those of "create" strike here.

    `context` is needed for faults that name `slots` or `lives`. The dice follow from `seed` and the
    context, so that a run is repeatable and yet each instance has luck of its own.
    """
    striker = _Striker(faults, context, seed)
    if not is_async_env(env):
        striker.strike("create")
        return _FaultySync(env, striker) if is_multi_agent(env) else _FaultyEnv(env, striker)
    return _build_async(env, striker) if striker.covers("create") else _FaultyAsyncEnv(env, striker)


def flaky_cartpole(context: EnvContext | None = None, **options: Any) -> Any:
    """CartPole that fails by chance. The options may also come as the items of `context`."""
    return _flaky_cartpole(context, **{**(context or {}), **options})


def _flaky_cartpole(
    context: EnvContext | None,
    step_probability: float = 0.001,
    reset_probability: float = 0.0,
    kind: Kind = "crash",
    render_mode: str | None = None,
    **unknown: Any,
) -> Any:
    if unknown.keys() - {"max_episode_steps"}:
        raise ConfigError(
            f"FlakyCartPole takes step_probability, reset_probability and kind, not {[*unknown]}"
        )
    env = CartPoleEnv(render_mode=render_mode)
    faults = Fault(kind, "step", step_probability), Fault(kind, "reset", reset_probability)
    return inject_faults(env, *faults, context=context)


gymnasium.register(
    "FlakyCartPole-v1", f"{__name__}:flaky_cartpole", max_episode_steps=500, reward_threshold=475.0
)


class _Striker:
    def __init__(self, faults: Sequence[Fault], context: EnvContext | None, seed: int | None) -> None:
        if context is None and any(fault.slots is not None or fault.lives is not None for fault in faults):
            raise ConfigError("faults that name slots or lives need the EnvContext: pass context=...")
        self._faults: dict[str, list[Fault]] = {phase: [] for phase in get_args(FaultPhase)}
        for fault in faults:
            in_slot = context is None or fault.slots is None or context.env_index in fault.slots
            in_life = context is None or fault.lives is None or context.restarts < fault.lives
            if in_slot and in_life and fault.probability:
                self._faults[fault.phase].append(fault)
        self._calls = dict.fromkeys(self._faults, 0)
        self._dice = random.Random(
            None if seed is None and context is None else str((seed, getattr(context, "seed", None)))
        )

    def covers(self, phase: FaultPhase) -> bool:
        return bool(self._faults[phase])

    def strike(self, phase: FaultPhase) -> bool:
        """Carry out the fault that is due, if any. Return whether the result is to be spoiled."""
        if (fault := self._due(phase)) is None:
            return False
        if fault.kind == "stall":
            time.sleep(fault.stall_s)
        return self._carry_out(fault)

    async def strike_async(self, phase: FaultPhase) -> bool:
        fault = self._due(phase)
        if fault and fault.kind == "stall":
            await anyio.sleep(fault.stall_s)
        return fault is not None and self._carry_out(fault)

    def _due(self, phase: FaultPhase) -> Fault | None:
        self._calls[phase] += 1
        for fault in self._faults[phase]:
            if fault.at_call in (None, self._calls[phase]) and self._dice.random() < fault.probability:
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
    """Passes every attribute on to the env. An AEC env's data comes from `last`, so it is spoiled there."""

    def __init__(self, env: Any, striker: _Striker) -> None:
        self.env, self._striker, self._spoil_last = env, striker, False

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.env, name)
        if name == "last" and self._spoil_last:
            self._spoil_last = False
            return lambda: _nan_reward(value())
        return value

    def _after_reset(self, result: Any, spoil: bool) -> Any:
        self._spoil_last = spoil
        return (_all_nan(result[0]), result[1]) if spoil and result is not None else result

    def _after_step(self, result: Any, spoil: bool) -> Any:
        self._spoil_last |= spoil
        return _nan_reward(result) if spoil and result is not None else result


class _FaultySync(_Faulty):
    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        spoil = self._striker.strike("reset")
        return self._after_reset(self.env.reset(*arguments, **keywords), spoil)

    def step(self, action: Any) -> Any:
        spoil = self._striker.strike("step")
        return self._after_step(self.env.step(action), spoil) if spoil else self.env.step(action)

    def close(self) -> None:
        self._striker.strike("close")
        self.env.close()


class _FaultyEnv(_FaultySync, gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gymnasium.Env[Any, Any], striker: _Striker) -> None:
        gymnasium.Wrapper.__init__(self, env)
        super().__init__(env, striker)


class _FaultyAsyncEnv(_Faulty):
    async def reset(self, **keywords: Any) -> Any:
        spoil = await self._striker.strike_async("reset")
        return self._after_reset(await self.env.reset(**keywords), spoil)

    async def step(self, action: Any) -> Any:
        spoil = await self._striker.strike_async("step")
        return self._after_step(await self.env.step(action), spoil)

    async def close(self) -> None:
        await self._striker.strike_async("close")
        await self.env.close()


async def _build_async(env: AsyncEnv, striker: _Striker) -> _FaultyAsyncEnv:
    """A coroutine, which the host awaits, so that a stall leaves the event loop running."""
    await striker.strike_async("create")
    return _FaultyAsyncEnv(env, striker)


def _nan_reward(result: Any) -> Any:
    nan = float("nan")
    return result[0], dict.fromkeys(result[1], nan) if isinstance(result[1], dict) else nan, *result[2:]


def _all_nan(observation: Any) -> Any:
    if isinstance(observation, dict):
        return {key: _all_nan(part) for key, part in observation.items()}
    if isinstance(observation, tuple):
        return tuple(map(_all_nan, observation))
    return np.full(np.shape(observation), np.nan)
