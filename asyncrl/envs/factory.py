"""From `Config.env` and `Config.env_config` to something that builds an env."""

import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from functools import cached_property, partial, reduce
from numbers import Real
from typing import Any

import gymnasium
from gymnasium.envs import registration as ids
from gymnasium.envs.registration import EnvSpec as Registration, load_env_creator

from asyncrl.config.imports import folder_after_import, load_module, signature_of, suggest
from asyncrl.config.serialization import name_of
from asyncrl.envs.async_env import is_async_env
from asyncrl.envs.context import EnvContext
from asyncrl.envs.tracebacks import describe_error
from asyncrl.errors import ConfigError, EnvError

_CONTEXT_NAMES = {"config", "env_config", "ctx", "context"}
_LIMIT = "max_episode_steps"
_MAKE_ARGUMENTS = {_LIMIT, "disable_env_checker"}
_ATARI_ID = re.compile(r"ALE/.*|[A-Za-z]+-v[04]")
_PETTINGZOO_FAMILIES = ("classic/", "butterfly/", "sisl/", "atari/")


class EnvFactory:
    """Builds envs from `Config.env` and `Config.env_config`. A bad name raises `ConfigError` at once."""

    def __init__(self, env: str | Callable[..., Any], env_config: Mapping[str, Any]) -> None:
        self.env, self.env_config = env, env_config
        self._target = resolve(env) if isinstance(env, str) else env
        location = env.rpartition(":")[0] if isinstance(env, str) else ""
        self._folder = folder_after_import(location) if location else None

    @property
    def is_atari(self) -> bool:
        return isinstance(self._target, Registration) and self._target.entry_point == "ale_py.env:AtariEnv"

    @property
    def looks_async(self) -> bool:
        """A guess that needs no env to be built: the factory is async, or it mentions an async env class."""
        factory = self._target
        while isinstance(factory, partial):
            factory = factory.func
        if not inspect.isfunction(factory):
            return is_async_env(factory) or inspect.iscoroutinefunction(factory)
        mentioned = inspect.getclosurevars(factory)
        values = (*mentioned.nonlocals.values(), *mentioned.globals.values())
        classes = (value for value in values if isinstance(value, type))
        return inspect.iscoroutinefunction(factory) or any(map(is_async_env, classes))

    @property
    def step_limit(self) -> int | None:
        """`max_episode_steps`, unless gymnasium.make or the factory itself is given that keyword."""
        factory = self._target
        limit = self.env_config.get(_LIMIT)
        if isinstance(factory, Registration) or limit is None or _takes_limit(factory):
            return None
        if not isinstance(limit, Real) or not float(limit).is_integer() or float(limit) < 1:
            raise ConfigError(f"env_config.{_LIMIT} = {limit!r}: expected a whole number, 1 or more")
        return int(float(limit))

    def preload(self) -> None:
        """Import all that building needs."""
        _ = self._builder

    def build(self, identity: dict[str, Any], *, remote: bool) -> Any:
        """This may change the current folder: the env expects to be where its import left it."""
        builder = self._builder
        if self._folder is not None:
            os.chdir(self._folder)
        return builder(EnvContext(self.env_config, remote=remote, **identity))

    @cached_property
    def _builder(self) -> Callable[[EnvContext], Any]:
        target = self._target
        if not isinstance(target, Registration):
            return self._factory_builder(target)
        if self.is_atari:
            return self._atari_builder(target)
        try:
            creator: Any = target.entry_point
            if isinstance(creator, str):
                self._folder = folder_after_import(creator.partition(":")[0]) or self._folder
                creator = load_env_creator(creator)
        except gymnasium.error.DependencyNotInstalled as error:
            raise ConfigError(f"env {target.id!r}: {' '.join(str(error).split())}") from None
        if is_async_env(creator):
            raise ConfigError(f"env {target.id!r} is async, which gymnasium.make cannot wrap: name its class")
        keywords = {*target.kwargs, *self.env_config} - _MAKE_ARGUMENTS
        parameter = _context_parameter(creator)
        if parameter and _id_takes_context(creator, parameter, keywords, set(target.kwargs)):
            names = (_MAKE_ARGUMENTS | _keyword_names(creator)) - {parameter.name}
            return lambda context: _make(target, _only(names, context) | {parameter.name: context})
        self._check_keywords(creator, keywords)
        return lambda context: _make(target, context)

    def _factory_builder(self, factory: Callable[..., Any]) -> Callable[[EnvContext], Any]:
        keywords = set(self.env_config) - (set() if _takes_limit(factory) else {_LIMIT})
        parameter = _context_parameter(factory)
        if parameter is None or _is_given(factory, parameter, keywords):
            self._check_keywords(factory, keywords)
            return lambda context: factory(**_only(keywords, context))
        names = _keyword_names(factory) - {parameter.name}
        if parameter.kind is parameter.KEYWORD_ONLY:
            return lambda context: factory(**_only(names, context), **{parameter.name: context})
        return lambda context: factory(context, **_only(names, context))

    def _atari_builder(self, registration: Registration) -> Callable[[EnvContext], Any]:
        from ale_py.vector_env import AtariVectorEnv  # an extra

        from asyncrl.envs.adapters import atari

        keywords = registration.kwargs | atari.STANDARD
        self._check_keywords(AtariVectorEnv, {*keywords, *self.env_config} - {"render_mode"})
        return lambda context: atari.Atari(**keywords | context)

    def _check_keywords(self, factory: Callable[..., Any], keywords: set[str]) -> None:
        signature = signature_of(factory)
        try:
            signature.bind(**dict.fromkeys(keywords))
        except TypeError as error:
            takes = ", ".join(signature.parameters) or "no arguments"
            problem = f"env_config does not suit {name_of(self.env)}, which takes {takes}: {error}"
            if "missing" in str(error):
                problem += ". To get all of env_config as one dict, name the parameter config"
            raise ConfigError(problem) from None


