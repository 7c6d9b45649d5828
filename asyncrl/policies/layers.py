"""Layers that draw nothing from torch's global random state, and MLPs made of them."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

HIDDEN_GAIN = math.sqrt(2)
_MANY_ELEMENTS = 4096


class Linear(nn.Linear):
    """Holds no values until `initialize` or `load_state_dict` gives it some."""

    def __init__(self, inputs: int, outputs: int, gain: float = HIDDEN_GAIN) -> None:
        super().__init__(inputs, outputs)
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
            nn.init.orthogonal_(layer.weight, layer.gain, generator)  # type: ignore[arg-type]
            nn.init.zeros_(layer.bias)


class Tanh(nn.Module):
    """tanh, by way of sigmoid while training on a CPU, where torch's own can be ten times slower."""

    def forward(self, x: Tensor) -> Tensor:
        if self.training and x.is_cpu and x.numel() >= _MANY_ELEMENTS:
            half = (x + x).sigmoid_()
            return (half + half).sub_(1)
        return x.tanh()


ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "tanh": Tanh,
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "silu": nn.SiLU,
}


def mlp(
    inputs: int, hidden: Sequence[int], outputs: int, activation: str, output_gain: float
) -> nn.Sequential:
    widths = [inputs, *hidden]
    layers = [layer for pair in pairwise(widths) for layer in (Linear(*pair), ACTIVATIONS[activation]())]
    return nn.Sequential(*layers, Linear(widths[-1], outputs, output_gain))
