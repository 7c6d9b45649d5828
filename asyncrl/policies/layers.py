"""Layers that draw nothing from torch's global random state, and MLPs made of them."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import elu, silu

from asyncrl.config import Model
from asyncrl.episodes.chunks import Columns

Tensors = dict[str, Tensor]
"""Columns as tensors, by name, with the batch first."""

HIDDEN_GAIN = math.sqrt(2)
_MANY_ELEMENTS = 4096
_MINUS_ONE = torch.tensor(-1.0)


class Linear(nn.Linear):
    """Holds no values until `initialize` or `load_state_dict` gives it some."""

    def __init__(self, inputs: int, outputs: int, gain: float = HIDDEN_GAIN) -> None:
        super().__init__(inputs, outputs, dtype=torch.float32)
        self.gain = gain

    def reset_parameters(self) -> None:
        pass


class Conv2d(nn.Conv2d):
    gain = HIDDEN_GAIN

    def reset_parameters(self) -> None:
        pass


def initialize(network: nn.Module, generator: torch.Generator) -> None:
    """Give every layer orthogonal weights and zero biases."""
    for layer in network.modules():
        if isinstance(layer, Linear | Conv2d):
            assert layer.bias is not None
            nn.init.orthogonal_(layer.weight, layer.gain, generator)
            nn.init.zeros_(layer.bias)


def settle(network: nn.Module) -> None:
    """Make our own modules' parts and tensors plain attributes. They must not be moved or replaced after.

    `nn.Module` finds them by way of a failed lookup, which is half the cost of acting with a small net.
    """
    for module in network.modules():
        if type(module).__module__.startswith("asyncrl."):
            vars(module).update({**module._parameters, **module._buffers, **module._modules})


def to_tensors(columns: Columns) -> Tensors:
    return {name: torch.from_numpy(column) for name, column in columns.items()}


def to_arrays(columns: Tensors) -> Columns:
    return {name: column.numpy() for name, column in columns.items()}


def copy_out(tensors: Tensors) -> Columns:
    return {name: tensor.detach().to("cpu", copy=True).numpy() for name, tensor in tensors.items()}


def tanh(x: Tensor) -> Tensor:
    """In place. A large batch on a CPU goes by way of sigmoid, which can be ten times faster there."""
    if x.is_cpu and not torch.compiler.is_exporting() and x.numel() >= _MANY_ELEMENTS:
        return torch.add(_MINUS_ONE, x.add_(x).sigmoid_(), alpha=2)
    return x.tanh_()


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": tanh,
    "relu": torch.relu_,
    "elu": elu,
    "silu": silu,
}


class Mlp(nn.Module):
    def __init__(self, inputs: int, outputs: int, model: Model, output_gain: float):
        """`model` must be resolved."""
        super().__init__()
        assert model.hidden is not None and model.activation is not None
        widths = [inputs, *model.hidden]
        self.hidden = nn.ModuleList(Linear(*pair) for pair in pairwise(widths))
        self.output = Linear(widths[-1], outputs, output_gain)
        self._activation = ACTIVATIONS[model.activation]

    def forward(self, x: Tensor) -> Tensor:
        # For a small net, calling each layer as a module would cost as much as its arithmetic.
        for layer in self.hidden:
            x = self._activation(layer.forward(x))
        return self.output.forward(x)