def _context_parameter(factory: Callable[..., Any]) -> inspect.Parameter | None:
    first = next(iter(signature_of(factory).parameters.values()), None)
    if first is None or first.kind in (first.VAR_POSITIONAL, first.VAR_KEYWORD):
        return None
    return first if first.name in _CONTEXT_NAMES or _is_annotated(first) else None


def _is_annotated(parameter: inspect.Parameter) -> bool:
    return "EnvContext" in str(parameter.annotation)


def _is_given(factory: Callable[..., Any], parameter: inspect.Parameter, keywords: set[str]) -> bool:
    """Whether `env_config` has a value for this parameter, as highway-env's has for `config`."""
    return parameter.name in keywords and not _is_annotated(parameter) and _accepts(factory, keywords)


def _id_takes_context(
    creator: Callable[..., Any], parameter: inspect.Parameter, keywords: set[str], registered: set[str]
) -> bool:
    """An id is built as gymnasium.make would build it, unless its class is written for RLlib."""
    if parameter.name in registered or (parameter.name in keywords and not _is_annotated(parameter)):
        return False
    takes_nothing_else = len(signature_of(creator).parameters) == 1
    return _is_annotated(parameter) or takes_nothing_else or not _accepts(creator, keywords)


def _accepts(factory: Callable[..., Any], keywords: set[str]) -> bool:
    try:
        signature_of(factory).bind(**dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _keyword_names(factory: Callable[..., Any]) -> set[str]:
    parameters = signature_of(factory).parameters.values()
    return {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def _takes_limit(factory: Callable[..., Any]) -> bool:
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature_of(factory).parameters.values())
    return _LIMIT in _keyword_names(factory) or (takes_any and not _context_parameter(factory))


def _only(names: set[str], context: EnvContext) -> dict[str, Any]:
    return {name: value for name, value in context.items() if name in names}


def _make(registration: Registration, keywords: Mapping[str, Any]) -> Any:
    # The pool checks every result itself, and names the cause more exactly than gymnasium's checker.
    return gymnasium.make(registration, **{"disable_env_checker": True, **keywords})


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
            hint = suggest(item, dir(module))
            raise ConfigError(f"env {name!r}: {location} has no {item!r}{hint}") from None
        return _registration(item)
    if not callable(factory):
        fix = "name a class or function that builds an env"
        raise ConfigError(f"env {name!r} is a {type(factory).__name__}: {fix}")
    return factory  # type: ignore[no-any-return]


def _registration(env_id: str) -> Registration | Callable[..., Any]:
    importlib.import_module("asyncrl.envs.fault_injection")  # registers our own ids
    if not _find_id(env_id) and _ATARI_ID.fullmatch(env_id) and importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")
    if found := _find_id(env_id) or _pettingzoo_factory(env_id):
        return found
    if env_id.startswith("ALE/") and "ale_py" not in sys.modules:
        raise ConfigError(f"env {env_id!r} needs the Atari extra: pip install ale-py")
    if env_id.startswith(_PETTINGZOO_FAMILIES) and not _pettingzoo_registries():
        fix = 'pip install "pettingzoo>=1.28" pygame-ce'
        raise ConfigError(f"env {env_id!r} needs the pettingzoo extra: {fix}")
    forms = ": name your own as module:Id-v0, module:factory or file.py:factory"
    raise ConfigError(f"unknown env {env_id!r}{suggest(env_id, list(gymnasium.registry)) or forms}")


def _find_id(env_id: str) -> Registration | None:
    """An id without a version means the newest."""
    try:
        namespace, name, version = ids.parse_env_id(env_id)
    except gymnasium.error.Error:
        return None
    if version is None:
        version = ids.find_highest_version(namespace, name)
    return gymnasium.registry.get(ids.get_env_id(namespace, name, version))


def _pettingzoo_factory(env_id: str) -> Callable[..., Any] | None:
    """Its parallel form where it has one, which takes fewer calls."""
    if "/" not in env_id:
        return None
    for registry in _pettingzoo_registries():
        if found := registry.get(re.sub(r"_(v\d+)$", r"-\1", env_id)):
            make: Callable[..., Any] = found.make
            return make
    return None


def _pettingzoo_registries() -> list[Any]:
    """There are none without PettingZoo, or before its version 1.28."""
    if not importlib.util.find_spec("pettingzoo"):
        return []
    import pettingzoo  # an extra

    has_ids = hasattr(pettingzoo, "parallel_registry")
    return [pettingzoo.parallel_registry, pettingzoo.aec_registry] if has_ids else []
