"""The interface of async envs, and ways to run their coroutines."""

import inspect
from collections.abc import Coroutine, Generator
from contextlib import AbstractContextManager
from typing import Any, Generic, Protocol, SupportsFloat, TypeVar, cast

from gymnasium import Space

T = TypeVar("T")


class AsyncEnv(Protocol):
    """A gymnasium env whose calls are coroutines. It needs no base class.

    Each instance runs in a task of its own on the caller's event loop, and gets one call at a time.
    A call that passes its deadline is cancelled, and the instance is closed and replaced. A factory
    may be `async def` too, which is the place to connect.
    """

    @property
    def observation_space(self) -> Space[Any]: ...

    @property
    def action_space(self) -> Space[Any]: ...

    async def reset(self, *, seed: int | None = None) -> tuple[Any, dict[str, Any]]: ...

    async def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]: ...

    async def close(self) -> None: ...


def is_async_env(env: object) -> bool:
    """Whether an env, or an env class, has an `async def step`."""
    return inspect.iscoroutinefunction(getattr(env, "step", None))


def run_at_once(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends, so that code for async envs serves the others too."""
    try:
        work.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("the coroutine suspended")


class ResumedWithin(Generic[T]):
    """Awaits a coroutine, with a context entered whenever its code runs, and left whenever it suspends."""

    def __init__(self, context: AbstractContextManager[None], work: Coroutine[Any, Any, T]) -> None:
        self._context, self.work = context, work

    def __await__(self) -> Generator[Any, Any, T]:
        return cast(Generator[Any, Any, T], self)

    def send(self, value: Any = None) -> Any:
        with self._context:
            return self.work.send(value)

    __next__ = send

    def throw(self, error: Any, *_: object) -> Any:
        with self._context:
            return self.work.throw(error)
