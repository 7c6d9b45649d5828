"""The base of config Structs, which checks keys and values however the Struct is built."""

import os
from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache
from typing import Any, ClassVar, TypeGuard

import msgspec
from msgspec.structs import FieldInfo, force_setattr

from asyncrl.config.foreign_names import FOREIGN_NAMES
from asyncrl.config.values import EnvName, Part, Parts, allowed_values
from asyncrl.errors import ConfigError

_DEEPEST = 64


class _ChecksKeys(msgspec.StructMeta):
    def __call__(cls, *args: Any, **values: Any) -> Any:
        section: Any = cls
        if args:
            raise ConfigError(f"{cls.__name__} takes only keywords, as in {section.__struct_fields__[0]}=...")
        for key in values.keys() - section.__struct_fields__:
            raise ConfigError(_unknown_key(section, key))
        for field in settings(section):
            if field.required and field.name not in values:
                raise ConfigError(f"{section.path_of(field.name)} is required")
        return super().__call__(*args, **values)


class Section(msgspec.Struct, metaclass=_ChecksKeys, frozen=True, kw_only=True):
    """A table of settings. Values are converted to their declared types, or refused."""

    path: ClassVar[str] = ""
    """The table's name in TOML."""

    def __post_init__(self) -> None:
        for field in settings(type(self)):
            value = _convert(self.path_of(field.name), getattr(self, field.name), field.type)
            force_setattr(self, field.name, value)
        self.check()

    def check(self) -> None:
        """Raise `ConfigError` for what the types of single fields cannot express."""

    @classmethod
    def variant(cls, values: dict[str, Any]) -> "type[Section]":
        """The Struct for a table with these values, which it may tidy."""
        return cls

    @classmethod
    def path_of(cls, key: str) -> str:
        return f"{cls.path}.{key}" if cls.path else key


@cache
def settings(section: type[Section]) -> tuple[FieldInfo, ...]:
    return msgspec.structs.fields(section)


def is_section(kind: object) -> TypeGuard[type[Section]]:
    return isinstance(kind, _ChecksKeys)


def check_depth(what: str, value: Any) -> None:
    """Raises `ConfigError` for tables and lists that are nested so deep that nothing could walk them."""
    level = [value]
    for _ in range(_DEEPEST):
        nests = {id(item): item for item in level if isinstance(item, dict | list | tuple)}.values()
        level = [part for nest in nests for part in (nest.values() if isinstance(nest, dict) else nest)]
        if not level:
            return
    raise too_deep(what)


def too_deep(what: str) -> ConfigError:
    return ConfigError(f"{what} is nested too deep: the limit is {_DEEPEST} tables and lists")


def merge(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `overrides` laid over it, nested tables included."""
    merged = dict(base)
    for key, value in overrides.items():
        under, over = base.get(key), value
        # Beside a table of its settings, an algorithm's name alone stands for a table too.
        if key == "algorithm" and (isinstance(under, Mapping) or isinstance(over, Mapping)):
            under, over = ({"name": side} if isinstance(side, str | type) else side for side in (under, over))
        merged[key] = value
        if isinstance(under, Mapping) and isinstance(over, Mapping):
            merged[key] = merge(under, over)
    return merged


def _convert(path: str, value: Any, kind: Any) -> Any:
    if is_section(kind):
        return _convert_section(path, value, kind)
    if kind in (EnvName, EnvName | None):
        return value if value is None and kind != EnvName else _convert_env(path, value)
    if kind is Part:
        return value if value is None else _check_part(path, value)
    if kind is Parts:
        parts = value if isinstance(value, list | tuple) else [value]
        return tuple(_check_part(path, part) for part in parts)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif hasattr(value, "tolist"):  # NumPy scalars and arrays
        value = value.tolist()
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        raise ConfigError(f"{path} = {value!r}: expected {allowed_values(kind)}") from None


def _convert_env(path: str, value: Any) -> Any:
    """msgspec has no type for "a string or a callable"."""
    if isinstance(value, str) and value.strip():
        return value.strip()
    if callable(value):
        return value
    raise ConfigError(
        f"{path} = {value!r:.80}: expected a name such as 'CartPole-v1', or a callable that builds an env"
    )


def _check_part(path: str, value: Any) -> Any:
    named = value.get("name") if isinstance(value, Mapping) else value
    if named is None or isinstance(named, int | float | list | tuple):
        raise ConfigError(
            f"{path} = {value!r:.80}: expected a name such as 'file.py:Mine', or a table with a name"
        )
    return value.strip() if isinstance(value, str) else value


def _convert_section(path: str, value: Any, section: type[Section]) -> Section:
    if isinstance(value, section):
        return value
    if "name" in section.__struct_fields__ and isinstance(value, str | type):
        value = {"name": value}
    if not isinstance(value, Mapping):
        raise ConfigError(f"{path} = {value!r}: expected a table of settings")
    values = {str(key): item for key, item in value.items()}
    return section.variant(values)(**values)


def _descendants(section: type[Section]) -> list[type[Section]]:
    return [table for child in section.__subclasses__() for table in (child, *_descendants(child))]


def _unknown_key(section: type[Section], key: str) -> str:
    problem = f"unknown setting {section.path_of(key)!r}"
    spelled = key.lower().replace("-", "_")
    tables = _descendants(Section)
    if spelled in FOREIGN_NAMES:
        return f"{problem}: asyncrl calls it {_pick(FOREIGN_NAMES[spelled], section)}"
    if any(table.path == section.path and key in table.__struct_fields__ for table in tables):
        known = ", ".join(section.__struct_fields__)
        return f"algorithm.{key} is not a setting of {section.__name__}, which has {known}"
    # A key in the wrong table is as common as a misspelt one, so look in all of them, this one first.
    others = [table for table in reversed(tables) if table.path != section.path]
    paths = {name: table.path_of(name) for table in (*others, section) for name in table.__struct_fields__}
    if nearest := get_close_matches(spelled, paths, n=1):
        return f"{problem}: did you mean {paths[nearest[0]]}?"
    return f"{problem}: expected one of {', '.join(section.__struct_fields__)}"


def _pick(ours: list[str], section: type[Section]) -> str:
    """Where a foreign name has several meanings, the one that this algorithm has."""
    known = [path for path in ours if path.split(".")[-1] in section.__struct_fields__]
    return known[-1] if known else ours[0]
