"""A gymnasium VectorEnv, joined to its rows of the step buffers."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from time import monotonic
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from asyncrl.envs.adapters.gym import NOTHING_TO_DO, GymAdapter, unpack_reset, unpack_step
from asyncrl.envs.adapters.wrappers import mask_method
from asyncrl.envs.shared_memory import (
    IN_RESET,
    IN_STEP,
    NO_SEED,
    RESET,
    STARTED,
    STEPPED,
    TERMINATED,
    TRUNCATED,
)
from asyncrl.envs.spaces import MASK_KEY, MASKS_KEY
from asyncrl.envs.validation import BadData, find_mask, flag, leaf_value
from asyncrl.episodes.chunks import Array, Columns, take
from asyncrl.errors import ConfigError


class VectorAdapter(GymAdapter):
    """Makes every autoreset mode look like explicit resets.

    The sub-envs step together, so commands stay in the buffers until every row has one.
    """

    def _set_up(self, env: Any) -> None:
        self._action_masks = mask_method(env)
        if self._step_limit is not None:
            _limit_steps(env.unwrapped, self._step_limit)
        # `metadata` may be shared with other envs of the class, so the attribute is more reliable.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        if self._mode is AutoresetMode.SAME_STEP and isinstance(env.unwrapped, SyncVectorEnv):
            env.unwrapped.envs[:] = map(_KeepFinalObservation, env.unwrapped.envs)
        self._ended = np.zeros(self._spec.width, bool)
        self._resetting = self._ended
        self._first_observations: Columns = {}
        self._first_masks = self._buffers.masks[self._rows].copy()
        self._record: Callable[[Any], None] = self._record_reset

    def call(self) -> Any:
        commands = self._buffers.commands[self._rows]
        self._resetting = resetting = commands == RESET
        seeded = self._buffers.seeds[self._row] != NO_SEED
        if resetting.all() and (seeded or not self._ended.all()):
            commands[:], self._record = 0, self._record_reset
            self._begin(IN_RESET)
            return self.env.reset(seed=self._seed())
        if resetting.any() and self._mode is not AutoresetMode.NEXT_STEP:
            commands[resetting] = 0
            self._begin(IN_RESET)
            if self._mode is AutoresetMode.SAME_STEP:
                self._record = self._record_earlier_reset
                return None
            self._record = self._record_reset
            return self.env.reset(options={"reset_mask": resetting.copy()})
        if not commands.all():
            return NOTHING_TO_DO
        commands[:], self._record = 0, self._record_step
        self._begin(IN_RESET if resetting.all() else IN_STEP)
        actions = {name: column[self._rows].copy() for name, column in self._buffers.actions.items()}
        return self.env.step(self._spec.action.nest(actions))

    def record(self, result: Any) -> None:
        self._record(result)

    def _record_reset(self, result: Any) -> None:
        self._write_batch(*unpack_reset(result), self._resetting)
        self._mark_started()

    def _record_earlier_reset(self, _: None) -> None:
        chosen = self._resetting
        for name, column in self._buffers.observations.items():
            column[self._rows][chosen] = self._first_observations[name][chosen]
        self._buffers.masks[self._rows][chosen] = self._first_masks[chosen]
        self._mark_started()

    def _mark_started(self) -> None:
        self._ended = self._ended & ~self._resetting
        self._buffers.rewards[self._rows][self._resetting] = 0.0
        self._buffers.outcomes[self._rows][self._resetting] = STARTED

    def _record_step(self, result: Any) -> None:
        self._step_s[self._index] = monotonic() - self._since[self._index]
        observations, rewards, terminated, truncated, infos = unpack_step(result)
        if not np.shape(rewards) == np.shape(terminated) == np.shape(truncated) == self._ended.shape:
            raise BadData(f"step() must give rewards and flags of shape {self._ended.shape}")
        for name, flags in (("terminated", terminated), ("truncated", truncated)):
            if getattr(flags, "dtype", None) != np.bool_:
                for value in flags:
                    flag(value, name)
        self._write_batch(observations, infos, np.ones_like(self._ended))
        outcomes = np.where(terminated, TERMINATED, np.where(truncated, TRUNCATED, STEPPED))
        outcomes[self._resetting] = STARTED
        self._ended = outcomes >= TERMINATED
        if self._ended.any():
            if self._mode is AutoresetMode.SAME_STEP:
                self._swap_in_final_observations(infos)
            for i in np.flatnonzero(self._ended).tolist():
                self._note_final_info(self._row + i, _final_info(infos, i, mode=self._mode))
        self._buffers.rewards[self._rows] = np.where(self._resetting, 0.0, rewards)
        self._buffers.outcomes[self._rows] = outcomes

    def _swap_in_final_observations(self, infos: Any) -> None:
        """The buffers now hold the next episodes' first observations: keep those for the resets to come."""
        observations = take(self._buffers.observations, self._rows)
        self._first_observations = {name: column.copy() for name, column in observations.items()}
        self._first_masks = self._buffers.masks[self._rows].copy()
        for i in np.flatnonzero(self._ended).tolist():
            info = _sub_info(infos, i, "final_obs")
            if "final_obs" not in info:
                raise BadData("a VectorEnv with same-step autoreset must give info['final_obs']")
            self._write(self._row + i, info["final_obs"], _final_info(infos, i, mode=self._mode))

    def _write_batch(self, observations: Any, infos: Any, chosen: Array) -> None:
        rows = slice(None) if chosen.all() else chosen
        for leaf, column in self._leaves:
            column[self._rows][rows] = leaf_value(leaf, observations, (len(chosen), *leaf.shape))[rows]
        if not self._maskable:
            return
        given = isinstance(infos, list | tuple) or find_mask(observations, infos) is not None
        if given or self._masked or self._action_masks:
            asked = self._action_masks() if self._action_masks else [None] * len(chosen)
            for i in np.flatnonzero(chosen).tolist():
                mask = find_mask(_item(observations, i), _sub_info(infos, i))
                self._write_mask(self._row + i, asked[i] if mask is None else mask)


