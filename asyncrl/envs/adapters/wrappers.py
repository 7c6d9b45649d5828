"""Looking through an env's wrappers, for what they hide and what they do that no saved policy could."""

from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from asyncrl.envs.spaces import MASKS_KEY

_CLIPPING = gymnasium.wrappers.ClipAction, gymnasium.wrappers.vector.ClipAction
_CHANGING_ACTIONS = gymnasium.ActionWrapper, gymnasium.vector.VectorActionWrapper
_UPDATES_STATISTICS = "update_running_mean"


def layers(env: Any) -> Iterator[Any]:
    """The env, and then each that it wraps. Below a SyncVectorEnv, its first sub-env stands for all."""
    while hasattr(env, "step"):
        yield env
        inner = env.envs[0] if isinstance(env, SyncVectorEnv) else getattr(env, "env", None)
        env = None if inner is env else inner


def action_space_of(env: Any) -> Any:
    return env.single_action_space if isinstance(env, VectorEnv) else getattr(env, "action_space", None)


def true_action_space(env: Any) -> Any:
    """ClipAction declares no bounds, so a policy would not know the scale of the actions beneath it."""
    for layer in _with_the_same_actions(env):
        if isinstance(layer, _CLIPPING):
            return true_action_space(layer.env)
        if isinstance(layer, _CHANGING_ACTIONS):
            break
    return action_space_of(env)


def mask_method(env: Any) -> Callable[..., Any] | None:
    """The env's `action_masks`. That of a VectorEnv gives one for each sub-env."""
    for layer in _with_the_same_actions(env):
        if hasattr(layer, MASKS_KEY):
            method = getattr(layer, MASKS_KEY)
            return method if callable(method) else lambda: getattr(layer, MASKS_KEY)  # noqa: B023
        if isinstance(layer, SyncVectorEnv | AsyncVectorEnv):
            return (lambda: layer.call(MASKS_KEY)) if _sub_envs_have(layer, MASKS_KEY) else None  # noqa: B023
    return None


def wrapper_problem(env: Any) -> str | None:
    """Why a policy that is trained through these wrappers would be wrong, and the fix."""
    for layer in layers(env):
        is_opaque = isinstance(layer, AsyncVectorEnv)
        if is_opaque and "<ClipAction" in layer.call("__str__")[0]:
            return "ClipAction hides the actions' bounds: remove it, since actions are always within them"
        if is_opaque and _sub_envs_have(layer, _UPDATES_STATISTICS):
            name = "a wrapper of the sub-envs" if any(layer.get_attr(_UPDATES_STATISTICS)) else None
        else:
            name = type(layer).__name__ if getattr(layer, _UPDATES_STATISTICS, False) is True else None
        if name is not None:
            return (
                f"{name} keeps running statistics, which differ in each sub-env and cannot be saved with the "
                "policy: remove it, since asyncrl normalises observations and rewards itself"
            )
    return None


def _with_the_same_actions(env: Any) -> Iterator[Any]:
    for layer in layers(env):
        space = action_space_of(layer)
        if not callable(space) and space != action_space_of(env):  # PettingZoo's is a method
            return
        yield layer


def _sub_envs_have(env: SyncVectorEnv | AsyncVectorEnv, name: str) -> bool:
    return all(env.call("has_wrapper_attr", name))
