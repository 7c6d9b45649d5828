"""Configs as TOML: reading a file, writing one, and the names under which users' code is recorded."""

import inspect
import os
import re
import sys
import tomllib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import tomli_w
from msgspec.structs import asdict, replace

from asyncrl.config.imports import FILE_MODULE
from asyncrl.config.schema import Config, Connectors
from asyncrl.config.section import Section, check_depth, merge, too_deep
from asyncrl.errors import ConfigError
from asyncrl.events import FORMAT_VERSION

_NONE = "<None>"  # TOML has no null
_OBJECT = "<object "
NAMING = {"env", "name", "callbacks", "encoder", "network", "runner_class", "policy_mapping"}
NAMING.update(Connectors.__struct_fields__)
RECORD_HEADER = "# asyncrl run folder, format"
RECORD_NAMES = "config.toml", "resolved.toml"
_THIS_FOLDER = "<this folder>"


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
    kind = f"partial {name_of(value.func)}" if isinstance(value, partial) else type(value).__qualname__
    return f"<{kind}>"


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
    is_unnamed = "<" in name or location == "__main__" or inspect.ismethod(value)
    importable = isinstance(value, str) or not is_unnamed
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


def load_config(path: str | os.PathLike[str], /, **overrides: Any) -> Config:
    """Read a TOML file. `overrides` are merged over it, table by table.

    A run's own config stands for the folder that it is in, so a copy never touches the original.
    Raises `ConfigError` if the file cannot be read or holds a bad setting.
    """
    file = Path(path).expanduser()
    try:
        text = file.read_text(encoding="utf-8-sig")
        values = tomllib.loads(text)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
    except RecursionError:
        raise too_deep(str(path)) from None
    check_depth(str(path), values)
    if _means_its_own_folder(file, text, values.get("run_dir")):
        values["run_dir"] = str(file.parent) if _is_a_runs_record(file) else None
    return Config(**merge(with_nones(values), overrides))


def dump_config(config: Config) -> str:
    """The config as TOML. An object that TOML cannot hold is written as a description, in angle brackets."""
    return tomli_w.dumps(plain(config))


def record_of(config: Config) -> bytes:
    """The config as a run's folder keeps it."""
    header = f"{RECORD_HEADER} {FORMAT_VERSION}. Each launch's settings are in launches/.\n"
    text = header + dump_config(replace(config, run_dir=config.run_dir and _THIS_FOLDER))
    return text.encode(errors="backslashreplace")


def _means_its_own_folder(file: Path, text: str, run_dir: object) -> bool:
    if run_dir == _THIS_FOLDER:
        return True
    # Version 0.1.0 wrote the folder's path, under a header with nothing after the format.
    is_format_1 = text.startswith(f"{RECORD_HEADER} 1\n") and file.name in RECORD_NAMES
    if not (is_format_1 and isinstance(run_dir, str)):
        return False
    return _is_a_runs_record(file) or Path(run_dir, "checkpoints").expanduser().is_dir()


def _is_a_runs_record(file: Path) -> bool:
    return file.name in RECORD_NAMES and (file.parent / "checkpoints").is_dir()
