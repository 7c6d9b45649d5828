"""Functions that are run on live envs, wherever those are."""

import inspect
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
from gymnasium.vector import VectorEnv

EnvCall = Callable[[Any], Any]
"""Takes an env. If it returns a coroutine, that is awaited."""
Payload = bytes | list[Any]
"""A value inside a message, as `wrap` makes it."""

_DEFAULT_FPS = 30


def call_method(name: str, args: tuple[Any, ...], keywords: dict[str, Any], env: Any) -> Any:
    if isinstance(env, VectorEnv) and not hasattr(env, name) and hasattr(env.unwrapped, "call"):
        return env.unwrapped.call(name, *args, **keywords)
    return getattr(_owner(env, name), name)(*args, **keywords)


def set_attribute(name: str, value: Any, env: Any) -> None:
    if isinstance(env, VectorEnv) and not hasattr(env, name) and hasattr(env.unwrapped, "set_attr"):
        env.unwrapped.set_attr(name, [value] * env.num_envs)
    else:
        setattr(_owner(env, name), name, value)


def _owner(env: Any, name: str) -> Any:
    """The outermost layer of a wrapped env that itself has `name`."""
    layer = env
    while inspect.getattr_static(layer, name, _owner) is _owner and hasattr(layer, "env"):
        layer = layer.env
    if not hasattr(layer, name):
        raise AttributeError(f"{type(layer).__name__} has no attribute {name!r}")
    return layer


def wrap(value: Any, *, remote: bool) -> Payload:
    """Ready a value for a message. One that stays in this process need not be picklable."""
    return cloudpickle.dumps(value) if remote else [value]


def unwrap(payload: Payload) -> Any:
    return pickle.loads(payload) if isinstance(payload, bytes) else payload[0]


def render(env: Any) -> tuple[Any, float]:
    """One frame, and the frames a second. Of a VectorEnv, only the first sub-env is shown."""
    frame = env.render()
    fps = getattr(env, "metadata", {}).get("render_fps") or _DEFAULT_FPS
    return frame[0] if isinstance(env, VectorEnv) and frame else frame, fps
