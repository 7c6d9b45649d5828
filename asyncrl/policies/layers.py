"""Layers that take nothing from torch's global random state, and MLPs made of them."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from asyncrl.compute.kernels import dense
from asyncrl.config import Model
from asyncrl.errors import ConfigError
from asyncrl.machine import free_bytes

HIDDEN_GAIN = math.sqrt(2)
_COPIES_IN_TRAINING = 12
"""Of each weight: its gradient, Adam's moments, the runners' copies, snapshots and a checkpoint."""
_SURELY_FITS_BYTES = 16 << 20


class Linear(nn.Linear):
    """Holds no values until `initialize` or `load_state_dict` gives it some."""

    def __init__(
        self, inputs: int, outputs: int, gain: float = HIDDEN_GAIN, activation: str = "none"
    ) -> None:
        _check_room(inputs * outputs, copies=1)
        super().__init__(inputs, outputs, dtype=torch.float32)
        self.gain, self.activation = gain, activation

    def forward(self, x: Tensor) -> Tensor:
        return dense(x, self.weight, self.bias, self.activation)

    def reset_parameters(self) -> None:
        pass


class Conv2d(nn.Conv2d):
    gain = HIDDEN_GAIN

    def reset_parameters(self) -> None:
        pass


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


def initialize(network: nn.Module, seed: int) -> None:
    """Give every layer of ours orthogonal weights and zero biases."""
    generator = torch.Generator().manual_seed(seed)
    for layer in network.modules():
        if isinstance(layer, Linear | Conv2d):
            assert layer.bias is not None
            nn.init.orthogonal_(layer.weight, layer.gain, generator)
            nn.init.zeros_(layer.bias)


class Mlp(nn.Module):
    def __init__(self, inputs: int, outputs: int, model: Model, output_gain: float):
        """`model` must be resolved."""
        super().__init__()
        assert model.hidden is not None and model.activation is not None
        widths = [inputs, *model.hidden]
        self.hidden = nn.ModuleList(Linear(a, b, activation=model.activation) for a, b in pairwise(widths))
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
