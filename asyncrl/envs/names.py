"""From the name of an env to something that builds it."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Callable
from difflib import get_close_matches
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.envs.registration import find_highest_version, get_env_id, parse_env_id

from asyncrl.envs.tracebacks import describe_error
from asyncrl.errors import ConfigError, EnvError

_ATARI_ID = re.compile(r"ALE/.*|[A-Za-z]+-v[04]")


def resolve(name: str) -> Registration | Callable[..., Any]:
    """Look up an id, "module:Id-v0", "module:factory" or "file.py:factory". Raises `ConfigError`."""
    location, _, item = name.rpartition(":")
    if not location:
        if name.endswith(".py"):
            raise ConfigError(f"env {name!r} names only a file: add the factory, as in '{name}:make_env'")
        if name.endswith(".toml"):
            raise ConfigError(f"env {name!r} looks like a config file: use --config {name}")
        return _registration(item)
    try:
        module = _load_file(location) if location.endswith(".py") else _import(location)
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:
        raise EnvError(f"importing {location} failed:\n\n{describe_error(error)[1].rstrip()}") from error
    try:
        factory: Any = reduce(getattr, item.split("."), module)
    except AttributeError:
        if item.replace(".", "").isidentifier() and not _find_id(item):
            raise ConfigError(
                f"env {name!r}: {location} has no {item!r}{_suggest(item, dir(module))}"
            ) from None
        return _registration(item)
    if not callable(factory):
        raise ConfigError(
            f"env {name!r} is a {type(factory).__name__}: name a class or function that builds an env"
        )
    return factory  # type: ignore[no-any-return]


def _registration(env_id: str) -> Registration:
    importlib.import_module("asyncrl.envs.drills")  # registers our own ids
    if not _find_id(env_id) and _ATARI_ID.fullmatch(env_id) and importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")
    if found := _find_id(env_id):
        return found
    if env_id.startswith("ALE/") and "ale_py" not in sys.modules:
        raise ConfigError(f"env {env_id!r} needs the Atari extra: pip install ale-py")
    forms = ": name your own as module:Id-v0, module:factory or file.py:factory"
    raise ConfigError(f"unknown env {env_id!r}{_suggest(env_id, list(gymnasium.registry)) or forms}")


def _find_id(env_id: str) -> Registration | None:
    """An id without a version means the newest."""
    try:
        namespace, name, version = parse_env_id(env_id)
    except gymnasium.error.Error:
        return None
    if version is None:
        version = find_highest_version(namespace, name)
    return gymnasium.registry.get(get_env_id(namespace, name, version))


def _suggest(name: str, known: list[str]) -> str:
    by_lower = {item.lower(): item for item in known}
    nearest = get_close_matches(name.lower(), by_lower, n=1)
    return f": did you mean {by_lower[nearest[0]]!r}?" if nearest else ""


def _import(name: str) -> ModuleType:
    """Only a missing module is a bad name. An error inside the user's module passes through."""
    if not all(name.split(".")):
        raise ConfigError(f"{name!r} is not the name of a module")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(f"cannot import {name!r} for the env: no module named {error.name!r}") from None


def _load_file(location: str) -> ModuleType:
    path = Path(location).expanduser().resolve()
    if not path.is_file():
        raise ConfigError(f"the env's file {location} does not exist")
    name = "asyncrl_file_" + re.sub(r"\W", "_", str(path))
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
