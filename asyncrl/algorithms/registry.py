"""The modules and optimisers of an algorithm: the one list behind its device, modes, checks and saving."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic, Self, TypeVar

import msgspec
import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from asyncrl.compute.optimizer import GradientGuard, Optimizer, interpolate
from asyncrl.compute.tensors import Tensors
from asyncrl.episodes.chunks import Columns

M = TypeVar("M", bound=nn.Module)

_FLAT_NAMES = {
    "optimizer": "",
    "critic_optimizer": "critics.",
    "temperature_optimizer": "temperature.",
    "critics": "critics",
    "target": "target",
    "log_temperature": "temperature",
}
"""Checkpoint format 1 has one vector for each module and each of Adam's moments, under these names."""


class Target(nn.Module, Generic[M]):
    """A copy of a network that has no gradients, stays in eval mode, and changes only in `follow`."""

    def __init__(self, original: M) -> None:
        super().__init__()
        self.network = copy.deepcopy(original).requires_grad_(False).eval()
        self._weights: list[list[Tensor]] = [list(net.parameters()) for net in (self.network, original)]
        pairs = zip(self.network.modules(), original.modules(), strict=True)
        self._buffers_followed = [
            (ours, theirs, name) for ours, theirs in pairs for name, _ in ours.named_buffers(recurse=False)
        ]

    def forward(self, *inputs: Any) -> Any:
        return self.network(*inputs)

    def train(self, mode: bool = True) -> Self:
        return self

    def follow(self, share: float = 1.0) -> None:
        """Move this share of the way to the original. Buffers, such as batch norm's, are copied whole."""
        ours, theirs = self._weights
        interpolate(ours, theirs, share)
        for copied, original, name in self._buffers_followed:
            getattr(copied, name).copy_(getattr(original, name).detach())


class Registry:
    def __init__(self, network: nn.Module, device: torch.device) -> None:
        """`network` is the policy's, which is saved with the policy."""
        self._network, self._device = network, device
        self._parts: dict[str, Any] = {}
        self._guards: dict[str, Optimizer | GradientGuard] = {}

    def add(self, name: str, part: object) -> None:
        """Register a module, a parameter, an optimiser or its scheduler; or those in a list or a dict."""
        if self._parts.get(name) is part:
            return
        if isinstance(part, list | tuple | dict):
            for key, item in part.items() if isinstance(part, dict) else enumerate(part):
                self.add(f"{name}.{key}", item)
            return
        if isinstance(part, nn.Module):
            part.to(self._device)
        elif isinstance(part, nn.Parameter) or (
            isinstance(part, Tensor) and part.requires_grad and part.is_leaf
        ):
            part.data = part.data.to(self._device)
        elif isinstance(part, Optimizer):
            self._guards[name] = part
        elif isinstance(part, torch.optim.Optimizer):
            self._guards[name] = GradientGuard(part, self._device)
        elif not isinstance(part, LRScheduler):
            return
        self._parts[name] = part

    @property
    def modules(self) -> list[nn.Module]:
        return [self._network, *(part for part in self._parts.values() if isinstance(part, nn.Module))]

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        """No dropout, and no learning by batch norm. Afterwards each submodule has its own mode again."""
        training = [part for module in self.modules for part in module.modules() if part.training]
        for module in self.modules:
            module.eval()
        try:
            yield
        finally:
            for module in training:
                module.training = True

    def has_stalled(self) -> bool:
        """Whether an optimiser has had only non-finite gradients since the last call."""
        skipped = [guard.skipped_all() for guard in self._guards.values()]
        return any(skipped)

    def state(self) -> Tensors:
        """The tensors of all the parts, which are the live ones but for `torch.optim`'s."""
        state: Tensors = {}
        for name, part in self._parts.items():
            if isinstance(part, Tensor):
                state[name] = part
            elif isinstance(part, torch.optim.Optimizer):
                for index, values in part.state_dict()["state"].items():
                    tensors = {key: torch.as_tensor(v) for key, v in values.items() if v is not None}
                    state |= {f"{name}.{index}.{key}": tensor for key, tensor in tensors.items()}
            elif isinstance(part, LRScheduler):
                encoded = msgspec.msgpack.encode(part.state_dict(), enc_hook=float)
                state[name] = torch.frombuffer(bytearray(encoded), dtype=torch.uint8)
            else:
                state |= {f"{name}.{key}": tensor for key, tensor in part.state_dict().items()}
        return state

    def restore_torch_optimizers(self, stored: Columns) -> None:
        """These and their schedulers have no tensors to copy into."""
        for name, part in self._parts.items():
            if isinstance(part, torch.optim.Optimizer):
                state: dict[int, Tensors] = {}
                for path in (path for path in stored if path.startswith(f"{name}.")):
                    index, key = path.removeprefix(f"{name}.").split(".", 1)
                    state.setdefault(int(index), {})[key] = torch.tensor(stored[path])
                part.load_state_dict(part.state_dict() | {"state": state})
            elif isinstance(part, LRScheduler) and name in stored:
                part.load_state_dict(msgspec.msgpack.decode(stored[name].tobytes()))
                for group, rate in zip(part.optimizer.param_groups, part.get_last_lr(), strict=True):
                    group["lr"] = rate

    def from_format_1(self, stored: Columns) -> Columns:
        """The same state under today's names. Buffers, which that format lacks, are left out."""
        state = stored.copy()
        for name, old in _FLAT_NAMES.items():
            part = self._parts.get(name)
            if isinstance(part, Optimizer) and f"{old}steps" in stored:
                state[f"{name}.steps"] = np.full(len(part.parameters), stored[f"{old}steps"])
                for moment in ("momentum", "variance"):
                    like = {f"{name}.{moment}.{i}": p for i, p in enumerate(part.parameters)}
                    state |= _unflatten(stored[old + moment], like)
            elif isinstance(part, nn.Module) and old in stored:
                state |= _unflatten(stored[old], dict(part.named_parameters(name)))
            elif isinstance(part, Tensor) and old in stored:
                state |= _unflatten(stored[old], {name: part})
        return state


def _unflatten(flat: Any, like: Tensors) -> Columns:
    stops = np.cumsum([tensor.numel() for tensor in like.values()])
    if flat.size != stops[-1]:
        return {}
    pieces = np.split(flat.ravel(), stops[:-1])
    return {name: piece.reshape(like[name].shape) for name, piece in zip(like, pieces, strict=True)}