class _KeepFinalObservation(gymnasium.Wrapper[Any, Any, Any, Any]):
    """SyncVectorEnv resets without copying `final_obs`, which an env that reuses its buffer overwrites."""

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        return (deepcopy(result[0]), *result[1:]) if result[2] or result[3] else result


def _item(batch: Any, index: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: _item(part, index) for key, part in batch.items()}
    return tuple(_item(part, index) for part in batch) if isinstance(batch, tuple) else batch[index]


def _limit_steps(env: VectorEnv[Any, Any, Any], limit: int) -> None:
    if not isinstance(env, SyncVectorEnv):
        raise ConfigError(
            f"max_episode_steps cannot be put on a {type(env).__name__}: "
            "give the factory a parameter of that name, and have it limit each sub-env"
        )
    env.envs[:] = (gymnasium.wrappers.TimeLimit(sub_env, limit) for sub_env in env.envs)


def _final_info(infos: Any, index: int, *, mode: AutoresetMode) -> Any:
    if isinstance(infos, list | tuple):
        return infos[index].get("final_info", {} if mode is AutoresetMode.SAME_STEP else infos[index])
    return _sub_info(infos.get("final_info", {} if mode is AutoresetMode.SAME_STEP else infos), index)


def _sub_info(infos: Any, index: int, *wanted: str) -> Any:
    """One sub-env's mask, numbers and `wanted` keys. `_key` says which sub-envs gave `key`."""
    if isinstance(infos, list | tuple):  # as from DictInfoToList
        return infos[index]
    return {
        key: _item(value, index)
        for key, value in infos.items()
        if key in (MASK_KEY, MASKS_KEY, *wanted)
        or (isinstance(value, np.ndarray) and value.ndim == 1 and index < len(value))
        if not str(key).startswith("_")
        if f"_{key}" not in infos or infos[f"_{key}"][index]
    }
