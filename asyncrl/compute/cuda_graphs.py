"""CUDA graphs, which replace hundreds of kernel launches with one."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from asyncrl.compute.tensors import Tensors, unstacked
from asyncrl.events import Event, RunWarning

Function = Callable[[Tensors], Tensors]

_EAGER_CALLS = 2
_one_capture_at_a_time = threading.Lock()


class Graph:
    """A function of inputs of one shape. It replays no Python, and must not wait for the device."""

    def __init__(
        self,
        function: Function,
        example: Tensors,
        stream: torch.cuda.Stream,
        generators: list[torch.Generator],
    ) -> None:
        """The function must have run on `stream`, so that libraries have set up their workspaces for it."""
        self.inputs = {name: column.clone() for name, column in example.items()}
        self._graph = torch.cuda.CUDAGraph()
        for generator in generators:
            self._graph.register_generator_state(generator)
        # thread_local: other threads go on using the GPU meanwhile. The outer context puts the
        # caller's stream back, which a capture that fails does not.
        with (
            _one_capture_at_a_time,
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"),
        ):
            self._outputs = function(self.inputs)

    def replay(self) -> Tensors:
        """On what `inputs` now hold. The next replay overwrites the result."""
        self._graph.replay()
        return self._outputs

    def __call__(self, stacked: Tensors) -> list[Tensors]:
        """The results for each of the stacked inputs."""
        results = []
        for inputs in unstacked(stacked):
            for name, column in inputs.items():
                self.inputs[name].copy_(column)
            results.append({name: output.clone() for name, output in self.replay().items()})
        return results


class Capturer:
    """Captures an algorithm's gradient steps."""

    def __init__(self, device: torch.device, emit: Callable[[Event], None]) -> None:
        self._emit = emit
        self.stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def is_due(self, calls: int, seconds: float) -> bool:
        return calls >= _EAGER_CALLS

    @contextmanager
    def eagerly(self) -> Iterator[None]:
        """On the stream that will capture."""
        current = torch.cuda.current_stream()
        self.stream.wait_stream(current)
        with torch.cuda.stream(self.stream):
            yield
        current.wait_stream(self.stream)

    def report_success(self) -> None:
        pass

    def report_failure(self, cause: object) -> None:
        self._emit(
            RunWarning(message=f"updates run eagerly, since they cannot be captured as a CUDA graph: {cause}")
        )
