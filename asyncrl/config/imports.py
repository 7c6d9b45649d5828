"""From "module:name" and "file.py:name" to the user's own code."""

import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Mapping
from difflib import get_close_matches
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from asyncrl.errors import ConfigError

FILE_MODULE = "asyncrl_file_"
"""How the name begins of a module that was loaded from its path."""

_folders_after_import: dict[str, Path] = {}


def load(setting: str, name: Any, built_in: Mapping[str, Any] = {}) -> Any:
    """The object that a setting names. Anything but text is that object already. Raises `ConfigError`."""
    if not isinstance(name, str):
        return name
    if name.lower() in built_in:
        return built_in[name.lower()]
    location, _, item = name.rpartition(":")
    if not location:
        expected = ", ".join([*built_in, "module:name or file.py:name"])
        raise ConfigError(f"{setting} = {name!r}: expected {expected}{suggest(name, list(built_in), '; ')}")
    module = load_module(location)
    try:
        return reduce(getattr, item.split("."), module)
    except AttributeError:
        raise ConfigError(f"{setting}: {location} has no {item!r}{suggest(item, dir(module))}") from None


def unpack(setting: str, part: Any, built_in: Mapping[str, Any] = {}) -> tuple[Any, dict[str, Any]]:
    """The object and its keyword arguments. A part may be a table of its `name` and those arguments."""
    keywords = dict(part) if isinstance(part, Mapping) else {"name": part}
    return load(setting, keywords.pop("name"), built_in), keywords


def build(setting: str, part: Any, kind: type, built_in: Mapping[str, Any] = {}, *arguments: Any) -> Any:
    """An instance of `kind`: the part itself if it is one, or else what it returns when called."""
    made, keywords = unpack(setting, part, built_in)
    if not isinstance(made, kind) and callable(made):
        try:
            signature_of(made).bind(*arguments, **keywords)
        except TypeError as error:
            takes = ", ".join(signature_of(made).parameters) or "no arguments"
            name = getattr(made, "__name__", made)
            raise ConfigError(f"{setting}: cannot call {name}, which takes {takes}: {error}") from None
        made = made(*arguments, **keywords)
    if not isinstance(made, kind):
        raise ConfigError(f"{setting}: expected a {kind.__name__}, and got a {type(made).__name__}")
    return made


def signature_of(function: Any) -> inspect.Signature:
    """From Python 3.14, `inspect` evaluates annotations, which may name what only type checkers import."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def load_module(location: str) -> ModuleType:
    """Only a missing module is a bad name. An error inside the user's module passes through.

    If the module changes the current folder, that is undone, so that paths keep their meaning.
    """
    before = Path.cwd()
    try:
        module = _import(location)
    finally:
        if (after := Path.cwd()) != before:
            os.chdir(before)
    if after != before:
        _folders_after_import[module.__name__] = after
    return module


def folder_after_import(location: str) -> Path | None:
    """The folder that the module went to as it was imported, if any."""
    return _folders_after_import.get(load_module(location).__name__)


def _import(location: str) -> ModuleType:
    if location.endswith(".py"):
        return _load_file(location)
    if not all(location.split(".")):
        raise ConfigError(f"{location!r} is not the name of a module")
    try:
        return importlib.import_module(location)
    except ModuleNotFoundError as error:
        if not f"{location}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(f"cannot import {location!r}: no module named {error.name!r}") from None


def suggest(name: str, known: list[str], lead: str = ": ") -> str:
    by_lower = {item.lower(): item for item in known}
    nearest = get_close_matches(name.lower(), by_lower, n=1)
    return f"{lead}did you mean {by_lower[nearest[0]]!r}?" if nearest else ""


def _load_file(location: str) -> ModuleType:
    path = Path(location).expanduser().resolve()
    if not path.is_file():
        raise ConfigError(f"the file {location} does not exist")
    name = FILE_MODULE + re.sub(r"\W", "_", str(path))
    if name not in sys.modules:
        if str(path.parent) not in sys.path:  # so that it can import its neighbours, as a script can
            sys.path.append(str(path.parent))
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
