"""Decoding that keeps whatever is usable: a bad field costs that field, and a bad line that line."""

import json
import math
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

S = TypeVar("S", bound=msgspec.Struct)
Fields = dict[str, Any]

_decode = msgspec.json.Decoder().decode


def parse(text: bytes) -> Fields | None:
    """The JSON object in `text`, if it is one. NaN and the infinities become None."""
    try:
        value = _decode(text)
    except (ValueError, RecursionError):
        try:  # slower, but it takes bare NaN, broken UTF-8 and lone surrogates
            value = _tolerant.decode(text.decode(errors="replace"))
        except (ValueError, RecursionError):
            return None
    return value if isinstance(value, dict) else None


def salvage(fields: Fields, kind: type[S]) -> S:
    """A `kind` in which each unusable field has its default. All of its fields need one."""
    with suppress(ValueError, OverflowError):
        return msgspec.convert(fields, kind)
    result: S = _salvage(fields, _describe(kind))
    return result


def _finite(text: str) -> float | None:
    return value if math.isfinite(value := float(text)) else None


_tolerant = json.JSONDecoder(parse_constant=_finite, parse_float=_finite, strict=False)
_descriptions: dict[type, inspect.Type] = {}


def _describe(kind: type) -> inspect.Type:
    if kind not in _descriptions:
        _descriptions[kind] = inspect.type_info(kind)
    return _descriptions[kind]


def _salvage(value: Any, kind: inspect.Type) -> Any:
    """The usable part of `value`, or None."""
    match kind, value:
        case inspect.UnionType(types=[first, *_]), _:
            return _salvage(value, first)
        case inspect.StructType(), dict():
            found = ((field.name, _salvage(value.get(field.name), field.type)) for field in kind.fields)
            return kind.cls(**{name: part for name, part in found if part is not None})
        case inspect.DictType(), dict():
            found = ((key, _salvage(part, kind.value_type)) for key, part in value.items())
            return {key: part for key, part in found if part is not None}
        case inspect.ListType(), list():
            return [part for item in value if (part := _salvage(item, kind.item_type)) is not None]
        case (inspect.StrType(), str()) | (inspect.BoolType(), bool()) | (inspect.AnyType(), _):
            return value
        case inspect.IntType() | inspect.FloatType(), int() | float() if not isinstance(value, bool):
            if (kind.ge or 0) <= value <= (kind.le or 0):
                return int(value) if isinstance(kind, inspect.IntType) else float(value)
    return None
