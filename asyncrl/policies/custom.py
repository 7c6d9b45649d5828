"""Users' own torch modules, as parts of a policy."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.compute.devices import seeded_global_generator
from asyncrl.compute.tensors import Tensors
from asyncrl.config.imports import build
from asyncrl.envs.spaces import DiscreteLeaf, Space
from asyncrl.errors import ConfigError

_EXAMPLE_ROWS = 2


class CustomModule(nn.Module):
    """Gives the module a batch that is nested like the space: floats for a Box, and integers for the rest."""

    def __init__(self, setting: str, part: Any, space: Space, seed: int, *arguments: Any) -> None:
        super().__init__()
        self._space = space
        with seeded_global_generator(seed):
            module = build(setting, part, nn.Module, {}, space.to_gymnasium(), *arguments)
            self.module = copy.deepcopy(module) if module is part else module
            dtypes = {parameter.dtype for parameter in self.parameters() if parameter.is_floating_point()}
            self._dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
            try:
                with torch.no_grad():
                    self.example = self.eval().call(example_columns(space))
            except Exception as error:
                problem = " ".join(f"{type(error).__name__}: {error}".split())
                raise ConfigError(
                    f"{setting} fails on a batch of {_EXAMPLE_ROWS} observations: {problem}"
                ) from error

    def call(self, inputs: Tensors) -> Any:
        columns = {
            leaf.name: inputs[leaf.name].to(torch.int64 if isinstance(leaf, DiscreteLeaf) else self._dtype)
            for leaf in self._space.leaves
        }
        return self.module(self._space.nest(columns))


class CustomEncoder(CustomModule):
    def __init__(self, part: Any, space: Space, seed: int) -> None:
        super().__init__("model.encoder", part, space, seed)
        self.size = width_of(self.example, "model.encoder must return features")

    def forward(self, inputs: Tensors) -> Tensor:
        features: Tensor = self.call(inputs).float()
        return features


def width_of(output: Any, demand: str, expected: int | None = None) -> int:
    shape = tuple(output.shape) if isinstance(output, Tensor) else ()
    if len(shape) != 2 or shape[0] != _EXAMPLE_ROWS or expected not in (None, shape[1]):
        found = f"shape {shape}" if shape else f"a {type(output).__name__}"
        raise ConfigError(f"{demand} of shape (batch, {expected or 'any width'}): a batch of 2 gave {found}")
    return shape[1]


def example_columns(space: Space) -> Tensors:
    """A batch that fits the space. It has 2 rows, since torch.export would take 1 for a constant."""
    columns = {}
    for leaf in space.leaves:
        row = torch.tensor(leaf.starts) if isinstance(leaf, DiscreteLeaf) else torch.ones(leaf.size)
        columns[leaf.name] = torch.stack([row.reshape(leaf.shape)] * _EXAMPLE_ROWS).to(
            getattr(torch, leaf.dtype)
        )
    return columns
