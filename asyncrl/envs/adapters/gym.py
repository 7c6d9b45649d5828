"""A gymnasium env, joined to its row of the step buffers."""

import random
from collections.abc import Mapping
from inspect import isawaitable
from itertools import islice
from numbers import Real
from time import monotonic
from typing import Any

import numpy as np

from asyncrl.envs.adapters.wrappers import mask_method
from asyncrl.envs.async_env import is_async_env, run_at_once
from asyncrl.envs.hosts.messages import Create
from asyncrl.envs.shared_memory import (
    IN_RESET,
    IN_STEP,
    NO_SEED,
    RESET,
    STARTED,
    STEP,
    STEPPED,
    TERMINATED,
    TRUNCATED,
    SharedMemory,
)
from asyncrl.envs.spaces import MASK_KEY, EnvSpec
from asyncrl.envs.validation import BadData, find_mask, flag, flat_mask, leaf_value
from asyncrl.seeding import Stream, derive_seed

NOTHING_TO_DO: Any = object()
FinalInfos = dict[int, dict[str, float]]

_MOST_INFO_KEYS = 64


class GymAdapter:
    """Serves a command in two halves, so that the worker can await an async env between them.

    `call` makes the env call that the slot's command asks for, and `record` writes its result.
    Both run once for each env step, so they write through memoryviews, which are quicker than NumPy.
    """

    def __init__(
        self, env: Any, spec: EnvSpec, memory: SharedMemory, request: Create, final_infos: FinalInfos
    ) -> None:
        self.env = env
        index, seed = request.index, request.identity.seed
        self._spec, self._index = spec, index
        self._rows = spec.slot_map.slots_of(index)
        self._row: int = self._rows.start
        self._buffers = buffers = memory.buffers(spec)
        self._commands, self._outcomes = buffers.commands.data, buffers.outcomes.data
        self._rewards: Any = buffers.rewards.data
        self._phases = memory.heartbeat.phases.data
        self._since: Any = memory.heartbeat.since.data
        self._step_s: Any = memory.heartbeat.step_s.data
        self._leaves = [(leaf, buffers.observations[leaf.name]) for leaf in spec.observation.leaves]
        self._discrete = {leaf.name for leaf in spec.action.leaves if leaf.is_one_discrete}
        self._maskable = spec.mask_size > 0
        self._masked = False
        self._next_seed, self._seeds = seed, random.Random(seed)
        self._stepping = False
        self._step_limit, self._steps = request.step_limit, 0
        self._final_infos = final_infos
        buffers.commands[self._rows] = 0
        buffers.masks[self._rows] = True
        self._set_up(env)

    def _set_up(self, env: Any) -> None:
        """A subclass's part of `__init__`."""

    @property
    def has_command(self) -> bool:
        return any(self._commands[self._rows])

    def seed_for_generators(self) -> int | None:
        """If the command is a reset with a seed: one that follows from it, and differs for each retry."""
        seed = self._buffers.seeds.item(self._row)
        if self._commands[self._row] != RESET or seed == NO_SEED:
            return None
        return derive_seed(seed, Stream.GLOBALS, self._buffers.retries.item(self._row))

    def call(self) -> Any:
        """Return what the env returns, or `NOTHING_TO_DO`."""
        command = self._commands[self._row]
        if not command:
            return NOTHING_TO_DO
        self._commands[self._row] = 0
        self._stepping = command == STEP
        self._begin(IN_STEP if self._stepping else IN_RESET)
        return self.env.step(self._action()) if self._stepping else self.env.reset(seed=self._seed())

    def record(self, result: Any) -> None:
        """Raises `BadData` for a result of the wrong form. The pool checks the values, many at a time."""
        row = self._row
        if not self._stepping:
            self._write(row, *unpack_reset(result))
            self._rewards[row], self._outcomes[row] = 0.0, STARTED
            self._steps = 0
            return
        self._step_s[self._index] = monotonic() - self._since[self._index]
        observation, reward, terminated, truncated, info = unpack_step(result)
        if terminated is not False or truncated is not False:
            terminated, truncated = flag(terminated, "terminated"), flag(truncated, "truncated")
        if self._step_limit is not None:
            truncated |= self._reaches_limit()
        self._write(row, observation, info)
        try:
            if info and (terminated or truncated):
                self._note_final_info(row, info)
            self._rewards[row] = reward.item() if type(reward) is np.ndarray else reward
            self._outcomes[row] = TERMINATED if terminated else TRUNCATED if truncated else STEPPED
        except (TypeError, ValueError, OverflowError):
            raise BadData(f"step() must give one reward and two flags, not {result[1:4]!r:.200}") from None

    def _reaches_limit(self) -> bool:
        """Count a step."""
        self._steps += 1
        return self._steps == self._step_limit

    def _note_final_info(self, row: int, info: Any) -> None:
        numbers = (
            (f"info/{key}".encode(errors="replace").decode(), float(value))
            for key, value in (info.items() if isinstance(info, Mapping) else ())
            if isinstance(value, Real | np.bool_) and -1e300 < float(value) < 1e300
        )
        self._final_infos[row] = dict(islice(numbers, _MOST_INFO_KEYS))

    def _begin(self, phase: int) -> None:
        self._phases[self._index], self._since[self._index] = phase, monotonic()

    def _seed(self) -> int:
        """The seed that the runner chose, or else the next of this instance's. Faults report it."""
        seeds = self._buffers.seeds
        if seeds[self._row] == NO_SEED:
            seeds[self._row], self._next_seed = self._next_seed, self._seeds.getrandbits(31)
        return int(seeds[self._row])

    def _action(self) -> Any:
        row, nesting, actions = self._row, self._spec.action.nesting, self._buffers.actions
        if type(nesting) is str:
            return actions[nesting][row] if self._discrete else actions[nesting][row, ...].copy()
        parts = {
            name: a[row] if name in self._discrete else a[row, ...].copy() for name, a in actions.items()
        }
        return self._spec.action.nest(parts)

    def _write(self, row: int, observation: Any, info: Any) -> None:
        for leaf, column in self._leaves:
            exact = type(observation) is np.ndarray and observation.dtype is column.dtype and not leaf.path
            fits = exact and observation.shape == leaf.shape
            column[row] = observation if fits else leaf_value(leaf, observation, leaf.shape)
        if self._maskable and (info or self._masked or type(observation) is not np.ndarray):
            self._write_mask(row, find_mask(observation, info))

    def _write_mask(self, row: int, mask: Any) -> None:
        if mask is not None:
            self._buffers.masks[row], self._masked = flat_mask(self._spec, mask), True
        elif self._masked:
            self._buffers.masks[row] = True


