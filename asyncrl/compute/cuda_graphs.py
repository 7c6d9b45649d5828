"""CUDA graphs, which replace hundreds of kernel launches with one."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch

from asyncrl.compute.backend import Backend, Function, TracedStep
from asyncrl.compute.devices import capture_stream
from asyncrl.compute.tensors import Tensors, unstacked
from asyncrl.events import Event, RunWarning

_EAGER_CALLS = 2
_capture_streams = threading.Lock()
"""Held while using one, since a capture would take in another thread's work."""
_graphs: list[torch.cuda.CUDAGraph] = []
"""Freeing one frees cuBLAS's workspace for its stream, which others use too. So all are freed together."""
_capturers: "WeakSet[Capturer]" = WeakSet()
"""Those whose graphs may still be replayed."""


class Graph:
    """A function of inputs of one shape. It replays no Python, and must not wait for the device."""

    def __init__(
        self,
        function: Function,
        example: Tensors,
        stream: torch.cuda.Stream,
        generators: list[torch.Generator],
    ) -> None:
        self._inputs = _copied(example)
        self._graph = torch.cuda.CUDAGraph()
        _graphs.append(self._graph)
        for generator in generators:
            self._graph.register_generator_state(generator)
        # thread_local: other threads go on using the GPU meanwhile. The outer context puts the
        # caller's stream back, which a capture that fails does not.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"),
        ):
            self._outputs = function(self._inputs)

    def __call__(self, stacked: Tensors) -> list[Tensors]:
        """The results for each of the stacked inputs."""
        results = []
        for inputs in unstacked(stacked):
            for name, column in inputs.items():
                self._inputs[name].copy_(column)
            self._graph.replay()
            results.append(_copied(self._outputs))
        return results


class Capturer(Backend):
    """Its graphs have the priority of the thread that makes it."""

    def __init__(self, device: torch.device, emit: Callable[[Event], None]) -> None:
        self._emit = emit
        self.stream = capture_stream(device, torch.cuda.current_stream().priority)

    def is_due(self, calls: int, seconds: float) -> bool:
        return calls >= _EAGER_CALLS

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Run on the stream that will capture, so that libraries set up their workspaces for it."""
        current = torch.cuda.current_stream()
        with _capture_streams:
            self.stream.wait_stream(current)
            with torch.cuda.stream(self.stream):
                yield
            current.wait_stream(self.stream)

    def compile(self, step: TracedStep) -> Iterator[Graph]:
        with _capture_streams:
            _capturers.add(self)
            try:
                graph = Graph(step.function, step.example, self.stream, step.generators)
            except RuntimeError:
                # The generators stay unusable until a capture has ended well.
                Graph(_copied, step.example, self.stream, step.generators)
                raise
        yield graph

    def report(self, problem: object) -> None:
        if problem is not None:
            message = f"updates run eagerly, since they cannot be captured as a CUDA graph: {problem}"
            self._emit(RunWarning(message=message))

    def close(self) -> None:
        with _capture_streams:
            _capturers.discard(self)
            if not _capturers:
                _graphs.clear()


def _copied(columns: Tensors) -> Tensors:
    return {name: column.clone() for name, column in columns.items()}
