"""What an `Executor` asks of a `Compiler` on a CPU, and of a `Capturer` on a GPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from asyncrl.compute.tensors import Tensors
from asyncrl.compute.tracing import Trace

Function = Callable[[Tensors], Tensors]
Compiled = Callable[[Tensors], list[Tensors]]
"""Takes a step on each of the stacked minibatches, and returns their metrics."""


@dataclass
class TracedStep:
    function: Function
    example: Tensors
    trace: Trace
    generators: list[torch.Generator]
    is_parallel: bool


class Backend(ABC):
    @abstractmethod
    def is_due(self, calls: int, seconds: float) -> bool:
        """Whether to trace a step that has run eagerly for so long."""

    @abstractmethod
    def compile(self, step: TracedStep) -> Iterator[Compiled | None]:
        """None for as long as it is not ready. Raises if it never will be."""

    @abstractmethod
    def report(self, problem: object) -> None:
        """Tell the user why a step stays eager; or with None, that a compiled one has passed its check."""

    @abstractmethod
    def close(self) -> None: ...

    def warming_up(self) -> AbstractContextManager[None]:
        """Around the eager step that is traced."""
        return nullcontext()

    def note_eager_step(self, seconds: float) -> None:  # noqa: B027
        """Of any shape, and any policy."""
