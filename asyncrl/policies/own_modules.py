"""Users' own torch modules, as parts of a policy."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.config.imports import build
from asyncrl.envs.spaces import ChoiceLeaf, Space
from asyncrl.errors import ConfigError
from asyncrl.policies.layers import Tensors

_one_at_a_time = threading.Lock()
_EXAMPLE_ROWS = 2


class OwnModule(nn.Module):
    """Gives the module a batch that is nested like the space: floats for a Box, and integers for the rest."""

    def __init__(self, setting: str, part: Any, space: Space, seed: int, *arguments: Any) -> None:
        super().__init__()
        self._space = space
        # Its layers draw on torch's global random state, which is put back as it was.
        with _one_at_a_time, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            module = build(setting, part, nn.Module, {}, space.to_gymnasium(), *arguments)
            self.module = copy.deepcopy(module) if module is part else module
            self._trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
            try:
                with torch.no_grad():
                    self.example = self.eval().call(example_columns(space))
            except Exception as error:
                problem = " ".join(f"{type(error).__name__}: {error}".split())
                raise ConfigError(
                    f"{setting} fails on a batch of {_EXAMPLE_ROWS} observations: {problem}"
                ) from error

    def freeze_as_built(self) -> None:
        self.requires_grad_(False)
        for parameter in self._trainable:
            parameter.requires_grad_()

    def call(self, inputs: Tensors) -> Any:
        columns = {
            leaf.name: inputs[leaf.name].long() if isinstance(leaf, ChoiceLeaf) else inputs[leaf.name].float()
            for leaf in self._space.leaves
        }
        return self.module(self._space.nest(columns))


class OwnEncoder(OwnModule):
    def __init__(self, part: Any, space: Space, seed: int) -> None:
        super().__init__("model.encoder", part, space, seed)
        self.size = width_of(self.example, "model.encoder must return features")

    def forward(self, inputs: Tensors) -> Tensor:
        features: Tensor = self.call(inputs)
        return features


def own_modules(network: nn.Module) -> list[OwnModule]:
    return [module for module in network.modules() if isinstance(module, OwnModule)]


@contextmanager
def as_when_acting(modules: list[OwnModule]) -> Iterator[None]:
    """With no dropout, and no learning by batch norm."""
    for module in modules:
        module.eval()
    try:
        yield
    finally:
        for module in modules:
            module.train()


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
        row = (
            torch.tensor(leaf.starts).reshape(leaf.shape)
            if isinstance(leaf, ChoiceLeaf)
            else torch.ones(leaf.shape)
        )
        columns[leaf.name] = torch.stack([row] * _EXAMPLE_ROWS).to(getattr(torch, leaf.dtype))
    return columns
