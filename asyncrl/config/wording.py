"""Settings put into words, for errors, `--help` and the config reference."""

import ast
import inspect
from itertools import pairwise
from typing import Any

from msgspec import inspect as types


def allowed_values(kind: Any) -> str:
    """Say which values a field's type accepts, such as "a number from 0 to 1"."""
    return _describe(types.type_info(kind))


def field_docs(section: type) -> dict[str, str]:
    """The docstring under each field of a Struct, on one line."""
    docs = {}
    for table in (base for base in reversed(section.__mro__) if base.__module__.startswith("asyncrl.")):
        definition = ast.parse(inspect.getsource(table)).body[0]
        assert isinstance(definition, ast.ClassDef)
        for pair in pairwise(definition.body):
            match pair:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    docs[name] = " ".join(text.split())
    return docs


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
