"""Running gradient steps: eagerly, compiled for a CPU, or as CUDA graphs. A loss does not know which."""

import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from asyncrl.actors.thread import check_cancelled
from asyncrl.compute.backend import Backend, Compiled, Function, TracedStep
from asyncrl.compute.step_check import checked_step
from asyncrl.compute.tensors import Tensors, unstacked
from asyncrl.compute.tracing import Trace, trace
from asyncrl.errors import ConfigError

Step = Callable[[Tensors], Mapping[str, Any]]
"""Trains on a minibatch, and returns metrics."""

_LONG_STEP_S = 0.1
"""A call cannot be cancelled, so steps like these get one each."""
_MOST_SHAPES = 4
_LEAST_SHARE = 0.2
"""Of all the steps, that a shape must have to be compiled."""


@dataclass
class _Shape:
    """How far the step has come for minibatches of one shape."""

    eager_calls: int = 0
    eager_s: float = 0.0
    pending: Iterator[tuple[Trace, Compiled] | None] | None = None
    compiled: Compiled | None = None


class Executor:
    """Steps are eager at first. One is traced, and once that is compiled and checked, it takes over.

    A compiled step runs no Python, so it must read all that changes from tensors.
    """

    def __init__(self, backend: Backend | None) -> None:
        self.generators: list[torch.Generator] = []
        """Those on the device that a step may use, besides torch's own."""
        self.is_parallel = False
        """Whether a step that is compiled for a CPU should be able to use several threads."""
        self.earlier_steps = 0
        """Those of earlier launches."""
        self._launch_steps = 0
        self._has_read_steps = False
        self._backend = backend
        self._shapes: dict[Hashable, _Shape] = {}

    @property
    def compiles(self) -> bool:
        return self._backend is not None

    @property
    def steps(self) -> int:
        """A step that reads this is never compiled."""
        self._has_read_steps = True
        return self.earlier_steps + self._launch_steps

    def run(self, step: Step, minibatch: Tensors) -> Tensors:
        """Take the step, which must be the same function in each call. Return its metrics, detached."""
        check_cancelled()
        metrics = self._run(lambda minibatch: as_metrics(step(minibatch)), minibatch)
        self._launch_steps += 1
        return metrics

    def run_each(self, step: Step, stacked: Tensors) -> list[Tensors]:
        """`run` on each of the stacked minibatches. Compiled, that is one call, if they are short."""
        shape = self._shapes.get(_shape_key(stacked, skip=1))
        if shape is None or shape.compiled is None or shape.eager_s > _LONG_STEP_S * shape.eager_calls:
            return [self.run(step, minibatch) for minibatch in unstacked(stacked)]
        check_cancelled()
        results = shape.compiled(stacked)
        self._launch_steps += len(results)
        return results

    def close(self) -> None:
        """Free what has been compiled, and run eagerly from now on."""
        backend, self._backend = self._backend, None
        self._shapes.clear()
        if backend is not None:
            backend.close()

    def _run(self, step: Function, minibatch: Tensors) -> Tensors:
        if self._backend is None:
            return step(minibatch)
        shape = self._shapes.setdefault(_shape_key(minibatch), _Shape())
        if shape.compiled:
            return shape.compiled(_as_stack(minibatch))[0]
        try:
            ready = next(shape.pending) if shape.pending else None
        except Exception as error:
            self._give_up(error)
            return step(minibatch)
        if ready:
            metrics, problem = checked_step(step, minibatch, *ready, self.generators)
            if problem:
                self._give_up(problem)
            else:
                shape.pending, shape.compiled = None, ready[1]
                self._backend.report(None)
            return metrics
        began = time.monotonic()
        if self._is_due(shape):
            self._has_read_steps = False
            with self._backend.warming_up():
                metrics, found = trace(step, minibatch)
            shape.pending = self._compile(found, step, minibatch, reads_steps=self._has_read_steps)
        else:
            metrics = step(minibatch)
        seconds = time.monotonic() - began
        self._backend.note_eager_step(seconds)
        shape.eager_calls += 1
        shape.eager_s += seconds
        return metrics

    def _is_due(self, shape: _Shape) -> bool:
        """Where agents come and go, the last minibatches of a batch have ever new sizes."""
        assert self._backend is not None
        if shape.pending or shape.eager_calls < _LEAST_SHARE * self._launch_steps:
            return False
        traced = sum(bool(other.pending or other.compiled) for other in self._shapes.values())
        return traced < _MOST_SHAPES and self._backend.is_due(shape.eager_calls, shape.eager_s)

    def _compile(
        self, found: Trace | Exception, step: Function, minibatch: Tensors, *, reads_steps: bool
    ) -> Iterator[tuple[Trace, Compiled] | None]:
        """None for as long as it is not ready. Raises if it never will be."""
        if isinstance(found, Exception):
            raise found
        if reads_steps:
            raise RuntimeError("the step reads gradient_steps, which would no longer change")
        if found.reads_values:
            raise RuntimeError("the step reads a tensor's values in Python, as `item` and `if` do")
        assert self._backend is not None
        traced = TracedStep(step, minibatch, found, self.generators, self.is_parallel)
        for compiled in self._backend.compile(traced):
            yield (found, compiled) if compiled else None

    def _give_up(self, cause: object) -> None:
        assert self._backend is not None
        self._backend.report(cause)
        self.close()


def _shape_key(columns: Tensors, skip: int = 0) -> Hashable:
    return tuple([(name, column.shape[skip:], column.dtype) for name, column in columns.items()])


def _as_stack(minibatch: Tensors) -> Tensors:
    return {name: column[None] for name, column in minibatch.items()}


def as_metrics(metrics: object) -> Tensors:
    """Detached. Raises `ConfigError` for what a user's code should not have returned."""
    try:
        pairs = metrics.items()  # type: ignore[attr-defined]
        return {name: v.detach() if isinstance(v, Tensor) else torch.tensor(v) for name, v in pairs}
    except (AttributeError, RuntimeError, TypeError):
        raise ConfigError(f"`update` or `step` must return a dict of numbers, not {metrics!r:.200}") from None
