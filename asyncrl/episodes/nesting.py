"""Between nested values and named columns.

A nesting is a value's shape in dicts and lists, with the names of its columns at the tips.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from asyncrl.episodes.chunks import Columns


def flatten(value: Any, name: str) -> tuple[Columns, Any]:
    """Columns with names such as `observation['arm'][0]`, and their nesting.

    Dicts and tuples nest. A list runs over time, and may hold a dict for each step.
    """
    columns: Columns = {}

    def visit(part: Any, name: str) -> Any:
        if isinstance(part, list) and part and isinstance(part[0], Mapping):
            if not all(isinstance(row, Mapping) and row.keys() == part[0].keys() for row in part):
                raise ValueError(f"{name} must have the keys {list(part[0])} at every step")
            part = {key: [row[key] for row in part] for key in part[0]}
        if isinstance(part, Mapping):
            return {key: visit(part[key], f"{name}[{key!r}]") for key in sorted(part, key=str)}
        if isinstance(part, tuple):
            return [visit(item, f"{name}[{index}]") for index, item in enumerate(part)]
        try:
            columns[name] = np.asarray(part)
        except ValueError as error:
            raise ValueError(f"{name} must have the same shape at every step") from error
        return name

    return columns, visit(value, name)


def nest(nesting: Any, columns: Mapping[str, Any], table: Any = dict, row: Any = tuple) -> Any:
    """Arrange one value for each column in dicts and tuples, or in what `table` and `row` make of them."""
    if nesting is None or isinstance(nesting, str):
        return nesting and columns[nesting]
    if isinstance(nesting, dict):
        return table({key: nest(part, columns, table, row) for key, part in nesting.items()})
    return row([nest(part, columns, table, row) for part in nesting])
