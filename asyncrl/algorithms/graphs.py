"""Gradient steps as CUDA graphs, which replace hundreds of kernel launches with one."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable

import torch
from msgspec import Struct

from asyncrl.actors.thread import check_cancelled
from asyncrl.events import Event, RunWarning
from asyncrl.policies.layers import Tensors

_EAGER_CALLS = 3
_MOST_SHAPES = 16
_one_capture_at_a_time = threading.Lock()


class _Graph(Struct):
    graph: torch.cuda.CUDAGraph
    inputs: Tensors
    outputs: Tensors


class GradientStep:
    """Calls `step(batch)`: as it is on a CPU, and on a GPU by replaying a graph of it.

    `step` must not wait for the device, and must read all that changes from tensors. Each shape of batch
    gets its own graph. The calls that warm it up are real steps, so nothing is trained on twice.
    """

    def __init__(
        self, step: Callable[[Tensors], Tensors], device: torch.device, emit: Callable[[Event], None]
    ):
        self.capture = device.type == "cuda"
        self._step, self._emit = step, emit
        # Streams come from a small pool for each priority. This one must never be a runner's too.
        self._stream = torch.cuda.Stream(device, priority=-1) if self.capture else None  # type: ignore[no-untyped-call]
        self._calls: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, _Graph] = {}

    @property
    def graphs(self) -> int:
        return len(self._graphs)

    def __call__(self, batch: Tensors) -> Tensors:
        check_cancelled()
        if not self.capture:
            return self._step(batch)
        shapes = tuple((name, column.shape) for name, column in batch.items())
        if shapes not in self._calls and len(self._calls) >= _MOST_SHAPES:  # as where agents come and go
            return self._step(batch)
        self._calls[shapes] += 1
        if self._calls[shapes] <= _EAGER_CALLS:
            return self._warm_up(batch)
        if shapes not in self._graphs:
            try:
                self._graphs[shapes] = self._record(batch)
            except RuntimeError as error:
                self.capture = False
                problem = f"updates run eagerly, since they cannot be captured as a CUDA graph: {error}"
                self._emit(RunWarning(message=problem))
                return self._step(batch)
        recorded = self._graphs[shapes]
        for name, column in batch.items():
            recorded.inputs[name].copy_(column)
        recorded.graph.replay()
        return {name: output.clone() for name, output in recorded.outputs.items()}

    def _warm_up(self, batch: Tensors) -> Tensors:
        """Run on the stream that will capture, so that libraries set up their workspaces for it."""
        assert self._stream is not None
        current = torch.cuda.current_stream()
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            outputs = self._step(batch)
        current.wait_stream(self._stream)
        return outputs

    def _record(self, batch: Tensors) -> _Graph:
        inputs = {name: column.clone() for name, column in batch.items()}
        graph = torch.cuda.CUDAGraph()
        # thread_local: runners go on acting on the same GPU meanwhile. The outer context puts the
        # caller's stream back, which a capture that fails does not.
        with (
            _one_capture_at_a_time,
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
        ):
            outputs = self._step(inputs)
        return _Graph(graph, inputs, outputs)
