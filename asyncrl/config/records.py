"""Settings as plain data, with names or descriptions in place of the user's code."""

import inspect
import os
import re
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from asyncrl.config.imports import FILE_MODULE
from asyncrl.config.schema import Connectors
from asyncrl.config.section import Section

_NONE = "<None>"  # TOML has no null
_OBJECT = "<object "
NAMING = {
    "env",
    "name",
    "callbacks",
    "encoder",
    "network",
    "runner_class",
    "policy_mapping",
    *Connectors.__struct_fields__,
}


def is_description(value: object) -> bool:
    """Whether `value`, or anything in it, only stands for an object that could not be recorded."""
    if isinstance(value, Mapping | list):
        return any(map(is_description, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str) and value.startswith(_OBJECT)


def name_of(value: object) -> str:
    """A string as it is; a function or class as "module:name"; anything else by its type."""
    if isinstance(value, str):
        return value
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}:{value.__qualname__}"
    return (
        f"<{type(value).__qualname__}>"
        if not isinstance(value, partial)
        else f"<partial {name_of(value.func)}>"
    )


def short_name(value: Any) -> Any:
    """A recorded name, without what may differ between two ways to reach the same code."""
    if isinstance(value, Mapping) and value.keys() == {"name"}:
        return short_name(value["name"])
    if isinstance(value, Mapping):
        return {key: short_name(item) if key == "name" else item for key, item in value.items()}
    if isinstance(value, list):
        return list(map(short_name, value))
    if not isinstance(value, str):
        return value
    location, _, item = value.removeprefix(_OBJECT).removesuffix(">").rpartition(":")
    if not location or re.search(r"-v\d+$", item):  # an id is the same with or without its module
        return item
    return f"{re.split(r'[./]', location.removesuffix('.py'))[-1]}:{item}"


def recorded(value: object) -> Any:
    """For an env or a part: a name that finds it again from any folder, or else its description."""
    if isinstance(value, Mapping):
        return {key: recorded(item) if key == "name" else plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return list(map(recorded, value))
    name = name_of(value)
    location, _, item = name.rpartition(":")
    if location.startswith(FILE_MODULE) and not isinstance(value, str) and "<" not in item:
        location = sys.modules[location].__file__ or location
    if location.endswith(".py"):
        return f"{Path(location).expanduser().absolute()}:{item}"
    importable = isinstance(value, str) or not (
        "<" in name or location == "__main__" or inspect.ismethod(value)
    )
    return name if importable else f"{_OBJECT}{name}>"


def plain(value: Any) -> Any:
    """Settings as what TOML can hold."""
    if isinstance(value, Section):
        given = {key: item for key, item in asdict(value).items() if item is not None}
        return {key: recorded(item) if key in NAMING else plain(item) for key, item in given.items()}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if getattr(value, "shape", None) == () and hasattr(value, "item"):  # a NumPy scalar
        return plain(value.item())
    if isinstance(value, str | bool | int | float):
        return value
    return _NONE if value is None else f"{_OBJECT}{name_of(value)}>"


def with_nones(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: with_nones(item) for key, item in value.items()}
    return list(map(with_nones, value)) if isinstance(value, list) else None if value == _NONE else value
