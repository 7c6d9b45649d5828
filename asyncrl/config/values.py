"""The kinds of value that settings take, and their description in words."""

from collections.abc import Callable
from typing import Annotated, Any

from msgspec import Meta, inspect as types

Count = Annotated[int, Meta(ge=1)]
Natural = Annotated[int, Meta(ge=0)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0)]
Weight = Annotated[float, Meta(ge=0, le=1000)]
Reward = Annotated[float, Meta(ge=-1e30, le=1e30)]
Text = Annotated[str, Meta(min_length=1)]
Schedule = Fraction | Annotated[tuple[tuple[Natural, Fraction], ...], Meta(min_length=1)]
"""A constant, or `(env_steps, value)` points with straight lines between them."""

EnvName = str | Callable[..., Any]
Part = Annotated[Any, Meta(title="a name")]
"""The user's code: "module:name" or "file.py:name", a table of that `name` and arguments, or an object."""
Parts = Annotated[Any, Meta(title="a list of names")]
"""A tuple of parts. One part alone is taken for a list of one."""


def allowed_values(kind: Any) -> str:
    """Say which values a field's type accepts, such as "a number from 0 to 1"."""
    return _describe(types.type_info(kind))


def _describe(info: types.Type) -> str:
    match info:
        case types.Metadata(extra_json_schema={"title": str(title)}):
            return title
        case types.UnionType(options):
            return ", or ".join(_describe(item) for item in options if not isinstance(item, types.NoneType))
        case types.IntType() | types.FloatType():
            return _describe_number(info)
        case types.LiteralType(values):
            return " or ".join(map(str, values))
        case types.VarTupleType(item_type=types.TupleType()):
            return "a list of [env_steps, value] points"
        case types.VarTupleType(item_type=types.VarTupleType()):
            return "a list of lists"
        case types.VarTupleType(item_type=item):
            return f"a list, each item {_describe(item)}"
        case types.BoolType():
            return "true or false"
        case types.DictType():
            return "a table"
    return "text"


def _describe_number(info: types.IntType | types.FloatType) -> str:
    noun = "a whole number" if isinstance(info, types.IntType) else "a number"
    if info.le is not None and info.gt is not None:
        return f"{noun} above {info.gt:g}, up to {info.le:g}"
    if info.le is not None:
        return f"{noun} from {info.ge:g} to {info.le:g}"
    return f"{noun} above {info.gt:g}" if info.gt is not None else f"{noun}, {info.ge:g} or more"
