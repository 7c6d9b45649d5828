"""The recipe for a run's envs."""

import inspect
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.envs.registration import load_env_creator

from asyncrl.config.records import name_of
from asyncrl.envs.context import EnvContext
from asyncrl.envs.names import resolve
from asyncrl.envs.protocol import is_async_env
from asyncrl.errors import ConfigError

_CONTEXT_NAMES = {"config", "env_config", "ctx", "context"}
_LIMIT = "max_episode_steps"
_MAKE_ARGUMENTS = {_LIMIT, "disable_env_checker"}


class EnvSource:
    """Builds envs from `Config.env` and `Config.env_config`. A bad name raises `ConfigError` at once."""

    def __init__(self, env: str | Callable[..., Any], env_config: Mapping[str, Any]) -> None:
        self.env, self.env_config = env, env_config
        self._target = resolve(env) if isinstance(env, str) else env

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
        return inspect.iscoroutinefunction(factory) or any(
            isinstance(v, type) and is_async_env(v) for v in values
        )

    def preload(self) -> None:
        """Import all that building needs."""
        _ = self._builder

    def build(self, identity: dict[str, Any], *, remote: bool) -> Any:
        return self._builder(EnvContext(self.env_config, remote=remote, **identity))

    @cached_property
    def _builder(self) -> Callable[[EnvContext], Any]:
        target = self._target
        if not isinstance(target, Registration):
            return self._factory_builder(target)
        if self.is_atari:
            return self._atari_builder(target)
        try:
            creator = (
                load_env_creator(target.entry_point)
                if isinstance(target.entry_point, str)
                else target.entry_point
            )
        except gymnasium.error.DependencyNotInstalled as error:
            raise ConfigError(f"env {target.id!r}: {' '.join(str(error).split())}") from None
        assert creator is not None
        if is_async_env(creator):
            raise ConfigError(f"env {target.id!r} is async, which gymnasium.make cannot wrap: name its class")
        if _context_parameter(creator) and not target.kwargs.keys() & _CONTEXT_NAMES:
            return partial(_make_with_context, target, _context_parameter(creator))
        self._check_keywords(creator, {*target.kwargs, *self.env_config} - _MAKE_ARGUMENTS)
        return lambda context: _make(target, context)

    def _factory_builder(self, factory: Callable[..., Any]) -> Callable[[EnvContext], Any]:
        if parameter := _context_parameter(factory):
            by_name = parameter.kind is parameter.KEYWORD_ONLY
            return lambda context: _limited(
                factory(**{parameter.name: context}) if by_name else factory(context), context
            )
        keywords, parameters = set(self.env_config), inspect.signature(factory).parameters.values()
        if any(p.name == _LIMIT or p.kind is p.VAR_KEYWORD for p in parameters):
            self._check_keywords(factory, keywords)
            return lambda context: factory(**context)
        self._check_keywords(factory, keywords - {_LIMIT})
        return lambda context: _limited(
            factory(**{key: context[key] for key in keywords - {_LIMIT}}), context
        )

    def _atari_builder(self, registration: Registration) -> Callable[[EnvContext], Any]:
        from ale_py.vector_env import AtariVectorEnv  # an extra

        from asyncrl.envs import atari

        keywords = registration.kwargs | atari.STANDARD
        self._check_keywords(AtariVectorEnv, {*keywords, *self.env_config} - {"render_mode"})
        return lambda context: atari.Atari(**keywords | context)

    def _check_keywords(self, factory: Callable[..., Any], keywords: set[str]) -> None:
        signature = inspect.signature(factory)
        try:
            signature.bind(**dict.fromkeys(keywords))
        except TypeError as error:
            takes = ", ".join(signature.parameters) or "no arguments"
            problem = f"env_config does not suit {name_of(self.env)}, which takes {takes}: {error}"
            hint = ". To get all of env_config as one dict, name the parameter config" * (
                "missing" in str(error)
            )
            raise ConfigError(problem + hint) from None


def _context_parameter(factory: Callable[..., Any]) -> inspect.Parameter | None:
    first = next(iter(inspect.signature(factory).parameters.values()), None)
    if first is None or first.kind in (first.VAR_POSITIONAL, first.VAR_KEYWORD):
        return None
    return first if first.name in _CONTEXT_NAMES or "EnvContext" in str(first.annotation) else None


def _limited(env: Any, context: EnvContext) -> Any:
    """`max_episode_steps` works for a factory's env as it does for an id's."""
    if context.get(_LIMIT) and isinstance(env, gymnasium.Env) and not is_async_env(env):
        return gymnasium.wrappers.TimeLimit(env, context[_LIMIT])
    return env


def _make(registration: Registration, keywords: Mapping[str, Any]) -> Any:
    # The pool checks every result itself, and names the cause more exactly than gymnasium's checker.
    return gymnasium.make(registration, **{"disable_env_checker": True, **keywords})


def _make_with_context(registration: Registration, parameter: Any, context: EnvContext) -> Any:
    return _make(
        registration, {parameter.name: context, **{k: context[k] for k in _MAKE_ARGUMENTS & context.keys()}}
    )
