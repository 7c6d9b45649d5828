"""Pickling an `EnvFactory` for a fresh process, with all that it relies on here."""

import copy
import pickle
import sys
from contextlib import suppress
from functools import partial
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec as Registration, load_env_creator

from asyncrl.envs import fault_injection  # noqa: F401 (registers ids that a factory may make)
from asyncrl.envs.factory import EnvFactory
from asyncrl.errors import ConfigError

ADVICE = 'define it in a file of its own, or set runners.env_mode = "inline"'


def pack(factory: EnvFactory) -> bytes:
    """Raises `ConfigError` if the env or its config cannot be pickled."""
    try:
        # A factory may call gymnasium.make on any id that this process has registered.
        registrations = {}
        for env_id, registration in list(gymnasium.registry.items()):
            if env_id == factory.env:
                registrations[env_id] = cloudpickle.dumps(_self_contained(registration))
            else:
                with suppress(Exception):
                    registrations[env_id] = cloudpickle.dumps(_deferred(registration))
        pickled_env = cloudpickle.dumps((factory.env, factory.env_config))
    except Exception as error:
        raise ConfigError(f"the env cannot be sent to a host process ({error}): {ADVICE}") from None
    return pickle.dumps((registrations, "ale_py" in sys.modules, pickled_env))


def unpack(package: bytes) -> EnvFactory:
    registrations, uses_atari, pickled_env = pickle.loads(package)
    if uses_atari:
        __import__("ale_py")
    try:
        env, env_config = pickle.loads(pickled_env)
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"a host process cannot load the env ({error}): {ADVICE}") from None
    for env_id, registration in registrations.items():
        with suppress(Exception):
            theirs = pickle.loads(registration)
            is_deferred = callable(theirs.entry_point) and env_id != env  # so one that is here is better
            if not (is_deferred and env_id in gymnasium.registry):
                gymnasium.registry[env_id] = theirs
    return EnvFactory(env, env_config)


def _self_contained(registration: Registration) -> Registration:
    """A host has no `__main__` to find a class in, so such a class is pickled by value."""
    registration = copy.copy(registration)
    if isinstance(registration.entry_point, str) and registration.entry_point.startswith("__main__:"):
        registration.entry_point = load_env_creator(registration.entry_point)  # type: ignore[assignment]
    return registration


def _deferred(registration: Registration) -> Registration:
    """Unpickling a class imports its module, which should happen only if the id is used."""
    registration = _self_contained(registration)
    if callable(registration.entry_point):
        registration.entry_point = partial(_call_pickled, cloudpickle.dumps(registration.entry_point))
    return registration


def _call_pickled(function: bytes, /, **keywords: Any) -> Any:
    return pickle.loads(function)(**keywords)
