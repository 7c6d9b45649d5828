"""Configs to and from TOML."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w
from msgspec.structs import asdict

from asyncrl.config.schema import Config
from asyncrl.config.section import Section
from asyncrl.errors import ConfigError


def load_config(path: str | os.PathLike[str], /, **overrides: Any) -> Config:
    """Read a TOML file. `overrides` are merged over it, table by table.

    Raises `ConfigError` if the file cannot be read or holds a bad setting.
    """
    try:
        values = tomllib.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
    return Config(**merge(values, overrides))


def dump_config(config: Config) -> str:
    """The config as TOML. An object that TOML cannot hold is written as its name or description."""
    return tomli_w.dumps(_plain(config))


def merge(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `overrides` laid over it, nested tables included."""
    merged = dict(base)
    for key, value in overrides.items():
        both_tables = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = merge(base[key], value) if both_tables else value
    return merged


def name_of(value: object) -> str:
    """A string as it is; a function or class as "module:name"; anything else by its type."""
    if isinstance(value, str):
        return value
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}:{value.__qualname__}"
    return f"<{type(value).__qualname__} object>"


def _plain(value: Any) -> Any:
    if isinstance(value, Section):
        tag = {"name": value.name} if hasattr(value, "name") else {}
        return _plain(tag | asdict(value))
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if getattr(value, "shape", None) == () and hasattr(value, "item"):  # a NumPy scalar
        return _plain(value.item())
    return value if isinstance(value, bool | int | float) else name_of(value)
