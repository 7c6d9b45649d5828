"""A dense layer, on whichever of torch's CPU kernels is quicker for its size.

On AMD processors, oneDNN's matrix product is twice as fast as the default. torch reaches it only through an
operator that costs more to call and has no gradient, so it pays only for large layers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import elu, linear, silu

_HAS_ONEDNN = (
    hasattr(torch.ops.mkldnn, "_linear_pointwise") and "AVX" in torch.backends.cpu.get_cpu_capability()
)
_MANY_PRODUCTS = 3_000_000
_MANY_TANHS = 4096
_MINUS_ONE = torch.tensor(-1.0)


def dense(x: Tensor, weight: Tensor, bias: Tensor, activation: str = "none") -> Tensor:
    """`activation(x @ weight.T + bias)`, for `x` of shape (B, inputs)."""
    if not _suits_onednn(x, weight):
        return _ACTIVATIONS[activation](linear(x, weight, bias))
    x = x.contiguous()  # its transpose becomes a weight in `backward`, and a strided one is 100 times slower
    if activation not in ("none", "tanh", "relu"):
        return _ACTIVATIONS[activation](dense(x, weight, bias))
    if torch.is_grad_enabled() and (weight.requires_grad or x.requires_grad):
        return _Fused.apply(x, weight, bias, activation)  # type: ignore[no-untyped-call,no-any-return]
    return _onednn(x, weight, bias, activation)


def _tanh(x: Tensor) -> Tensor:
    """In place. A large batch on a CPU goes by way of sigmoid, which can be ten times faster there."""
    if x.is_cpu and not torch.compiler.is_exporting() and x.numel() >= _MANY_TANHS:
        return torch.add(_MINUS_ONE, x.add_(x).sigmoid_(), alpha=2)
    return x.tanh_()


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "tanh": _tanh,
    "relu": torch.relu_,
    "elu": elu,
    "silu": silu,
}


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor, activation: str) -> Tensor:
        outputs = _onednn(x, weight, bias, activation)
        context.save_for_backward(x, weight, outputs)
        context.activation = activation
        return outputs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, outputs), (for_x, for_weight, for_bias, _) = (
            context.saved_tensors,
            context.needs_input_grad,
        )
        if context.activation == "tanh":
            gradient = torch.ops.aten.tanh_backward.default(gradient, outputs)
        elif context.activation == "relu":
            gradient = torch.ops.aten.threshold_backward.default(gradient, outputs, 0)
        return (
            _onednn(gradient, weight.T) if for_x else None,
            _onednn(gradient.T, x.T) if for_weight else None,
            gradient.sum(0) if for_bias else None,
            None,
        )


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    is_eager_cpu = _HAS_ONEDNN and x.is_cpu and x.dtype is torch.float32 and not torch.compiler.is_exporting()
    return is_eager_cpu and x.shape[0] * weight.numel() >= _MANY_PRODUCTS


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, activation, [], "")
    return outputs
