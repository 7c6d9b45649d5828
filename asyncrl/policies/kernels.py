"""A dense layer, on whichever of torch's CPU kernels is quicker for its size.

On AMD processors, oneDNN's matrix product is twice as fast as the default, and its tanh ten times. torch
reaches it only through an operator that has no gradient, and that costs more to call.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import elu, linear, silu

_HAS_ONEDNN = (
    hasattr(torch.ops.mkldnn, "_linear_pointwise") and "AVX" in torch.backends.cpu.get_cpu_capability()
)
_MANY_PRODUCTS = 1_500_000
_MANY_TANHS = 2048
_ACTIVATIONS: dict[str, Any] = {
    "none": lambda x: x,
    "tanh": torch.tanh_,
    "relu": torch.relu_,
    "elu": elu,
    "silu": silu,
}
_FUSED = ("none", "tanh", "relu")


def dense(x: Tensor, weight: Tensor, bias: Tensor, activation: str = "none") -> Tensor:
    """`activation(x @ weight.T + bias)`, for `x` of shape (B, inputs)."""
    outputs: Tensor
    if not _suits_onednn(x, weight, activation):
        outputs = _ACTIVATIONS[activation](linear(x, weight, bias))
    elif activation not in _FUSED:
        outputs = _ACTIVATIONS[activation](dense(x, weight, bias))
    elif torch.is_grad_enabled() and (weight.requires_grad or x.requires_grad):
        outputs = _Fused.apply(x, weight, bias, activation)  # type: ignore[no-untyped-call]
    else:
        outputs = _onednn(x, weight, bias, activation)
    return outputs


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
        is_large = len(x) * weight.numel() >= _MANY_PRODUCTS
        return (
            (_onednn(gradient, weight.T) if is_large else gradient @ weight) if for_x else None,
            (_onednn(gradient.T, x.T) if is_large else gradient.T @ x) if for_weight else None,
            gradient.sum(0) if for_bias else None,
            None,
        )


def _suits_onednn(x: Tensor, weight: Tensor, activation: str) -> bool:
    if not (_HAS_ONEDNN and x.is_cpu) or torch.compiler.is_exporting() or x.dtype is not torch.float32:
        return False
    units = x.shape[0] * weight.shape[0]
    return units * weight.shape[1] >= _MANY_PRODUCTS or (activation == "tanh" and units >= _MANY_TANHS)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, activation, [], "")
    return outputs
