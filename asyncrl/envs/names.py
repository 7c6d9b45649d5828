"""From the name of an env to something that builds it."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Callable
from functools import reduce
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.envs.registration import find_highest_version, get_env_id, parse_env_id

from asyncrl.config.imports import load_module, suggest
from asyncrl.envs.tracebacks import describe_error
from asyncrl.errors import ConfigError, EnvError

_ATARI_ID = re.compile(r"ALE/.*|[A-Za-z]+-v[04]")
_PETTINGZOO_FAMILIES = ("classic/", "butterfly/", "sisl/", "atari/")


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
        module = load_module(location)
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:
        raise EnvError(f"importing {location} failed:\n\n{describe_error(error)[1].rstrip()}") from error
    try:
        factory: Any = reduce(getattr, item.split("."), module)
    except AttributeError:
        if item.replace(".", "").isidentifier() and not _find_id(item):
            raise ConfigError(
                f"env {name!r}: {location} has no {item!r}{suggest(item, dir(module))}"
            ) from None
        return _registration(item)
    if not callable(factory):
        raise ConfigError(
            f"env {name!r} is a {type(factory).__name__}: name a class or function that builds an env"
        )
    return factory  # type: ignore[no-any-return]


def _registration(env_id: str) -> Registration | Callable[..., Any]:
    importlib.import_module("asyncrl.envs.drills")  # registers our own ids
    if not _find_id(env_id) and _ATARI_ID.fullmatch(env_id) and importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")
    if found := _find_id(env_id) or _pettingzoo_factory(env_id):
        return found
    if env_id.startswith("ALE/") and "ale_py" not in sys.modules:
        raise ConfigError(f"env {env_id!r} needs the Atari extra: pip install ale-py")
    if env_id.startswith(_PETTINGZOO_FAMILIES) and "pettingzoo" not in sys.modules:
        raise ConfigError(f"env {env_id!r} needs the pettingzoo extra: pip install pettingzoo pygame-ce")
    forms = ": name your own as module:Id-v0, module:factory or file.py:factory"
    raise ConfigError(f"unknown env {env_id!r}{suggest(env_id, list(gymnasium.registry)) or forms}")


def _find_id(env_id: str) -> Registration | None:
    """An id without a version means the newest."""
    try:
        namespace, name, version = parse_env_id(env_id)
    except gymnasium.error.Error:
        return None
    if version is None:
        version = find_highest_version(namespace, name)
    return gymnasium.registry.get(get_env_id(namespace, name, version))


def _pettingzoo_factory(env_id: str) -> Callable[..., Any] | None:
    """Its parallel form where it has one, which takes fewer calls."""
    if "/" not in env_id or not importlib.util.find_spec("pettingzoo"):
        return None
    import pettingzoo  # an extra

    for registry in (pettingzoo.parallel_registry, pettingzoo.aec_registry):
        if found := registry.get(re.sub(r"_(v\d+)$", r"-\1", env_id)):
            make: Callable[..., Any] = found.make
            return make
    return None
