"""An optimiser that keeps non-finite gradients out of the weights, without waiting for the device."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward

from asyncrl.compute.tensors import Tensors

_ADAM: Any = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-5}
_ADAM |= {"weight_decay": 0.0, "amsgrad": False, "maximize": False}
_MOST_STEPS_COUNTED = 1e6
"""Adam's bias correction has long been 1 by then, and a float32 would stop counting."""


class _Group(NamedTuple):
    """The parameters of one dtype that have gradients, and their state."""

    parameters: list[Tensor]
    momenta: list[Tensor]
    variances: list[Tensor]
    steps: list[Tensor]


class Optimizer:
    """Adam with gradient clipping. Use it as one of `torch.optim`, or call `minimize`.

    A step whose gradient is not finite is skipped, on the device, so a step can be part of a CUDA graph.
    torch's kernel is called directly: its class takes a second to import a compiler, and its wrappers cost as
    much as a small net's whole step.
    """

    def __init__(self, parameters: Iterable[Tensor], learning_rate: Tensor, max_grad_norm: float) -> None:
        """`learning_rate` is on the parameters' device, and may be changed in place."""
        self.parameters = list(dict.fromkeys(parameters))
        self.learning_rate, self._one = learning_rate, torch.ones_like(learning_rate)
        self._max_grad_norm = torch.full_like(learning_rate, max_grad_norm)  # dividing by a float is slower
        device = learning_rate.device  # where the parameters may have yet to be moved
        self._momenta = [torch.zeros_like(parameter).to(device) for parameter in self.parameters]
        self._variances = [torch.zeros_like(momentum) for momentum in self._momenta]
        self._counts = learning_rate.new_zeros(len(self.parameters) + 2)
        """The steps of each parameter; and since `skipped_all`, those that were taken and those tried."""
        self._plans: dict[tuple[bool, ...], tuple[list[_Group], Tensor, Tensor]] = {}

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def minimize(self, loss: Tensor) -> Tensor:
        """`zero_grad`, `loss.backward` and `step`."""
        self.zero_grad()
        self.backward(loss)
        return self.step()

    def backward(self, loss: Tensor, only: Iterable[Tensor] = ()) -> None:
        """`loss.backward`, without the checks that the engine repeats: a twentieth of a small eager step."""
        one = self._one.reshape([1] * loss.ndim) if loss.ndim else self._one
        inputs = tuple(tensor for tensor in only if tensor.requires_grad)
        _engine_run_backward(
            (loss,), (one,), False, False, inputs, allow_unreachable=True, accumulate_grad=True
        )

    def step(self) -> Tensor:
        """Move the parameters that have gradients. Return the gradient's norm before clipping."""
        pattern = tuple([parameter.grad is not None for parameter in self.parameters])
        if pattern not in self._plans:
            self._plans[pattern] = self._plan(pattern)
        groups, if_tried, if_taken = self._plans[pattern]
        if not groups:
            return torch.zeros_like(self.learning_rate)
        gradients = [list(map(_gradient_of, group.parameters)) for group in groups]
        norm = norm_of([gradient for group in gradients for gradient in group])
        scale = (norm / self._max_grad_norm).clamp_(min=1)
        is_skipped = (scale - scale).nan_to_num_(1)  # 0 if it is finite, else 1
        self._counts.add_(if_tried)
        for group, of_group in zip(groups, gradients, strict=True):
            state: Any = group.parameters, of_group, group.momenta, group.variances, [], group.steps
            torch._fused_adam_(*state, lr=self.learning_rate, grad_scale=scale, found_inf=is_skipped, **_ADAM)
        self._counts.addcmul_(if_taken, is_skipped, value=-1)
        return norm

    def skipped_all(self) -> bool | None:
        """Whether it has skipped every step since the last call, or None if idle. This waits for a GPU."""
        taken, tried = self._counts.clamp_(max=_MOST_STEPS_COUNTED)[-2:].tolist()
        self._counts[-2:].zero_()
        return not taken if tried else None

    def state_dict(self) -> Tensors:
        """The live tensors."""
        moments = {"momentum": self._momenta, "variance": self._variances}
        named = {f"{name}.{i}": tensor for name, each in moments.items() for i, tensor in enumerate(each)}
        return named | {"steps": self._counts[:-2]}

    def _plan(self, has_gradient: tuple[bool, ...]) -> tuple[list[_Group], Tensor, Tensor]:
        """The groups, and what a step adds to the counts: in all, and only if it is taken."""
        groups: dict[torch.dtype, _Group] = {}
        for index, parameter in enumerate(self.parameters):
            if has_gradient[index]:
                group = groups.setdefault(parameter.dtype, _Group([], [], [], []))
                state = parameter, self._momenta[index], self._variances[index], self._counts[index]
                for tensors, tensor in zip(group, state, strict=True):
                    tensors.append(tensor)
        increments = torch.tensor([[*has_gradient, 1, 1], [*has_gradient, 1, 0]]).to(self._counts)
        return list(groups.values()), increments[0], increments[1]


@torch.no_grad()
def interpolate(tensors: list[Tensor], towards: list[Tensor], share: float) -> None:
    if tensors:
        torch._foreach_lerp_(tensors, towards, share)


def _gradient_of(parameter: Any) -> Tensor:
    """Laid out in memory as the parameter is, which Adam's kernel takes for granted."""
    gradient: Tensor = parameter.grad
    if gradient.is_contiguous() and parameter.is_contiguous():
        return gradient
    return torch.empty_like(parameter).copy_(gradient.to_dense())


def norm_of(tensors: list[Tensor]) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(torch._C._nn.flatten_dense_tensors(tensors))
    return norm if norm.dtype is torch.float32 else norm.float()