class MaskMethodAdapter(GymAdapter):
    """For an env that has `action_masks()`. That is asked after each call which gives no mask itself."""

    def _set_up(self, env: Any) -> None:
        self._awaits, self._action_masks = is_async_env(env), mask_method(env)

    def call(self) -> Any:
        result = super().call()
        if result is NOTHING_TO_DO or not self._maskable:
            return result
        return self._with_mask(result) if self._awaits else run_at_once(self._with_mask(result))

    async def _with_mask(self, result: Any) -> Any:
        result = await result if self._awaits else result
        *head, info = unpack_step(result) if self._stepping else unpack_reset(result)
        if (self._stepping and flag(head[2], "terminated")) or find_mask(head[0], info) is not None:
            return result
        assert self._action_masks is not None
        mask = self._action_masks()
        mask = await mask if isawaitable(mask) else mask
        return *head, {**(info if isinstance(info, Mapping) else {}), MASK_KEY: mask}


def unpack_reset(result: Any) -> tuple[Any, Any]:
    if isinstance(result, tuple | list) and len(result) == 2:
        return result[0], result[1]
    raise BadData(f"reset() must return (observation, info), not {result!r:.200}")


def unpack_step(result: Any) -> Any:
    if isinstance(result, (tuple, list)) and len(result) == 5:
        return result
    expected = "(observation, reward, terminated, truncated, info)"
    raise BadData(f"step() must return {expected}, not {result!r:.200}")
