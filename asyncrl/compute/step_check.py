"""Checking a compiled step against the eager one, before it takes over."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from asyncrl.compute.backend import Compiled, Function
from asyncrl.compute.tensors import Tensors
from asyncrl.compute.tracing import Trace, trace


def checked_step(
    step: Function,
    minibatch: Tensors,
    traced: Trace,
    compiled: Compiled,
    generators: Sequence[torch.Generator],
) -> tuple[Tensors, object]:
    """Take the step eagerly. Return its metrics, and what is wrong with the compiled one, if anything.

    Two compiled steps in one call must end where the eager step and one compiled step do.
    """
    state = [tensor.detach() for tensor in traced.state]
    generators = [*generators, *torch.cuda.default_generators] if traced.is_random else []

    def attempt(steps: int) -> tuple[Tensors, list[Tensor]] | RuntimeError:
        with _undone(state, generators):
            try:
                results = compiled(
                    {name: torch.stack([column] * steps) for name, column in minibatch.items()}
                )
            except RuntimeError as error:
                return error
            return results[0], _copies(state)

    before, twice = _copies(state), attempt(2)
    metrics, again = trace(step, minibatch)
    if isinstance(twice, RuntimeError):
        return metrics, twice
    if isinstance(again, Exception) or not traced.repeats(again):
        return (
            metrics,
            "the step changes from call to call: keep its state in tensors, and change them in place",
        )
    if isinstance(once := attempt(1), RuntimeError):
        return metrics, once
    agrees = _same_metrics(twice[0], metrics) and all(map(_moved_alike, before, twice[1], once[1]))
    return metrics, None if agrees else "the first compiled step differed from the eager one"


@contextmanager
def _undone(state: list[Tensor], generators: Sequence[torch.Generator]) -> Iterator[None]:
    before, seeds = _copies(state), [generator.get_state() for generator in generators]
    yield
    for tensor, old in zip(state, before, strict=True):
        tensor.copy_(old)
    for generator, seed in zip(generators, seeds, strict=True):
        generator.set_state(seed)


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.clone() for tensor in tensors]


def _same_metrics(compiled: Tensors, eager: Tensors) -> bool:
    return compiled.keys() == eager.keys() and all(
        torch.allclose(compiled[name].double(), value.double(), rtol=1e-2, atol=1e-3, equal_nan=True)
        for name, value in eager.items()
    )


def _moved_alike(before: Tensor, compiled: Tensor, eager: Tensor) -> bool:
    """Rounding may put a row on the other side of a ReLU or a clip, so whole changes are compared."""
    before, compiled, eager = (tensor.double().nan_to_num() for tensor in (before, compiled, eager))
    error, change, size = map(torch.linalg.vector_norm, (compiled - eager, eager - before, before))
    return bool(error <= 0.05 * change + 1e-5 * size + 1e-7)
