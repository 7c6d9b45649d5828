"""Layers that take nothing from torch's global random state, and run on the quickest kernel for their size.

On AMD processors, only oneDNN's matrix product uses AVX-512, and is then twice as fast. torch reaches it only
through an operator that costs more to call and has no gradient, so it pays only for large layers.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import elu, linear, silu

from asyncrl.config import Model
from asyncrl.errors import ConfigError
from asyncrl.machine import free_bytes

HIDDEN_GAIN = math.sqrt(2)
_COPIES_IN_TRAINING = 12
"""Of each weight: its gradient, Adam's moments, the runners' copies, snapshots and a checkpoint."""
_SURELY_FITS_BYTES = 16 << 20
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_HAS_ONEDNN = _HAS_AVX512 and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_MANY_PRODUCTS = 3_000_000
_MANY_TANHS = 4096
_MINUS_ONE = torch.tensor(-1.0)
_NORM_EPSILON, _NORM_MOMENTUM = 1e-3, 0.01


class Linear(nn.Linear):
    """Holds no values until `initialize` or `load_state_dict` gives it some."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        gain: float = HIDDEN_GAIN,
        activation: str = "none",
        *,
        bias: bool = True,
    ) -> None:
        _check_room(inputs * outputs, copies=1)
        super().__init__(inputs, outputs, bias, dtype=torch.float32)
        self.gain, self.activation = gain, activation

    def forward(self, x: Tensor) -> Tensor:
        return dense(x, self.weight, self.bias, self.activation)

    def reset_parameters(self) -> None:
        pass


class Conv2d(nn.Conv2d):
    gain = HIDDEN_GAIN

    def reset_parameters(self) -> None:
        pass


class BatchNorm(nn.Module):
    """Unlike torch's, it takes a batch of one row, and a trace sees its running statistics change."""

    mean: Tensor
    variance: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size, dtype=torch.float32))
        self.bias = nn.Parameter(torch.zeros(size, dtype=torch.float32))
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float32))
        self.register_buffer("variance", torch.ones(size, dtype=torch.float32))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            scale = self.weight * self.variance.rsqrt()
            return torch.addcmul(self.bias - self.mean * scale, x, scale)
        x, mean, inverse_std = torch.native_batch_norm(
            x, self.weight, self.bias, None, None, training=True, momentum=0, eps=_NORM_EPSILON
        )
        for running, new in (self.mean, mean.detach()), (self.variance, inverse_std.detach() ** -2):
            running.lerp_(new.where(new.isfinite(), running), _NORM_MOMENTUM)
        return x


class NormalizedLayer(nn.Module):
    def __init__(self, inputs: int, outputs: int, activation: str, normalization: str) -> None:
        super().__init__()
        is_batch = normalization == "batch"
        self.linear = Linear(inputs, outputs, bias=not is_batch)
        self.norm = BatchNorm(outputs) if is_batch else nn.LayerNorm(outputs, dtype=torch.float32)
        self._activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return _ACTIVATIONS[self._activation](self.norm(self.linear(x)))

    @torch.no_grad()
    def normalize_weights(self) -> None:
        """Give each unit's weights a norm of 1. As they grew, Adam's steps would turn them ever less."""
        self.linear.weight.div_(self.linear.weight.norm(dim=1, keepdim=True).clamp(min=1e-12))


class Mlp(nn.Module):
    def __init__(self, inputs: int, outputs: int, model: Model, output_gain: float):
        """`model` must be resolved."""
        super().__init__()
        assert model.hidden is not None and model.activation is not None
        widths = [inputs, *model.hidden]
        self.hidden = nn.ModuleList(
            Linear(a, b, activation=model.activation)
            if model.normalization in (None, "none")
            else NormalizedLayer(a, b, model.activation, model.normalization)
            for a, b in pairwise(widths)
        )
        self.output = Linear(widths[-1], outputs, output_gain)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.hidden:
            x = layer(x)
        outputs: Tensor = self.output(x)
        return outputs

    @torch.no_grad()
    def scale_outputs(self, factor: float) -> None:
        for parameter in self.output.parameters():
            parameter.mul_(factor)


def initialize(network: nn.Module, seed: int) -> None:
    """Give every layer of ours orthogonal weights, and most of them zero biases."""
    generator = torch.Generator().manual_seed(seed)
    for layer in network.modules():
        if isinstance(layer, Linear | Conv2d):
            nn.init.orthogonal_(layer.weight, layer.gain, generator)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    for layer in normalized_layers(network):
        layer.normalize_weights()
        if layer.linear.bias is not None:  # with zeros, layer norm would hide how large an input is
            nn.init.uniform_(layer.linear.bias, -1, 1, generator)


def normalized_layers(network: nn.Module) -> list[NormalizedLayer]:
    return [module for module in network.modules() if isinstance(module, NormalizedLayer)]


def check_room_to_train(parameters: int) -> None:
    """Raises `ConfigError` if there is too little memory."""
    _check_room(parameters, _COPIES_IN_TRAINING)


def _check_room(parameters: int, copies: int) -> None:
    needed = 4 * parameters * copies
    if needed > _SURELY_FITS_BYTES and needed > (free := free_bytes()):
        raise ConfigError(
            f"a model of {parameters:,} parameters needs {needed / 1e9:,.1f} GB or more, and "
            f"{free / 1e9:,.1f} GB of memory is free: make model.hidden or the observations smaller"
        )


def dense(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str = "none") -> Tensor:
    """`activation(x @ weight.T + bias)`."""
    if not (_HAS_ONEDNN and _suits_onednn(x, weight)):
        return _ACTIVATIONS[activation](linear(x, weight, bias))
    x = x.contiguous()  # its transpose becomes a weight in `backward`, and a strided one is 100 times slower
    if activation not in ("none", "tanh", "relu"):
        return _ACTIVATIONS[activation](dense(x, weight, bias))
    if torch.is_grad_enabled() and (weight.requires_grad or x.requires_grad):
        return cast(Tensor, cast(Any, _Fused).apply(x, weight, bias, activation))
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
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
        outputs = _onednn(x, weight, bias, activation)
        context.save_for_backward(x, weight, outputs)
        context.activation = activation
        return outputs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, outputs = context.saved_tensors
        for_x, for_weight, *for_bias = (_is_wanted(node) for node, _ in context.next_functions)
        product: Any = linear if torch.is_grad_enabled() else _onednn  # as for a gradient penalty
        if context.activation == "tanh":
            gradient = torch.ops.aten.tanh_backward.default(gradient, outputs)
        elif context.activation == "relu":
            gradient = torch.ops.aten.threshold_backward.default(gradient, outputs, 0)
        of_x = product(gradient, weight.T) if for_x else None
        of_weight = product(gradient.T, x.T) if for_weight else None
        return of_x, of_weight, gradient.sum(0) if any(for_bias) else None, None


def _is_wanted(node: Any) -> bool:
    """`needs_input_grad` would not know that a `backward` is for some inputs only."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # it is a leaf that `autograd.grad` asks for
        return True


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    if torch.compiler.is_exporting() or x.ndim != 2 or x.shape[0] * weight.numel() < _MANY_PRODUCTS:
        return False
    return x.is_cpu and x.dtype is torch.float32 and not torch._C._are_functorch_transforms_active()


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, activation, [], "")
    return outputs
