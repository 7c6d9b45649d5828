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
    """`activation(x @ weight.T + bias)`."""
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
        x, weight, outputs = context.saved_tensors
        for_x, for_weight, for_bias = (_is_wanted(node) for node, _ in context.next_functions)
        product: Any = linear if torch.is_grad_enabled() else _onednn  # as for a gradient penalty
        if context.activation == "tanh":
            gradient = torch.ops.aten.tanh_backward.default(gradient, outputs)
        elif context.activation == "relu":
            gradient = torch.ops.aten.threshold_backward.default(gradient, outputs, 0)
        return (
            product(gradient, weight.T) if for_x else None,
            product(gradient.T, x.T) if for_weight else None,
            gradient.sum(0) if for_bias else None,
            None,
        )


def _is_wanted(node: Any) -> bool:
    """`needs_input_grad` would not know that a `backward` is for some inputs only."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # it is a leaf that `autograd.grad` asks for
        return True


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    if torch.compiler.is_exporting() or x.ndim != 2 or x.shape[0] * weight.numel() < _MANY_PRODUCTS:
        return False
    is_plain = x.is_cpu and x.dtype is torch.float32 and not torch._C._are_functorch_transforms_active()
    return _HAS_ONEDNN and is_plain


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, activation, [], "")
    return outputs
