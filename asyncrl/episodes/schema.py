"""Nested values as named columns, and the shapes and dtypes that stored episodes must keep to.

A nesting is dicts and lists, with column names as leaves. Bad data raises a `ValueError` naming its column.
"""

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from asyncrl.episodes.chunks import Array, Chunks, Columns
from asyncrl.episodes.episode import OPEN, End, Episode

Keys = tuple[str | int, ...]


def flatten(
    root: Any, name: str, unpack: Callable[[Any, str], Any]
) -> tuple[dict[str, tuple[Keys, Any]], Any]:
    """Each leaf and its path, under a name such as `observation['arm'][0]`; and their nesting.

    `unpack` takes each part and its name. It returns a dict or a tuple if the part nests, or else the leaf.
    """
    leaves = {}

    def visit(part: Any, name: str, path: Keys) -> Any:
        part = unpack(part, name)
        if isinstance(part, dict):
            return {key: visit(part[key], f"{name}[{key!r}]", (*path, key)) for key in sorted(part, key=str)}
        if isinstance(part, tuple):
            return [visit(item, f"{name}[{index}]", (*path, index)) for index, item in enumerate(part)]
        leaves[name] = path, part
        return name

    return leaves, visit(root, name, ())


def nest(nesting: Any, columns: Mapping[str, Any], table: Any = dict, row: Any = tuple) -> Any:
    """Arrange one value for each column in dicts and tuples, or in what `table` and `row` make of them."""
    if nesting is None or isinstance(nesting, str):
        return nesting and columns[nesting]
    if isinstance(nesting, dict):
        return table({key: nest(part, columns, table, row) for key, part in nesting.items()})
    return row([nest(part, columns, table, row) for part in nesting])


class ColumnSpec(Struct, frozen=True):
    """The shape and dtype of each row of a column."""

    shape: tuple[int, ...]
    dtype: str


_REWARD = ColumnSpec((), "float64")


class Schema(Struct, frozen=True):
    """What all the episodes in one place have in common."""

    observations: dict[str, ColumnSpec]
    actions: dict[str, ColumnSpec]
    observation_nesting: Any
    action_nesting: Any

    @classmethod
    def of(cls, chunks: Chunks, nestings: tuple[Any, Any] | None = None) -> Self:
        """Without `nestings`, the columns stay in plain dicts."""
        observations, actions = (
            {name: ColumnSpec(column.shape[1:], column.dtype.str) for name, column in columns.items()}
            for columns in (chunks.observations, chunks.actions)
        )
        plain = {name: name for name in observations}, {name: name for name in actions}
        return cls(observations, actions, *(nestings or plain))

    def conform(self, chunks: Chunks) -> Chunks:
        """The same values in this schema's dtypes."""
        steps = int(chunks.lengths.sum())
        actions = chunks.actions
        if not steps:  # an empty list of actions has no shape to check
            actions = {name: np.zeros((0, *spec.shape), spec.dtype) for name, spec in self.actions.items()}
        return replace(
            chunks,
            observations=_conform_all(chunks.observations, self.observations, steps + len(chunks.lengths)),
            actions=_conform_all(actions, self.actions, steps),
            rewards=_conform("reward", chunks.rewards, _REWARD, steps),
        )


def to_chunks(episode: Episode) -> tuple[Chunks, tuple[Any, Any]]:
    """One unchecked chunk, neutral in the columns that only a policy fills, and its two nestings."""
    if not isinstance(episode, Episode):
        raise TypeError(f"expected an Episode, found {type(episode).__name__}")
    observations, observation_nesting = _to_columns(episode.observations, "observation")
    actions, action_nesting = _to_columns(episode.actions, "action")
    steps = len(episode)
    chunks = Chunks(
        episode_ids=np.array([episode.id], np.int64),
        env_indices=np.array([episode.env_index], np.int64),
        starts=np.array([episode.start], np.int64),
        lengths=np.array([steps], np.int64),
        ends=np.array([OPEN if episode.end is None else End(episode.end).code], np.uint8),
        observations=observations,
        inputs={},
        masks=np.ones((steps + 1, 0), bool),
        actions=actions,
        samples={},
        log_probs=np.zeros(steps, np.float32),
        versions=np.zeros(steps, np.int64),
        rewards=np.asarray(episode.rewards),
    )
    return chunks, (observation_nesting, action_nesting)


def _to_columns(value: Any, name: str) -> tuple[Columns, Any]:
    leaves, nesting = flatten(value, name, _unpack_steps)
    return {name: column for name, (_, column) in leaves.items()}, nesting


def _unpack_steps(part: Any, name: str) -> Any:
    """Mappings and tuples nest. A list runs over time, and may hold a mapping for each step."""
    if isinstance(part, list) and part and isinstance(part[0], Mapping):
        if not all(isinstance(row, Mapping) and row.keys() == part[0].keys() for row in part):
            raise ValueError(f"{name} must have the keys {list(part[0])} at every step")
        return {key: [row[key] for row in part] for key in part[0]}
    if isinstance(part, Mapping):
        return dict(part)
    try:
        return part if isinstance(part, tuple) else np.asarray(part)
    except ValueError as error:
        raise ValueError(f"{name} must have the same shape at every step") from error


def _conform_all(columns: Columns, specs: dict[str, ColumnSpec], rows: int) -> Columns:
    if columns.keys() != specs.keys():
        raise ValueError(f"expected the columns {list(specs)}, as before, found {list(columns)}")
    return {name: _conform(name, columns[name], spec, rows) for name, spec in specs.items()}


def _conform(name: str, column: Array, spec: ColumnSpec, rows: int) -> Array:
    if column.dtype.kind not in "biuf" or column.itemsize > 8:
        raise ValueError(f"{name} must hold real numbers of up to 64 bits, found dtype {column.dtype}")
    if column.shape[:1] != (rows,):
        raise ValueError(
            f"expected {rows} rows of {name}, found shape {column.shape}: "
            "T rewards go with T actions and T + 1 observations"
        )
    if column.shape[1:] != spec.shape:
        raise ValueError(f"expected each {name} to have shape {spec.shape}, found {column.shape[1:]}")
    if column.dtype.kind == "f" and not np.isfinite(column).all():
        raise ValueError(f"{name} holds NaN or infinity")
    if column.dtype == spec.dtype:
        return column
    with np.errstate(all="ignore"):
        cast = column.astype(spec.dtype)
    if not np.array_equal(cast, column):
        raise ValueError(
            f"{name} is stored as {cast.dtype}, like the first one given, which cannot hold these "
            f"{column.dtype} values exactly: give every episode the same dtype"
        )
    return cast
