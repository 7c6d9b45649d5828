"""Users' callbacks, and how they are called."""

import inspect
import math
from collections.abc import Iterable, Mapping
from numbers import Real
from traceback import format_exception
from typing import Any

from asyncrl.config.imports import build
from asyncrl.episodes.episode import Episode
from asyncrl.errors import TrainingError
from asyncrl.events import CheckpointSaved, EvaluationResult, EvaluationStart, Update


class Callbacks:
    """Override what you need, with `def` or `async def`. The run waits for each call, and an error ends it.

    An episode of T steps gives created, start, T steps and end, always with the same `Episode`, which
    grows. Evaluation's episodes come too, with `in_evaluation` set.
    """

    def on_episode_created(self, episode: Episode) -> Any:
        """Its first action is about to be chosen."""

    def on_episode_start(self, episode: Episode) -> Any:
        """Every callback has seen it created. It has its first observation."""

    def on_episode_step(self, episode: Episode) -> Any:
        """It has one more step."""

    def on_episode_end(self, episode: Episode) -> Any:
        """`episode.end` says why. Numbers in `episode.metrics` are reported, unless a fault cut it short."""

    def on_env_created(self, env_index: int) -> Any:
        """An env has been built for this slot: its first, or a replacement."""

    def on_env_restarted(self, env_index: int) -> Any:
        """The env that has just been created replaces one that a fault took down."""

    def on_sample_end(self, episodes: list[Episode]) -> Any:
        """These parts of episodes are on their way to the learner, or to the caller of `sample`."""

    def on_update_end(self, update: Update) -> Any:
        """The learner has finished a batch."""

    def on_evaluation_start(self, start: EvaluationStart) -> Any: ...

    def on_evaluation_end(self, result: EvaluationResult) -> Any: ...

    def on_checkpoint(self, checkpoint: CheckpointSaved) -> Any: ...

    def log(self, name: str, value: float) -> None:
        """Report `custom/<name>` with the run's progress, until a newer value is logged."""
        vars(self).setdefault("_logged", {})[name] = float(value)


class Hooks:
    """All of a run's callbacks. A hook that nobody overrides costs nothing."""

    def __init__(self, parts: Iterable[Any] = ()) -> None:
        self._callbacks = [build("callbacks", part, Callbacks) for part in parts]
        self._methods = {hook: self._overrides(hook) for hook in vars(Callbacks) if hook.startswith("on_")}
        self.logged_elsewhere: dict[str, float] = {}
        """By the copies of the callbacks in other processes."""

    def wants(self, *hooks: str) -> bool:
        return any(self._methods[hook] for hook in hooks)

    @property
    def wants_episodes(self) -> bool:
        return self.wants(*(hook for hook in self._methods if hook.startswith("on_episode_")))

    @property
    def logged(self) -> dict[str, float]:
        own = {name: value for c in self._callbacks for name, value in vars(c).get("_logged", {}).items()}
        return self.logged_elsewhere | custom_metrics(own)

    async def fire(self, hook: str, subject: object) -> None:
        """Raises `TrainingError`, which is not retried: a callback's error is a bug, not an outage."""
        for method in self._methods[hook]:
            try:
                if (result := method(subject)) is not None and inspect.isawaitable(result):
                    await result
            except Exception as error:
                trace = "".join(format_exception(type(error), error, error.__traceback__.tb_next))  # type: ignore[union-attr]
                raise TrainingError(f"the callback {hook} failed:\n\n{trace.rstrip()}") from error

    def _overrides(self, hook: str) -> list[Any]:
        methods = [getattr(callback, hook) for callback in self._callbacks]
        return [m for m in methods if getattr(m, "__func__", None) is not getattr(Callbacks, hook)]


def custom_metrics(values: Mapping[str, Any]) -> dict[str, float]:
    scalars = ((name, v.item() if getattr(v, "size", 0) == 1 else v) for name, v in values.items())
    return {f"custom/{name}": float(v) for name, v in scalars if isinstance(v, Real) and math.isfinite(v)}
