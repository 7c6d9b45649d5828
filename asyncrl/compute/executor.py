"""Running gradient steps: eagerly, on two cores, or as CUDA graphs. A loss does not know which."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent import futures
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asyncrl.actors.thread import check_cancelled
from asyncrl.compute.optimizer import Optimizer
from asyncrl.compute.tensors import Tensors
from asyncrl.errors import ConfigError
from asyncrl.events import Event, RunWarning

Step = Callable[[Tensors], Mapping[str, Any]]
"""Trains on a minibatch, and returns metrics."""
Loss = Callable[[Tensors], tuple[Tensor, Tensors]]
"""Returns a minibatch's loss, and metrics. It changes nothing."""

_EAGER_CALLS = 3
_MOST_SHAPES = 16
_one_capture_at_a_time = threading.Lock()


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensors
    outputs: Tensors


class Executor:
    """A CUDA graph replaces hundreds of kernel launches with one, but replays no Python.

    So a step that is captured must not wait for the device, and must read all that changes from tensors. Each
    shape of minibatch gets its own graph. The calls that warm it up are real steps.
    """

    def __init__(self, device: torch.device, emit: Callable[[Event], None], *, compiles: bool) -> None:
        self.second_thread: futures.Executor | None = None
        """Set this to have `minimize_together` use it."""
        self.generators: list[torch.Generator] = []
        """Those on the device that a step may use, besides torch's own."""
        self.steps = 0
        self._emit = emit
        self._captures = compiles and device.type == "cuda"
        # Streams come from a small pool for each priority. This one must never be a runner's too.
        self._stream = torch.cuda.Stream(device, priority=-1) if self._captures else None  # type: ignore[no-untyped-call]
        self._calls: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, _Graph] = {}

    def run(self, step: Step, minibatch: Tensors) -> Tensors:
        """Take the step, which must be the same function in each call. Return its metrics, detached."""
        check_cancelled()
        metrics = self._run(step, minibatch)
        self.steps += 1
        return metrics

    def minimize_together(self, minibatch: Tensors, losses: Mapping[Loss, Sequence[Optimizer]]) -> Tensors:
        """Step each loss's optimisers, with all gradients taken before any weight moves.

        So no loss waits for another. The metrics have the norm of the first optimiser's gradient.
        """

        def gradients(loss: Loss) -> Tensors:
            for optimizer in losses[loss]:
                optimizer.zero_grad()
            value, metrics = loss(minibatch)
            trained = [p for optimizer in losses[loss] for p in optimizer.parameters if p.requires_grad]
            losses[loss][0].backward(value, tuple(trained))
            return metrics

        first, *others = losses
        rest = (self.second_thread.map if self.second_thread else map)(gradients, others)
        metrics = gradients(first)
        for more in rest:
            metrics |= more
        norms = [optimizer.step() for optimizers in losses.values() for optimizer in optimizers]
        return metrics | {"grad_norm": norms[0]}

    def close(self) -> None:
        """Free the graphs' memory."""
        self._graphs.clear()

    def _run(self, step: Step, minibatch: Tensors) -> Tensors:
        if not self._captures:
            return as_metrics(step(minibatch))
        shapes = tuple((name, column.shape) for name, column in minibatch.items())
        if shapes not in self._calls and len(self._calls) >= _MOST_SHAPES:  # as where agents come and go
            return as_metrics(step(minibatch))
        self._calls[shapes] += 1
        if self._calls[shapes] <= _EAGER_CALLS:
            return self._warm_up(step, minibatch)
        if shapes not in self._graphs:
            try:
                self._graphs[shapes] = self._capture(step, minibatch)
            except RuntimeError as error:
                self._captures = False
                problem = f"updates run eagerly, since they cannot be captured as a CUDA graph: {error}"
                self._emit(RunWarning(message=problem))
                return as_metrics(step(minibatch))
        graph, inputs, outputs = self._graphs[shapes]
        for name, column in minibatch.items():
            inputs[name].copy_(column)
        graph.replay()
        return {name: output.clone() for name, output in outputs.items()}

    def _warm_up(self, step: Step, minibatch: Tensors) -> Tensors:
        """Run on the stream that will capture, so that libraries set up their workspaces for it."""
        assert self._stream is not None
        current = torch.cuda.current_stream()
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            outputs = as_metrics(step(minibatch))
        current.wait_stream(self._stream)
        return outputs

    def _capture(self, step: Step, minibatch: Tensors) -> _Graph:
        inputs = {name: column.clone() for name, column in minibatch.items()}
        graph = torch.cuda.CUDAGraph()
        for generator in self.generators:
            graph.register_generator_state(generator)
        # thread_local: runners go on acting on the same GPU meanwhile. The outer context puts the
        # caller's stream back, which a capture that fails does not.
        with (
            _one_capture_at_a_time,
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
        ):
            outputs = as_metrics(step(inputs))
        return _Graph(graph, inputs, outputs)


def as_metrics(metrics: object) -> Tensors:
    """Detached. Raises `ConfigError` for what a user's code should not have returned."""
    try:
        pairs = metrics.items()  # type: ignore[attr-defined]
        return {name: v.detach() if isinstance(v, Tensor) else torch.tensor(v) for name, v in pairs}
    except (AttributeError, RuntimeError, TypeError):
        raise ConfigError(f"`update` or `step` must return a dict of numbers, not {metrics!r:.200}") from None
