"""Reading an env's observations, masks and flags, and refusing those of the wrong form."""

import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import cache
from numbers import Real
from typing import Any

import numpy as np

from asyncrl.envs.spaces import MASK_KEY, MASKS_KEY, DiscreteLeaf, EnvSpec, Leaf
from asyncrl.episodes.chunks import Array

_TABLES = dict, Mapping  # the first is ten times quicker to check
_dtype: Callable[[str], np.dtype] = cache(np.dtype)  # comparing with a name parses it each time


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
    if value.dtype == _dtype(leaf.dtype):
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
    """A mask as one flag for each value of each discrete action."""
    return mask_numbers(spec, mask) > 0


def mask_numbers(spec: EnvSpec, mask: Any) -> Array:
    """The env gives a mask flat, or nested like its action space. A part that is left out becomes ones."""
    leaves = spec.action.discrete_leaves
    if isinstance(mask, Mapping) or (isinstance(mask, tuple) and isinstance(spec.action.nesting, list)):
        mask = [_leaf_mask(leaf, mask) for leaf in leaves]
    try:
        flat = _flatten(mask)
    except (TypeError, ValueError):
        raise BadData(f"{MASK_KEY} is not made of numbers: {mask!r:.200}") from None
    if len(flat) != spec.mask_size:
        raise BadData(f"{MASK_KEY} has {len(flat)} entries, and the actions have {spec.mask_size} values")
    return flat


def _leaf_mask(leaf: DiscreteLeaf, mask: Any) -> Any:
    try:
        part = leaf.pick(mask)
    except LookupError:
        part = None
    return np.ones(sum(leaf.sizes), bool) if part is None else part


def _flatten(mask: Any) -> Array:
    if isinstance(mask, list | tuple) and not np.isscalar(next(iter(mask), 0)):
        return np.concatenate([_flatten(part) for part in mask])
    return np.asarray(mask, float).ravel()
