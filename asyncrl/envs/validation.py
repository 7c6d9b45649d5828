"""Telling usable env output from bad data."""

import math
from collections.abc import Mapping
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from asyncrl.envs.spaces import MASK_KEY, MASKS_KEY, ChoiceLeaf, EnvSpec, Leaf
from asyncrl.episodes.chunks import Array, Columns

_TABLES = dict, Mapping  # the first is ten times quicker to check
_LARGEST = float(np.finfo(np.float32).max)


class BadData(ValueError):
    """An env returned something that does not match its spaces or the gymnasium API."""


def leaf_value(leaf: Leaf, observation: Any, shape: tuple[int, ...]) -> Array:
    """One leaf of an observation as an array of the leaf's dtype, which must have this `shape`."""
    try:
        value = np.asarray(leaf.pick(observation) if leaf.path else observation)
    except (LookupError, TypeError, ValueError) as error:
        is_readable = isinstance(observation, dict | tuple) or not leaf.path
        cause = repr(error) if is_readable else "its space is nested"
        raise BadData(f"cannot read {leaf.name} from the {type(observation).__name__}: {cause}") from None
    if value.shape != shape:
        # A bare number may stand for an array of one, and the other way round.
        batch = shape[: len(shape) - len(leaf.shape)]
        is_one_number = leaf.size == 1 and value.size == math.prod(batch) and value.dtype.kind in "biufO"
        if not is_one_number:
            raise BadData(f"{leaf.name} has shape {value.shape}, and its space says {shape}")
        value = value.reshape(shape)
    if value.dtype == leaf.dtype:
        return value
    if value.dtype == object and all(isinstance(item, Real | Decimal | np.bool_) for item in value.flat):
        value = value.astype(float)  # as a row of a DataFrame with mixed columns is
    if value.dtype.kind not in "biuf":
        raise BadData(f"{leaf.name} is not numeric: {value!r:.200}")
    with np.errstate(all="ignore"):
        cast = value.astype(leaf.dtype)
    if cast.dtype.kind != "f" and (cast != value).any():
        raise BadData(f"{leaf.name} holds {value[cast != value].flat[0]}, which is not a valid {leaf.dtype}")
    return cast


def find_mask(observation: Any, info: Any) -> Any:
    """The action mask, in the env's own form, or None."""
    for table in (observation, info):
        if type(table) is not np.ndarray and isinstance(table, _TABLES):
            if MASK_KEY in table:
                return table[MASK_KEY]
            if MASKS_KEY in table:
                return table[MASKS_KEY]
    return None


def flag(value: Any, name: str) -> bool:
    """`terminated` or `truncated`. A list or a dict is no flag, though Python would take it for true."""
    if value is False or value is True:
        return value
    number = value.item() if math.prod(getattr(value, "shape", (0,))) == 1 else value
    if number is None or isinstance(number, int) or (isinstance(number, float) and number in (0, 1)):
        return bool(number)
    raise BadData(f"{name} must be True or False, not {value!r:.200}")


def flat_mask(spec: EnvSpec, mask: Any) -> Array:
    """A mask as one flag for each value of each discrete action.

    The env gives it flat already, or nested like its action space, where parts may be left out.
    """
    leaves = spec.action.choices
    if isinstance(mask, Mapping) or (isinstance(mask, tuple) and isinstance(spec.action.nesting, list)):
        mask = [_leaf_mask(leaf, mask) for leaf in leaves]
    try:
        flat = _flatten(mask)
    except (TypeError, ValueError):
        raise BadData(f"{MASK_KEY} is not made of numbers: {mask!r:.200}") from None
    if len(flat) != spec.mask_size:
        raise BadData(f"{MASK_KEY} has {len(flat)} entries, and the actions have {spec.mask_size} values")
    return flat


def _leaf_mask(leaf: ChoiceLeaf, mask: Any) -> Any:
    try:
        part = leaf.pick(mask)
    except LookupError:
        part = None
    return np.ones(sum(leaf.sizes), bool) if part is None else part


def _flatten(mask: Any) -> Array:
    if isinstance(mask, list | tuple) and not np.isscalar(next(iter(mask), 0)):
        return np.concatenate([_flatten(part) for part in mask])
    return np.asarray(mask, float).ravel() > 0


class ValueCheck:
    """Finds values that must not be trained on, over many rows at once."""

    def __init__(self, spec: EnvSpec) -> None:
        leaves = spec.observation.leaves
        self._floats = [leaf.name for leaf in leaves if np.dtype(leaf.dtype).kind == "f"]
        self._ranges = {
            leaf.name: (np.array(leaf.starts), np.add(leaf.starts, leaf.sizes))
            for leaf in spec.observation.choices
        }
        self._mask_starts = np.array(spec.choice_starts)

    def problems(self, observations: Columns, rewards: Array, masks: Array, live: Array) -> dict[int, str]:
        """Say what is wrong with each bad row. `live` marks the rows whose episodes go on."""
        found: dict[int, str] = {}
        for name, values in (("the reward", rewards), *((name, observations[name]) for name in self._floats)):
            fine = np.isfinite(values) if values.itemsize <= 4 else np.abs(values) <= _LARGEST
            if np.count_nonzero(fine) < fine.size:
                found |= _describe_bad_rows(values, fine, name, "NaN, Inf or too large for float32")
        for name, (low, high) in self._ranges.items():
            values = observations[name].reshape(len(rewards), len(low))
            fine = (values >= low) & (values < high)
            if np.count_nonzero(fine) < fine.size:
                found |= _describe_bad_rows(values, fine, name, "outside its space")
        if np.count_nonzero(masks) < masks.size:
            stuck = live & ~np.logical_or.reduceat(masks, self._mask_starts, axis=1).all(1)
            problem = f"{MASK_KEY} is empty: it allows no action, but the episode has not ended"
            found |= dict.fromkeys(np.flatnonzero(stuck).tolist(), problem)
        return found


def _describe_bad_rows(values: Array, fine: Array, name: str, problem: str) -> dict[int, str]:
    values, fine = values.reshape(len(values), -1), fine.reshape(len(values), -1)
    rows = np.flatnonzero(~fine.all(1)).tolist()
    return {row: f"{name} holds {values[row][~fine[row]][0]!s}, which is {problem}" for row in rows}
