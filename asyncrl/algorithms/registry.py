"""The modules and optimisers of an algorithm: the one list behind its device, modes, checks and saving."""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.compute.optimizer import Optimizer, interpolate
from asyncrl.compute.tensors import Tensors
from asyncrl.compute.torch_optim import TorchOptimizer, TorchScheduler
from asyncrl.episodes.chunks import Columns
from asyncrl.policies.policy import Policy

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
        weights = list(zip(self.network.parameters(), original.parameters(), strict=True))
        self._ours: list[Tensor] = [ours for ours, _ in weights if ours.itemsize >= 4]
        self._theirs: list[Tensor] = [theirs for _, theirs in weights if theirs.itemsize >= 4]
        self._narrow = [(ours, theirs) for ours, theirs in weights if ours.itemsize < 4]
        self.exact = nn.ParameterList(ours.float() for ours, _ in self._narrow).requires_grad_(False)
        """Half-precision weights in float32, since a small step would be rounded away."""
        pairs = zip(self.network.modules(), original.modules(), strict=True)
        self._followed_buffers = [
            (ours, theirs, name) for ours, theirs in pairs for name, _ in ours.named_buffers(recurse=False)
        ]

    def forward(self, *inputs: Any) -> Any:
        return self.network(*inputs)

    def train(self, mode: bool = True) -> Self:
        return self

    def follow(self, share: float = 1.0) -> None:
        """Move this share of the way to the original. Buffers, such as batch norm's, are copied whole."""
        interpolate(self._ours, self._theirs, share)
        for place, (ours, theirs) in enumerate(self._narrow):
            ours.copy_(self.exact[place].lerp_(theirs.detach().float(), share))
        for copied, original, name in self._followed_buffers:
            getattr(copied, name).copy_(getattr(original, name).detach())


class Registry:
    def __init__(self, network: nn.Module, device: torch.device) -> None:
        """`network` is the policy's, which is saved with the policy."""
        self._network, self._device = network, device
        self._parts: dict[str, Any] = {}
        self._assigned: dict[str, object] = {}
        self._stalled_batches: Counter[str] = Counter()

    def add(self, name: str, part: object) -> None:
        """Register a module, a parameter, an optimiser or its scheduler; or those in a list or a dict."""
        if self._assigned.get(name) is part or isinstance(part, Policy):
            return
        match part:
            case list() | tuple() | dict():
                for key, item in part.items() if isinstance(part, dict) else enumerate(part):
                    self.add(f"{name}.{key}", item)
                return
            case nn.Module():
                self._parts[name] = part.to(self._device)
            case nn.Parameter() | Tensor(requires_grad=True, is_leaf=True):
                part.data = part.data.to(self._device)
                self._parts[name] = part
            case Optimizer():
                self._parts[name] = part
            case torch.optim.Optimizer():
                self._parts[name] = TorchOptimizer(part, self._device)
            case torch.optim.lr_scheduler.LRScheduler():
                self._parts[name] = TorchScheduler(part)
            case _:
                return
        self._assigned[name] = part

    def modules(self) -> list[nn.Module]:
        return [self._network, *self._of_type(nn.Module).values()]

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        """No dropout, and no learning by batch norm. Afterwards each submodule has its own mode again."""
        modes = [(part, part.training) for module in self.modules() for part in module.modules()]
        for module in self.modules():
            module.eval()
        try:
            yield
        finally:
            for part, was_training in modes:  # a parent comes before its children
                if part.training != was_training:
                    part.train(was_training)

    def torch_learning_rate(self, default: Tensor) -> Tensor:
        """That of the first of `torch.optim`, if there is one."""
        groups = (part.optimizer.param_groups[0] for part in self._of_type(TorchOptimizer).values())
        return torch.as_tensor(next((group["lr"] for group in groups if "lr" in group), default))

    def count_stalled_batches(self) -> list[int]:
        """After a batch. For each optimiser that it used: the batches in a row with no finite gradient."""
        optimizers = self._of_type(Optimizer | TorchOptimizer)
        used = {name: bad for name, part in optimizers.items() if (bad := part.skipped_all()) is not None}
        for name, is_stalled in used.items():
            self._stalled_batches[name] = self._stalled_batches[name] + 1 if is_stalled else 0
        return [self._stalled_batches[name] for name in used]

    def state(self) -> Tensors:
        """The tensors of all the parts, which are the live ones but for `torch.optim`'s."""
        state = self._of_type(Tensor)
        for name, part in self._parts.items():
            if name not in state:
                state |= {f"{name}.{key}": tensor for key, tensor in part.state_dict().items()}
        return state

    def restore_torch_optimizers(self, stored: Columns) -> None:
        """These and their schedulers have no tensors to copy into."""
        for name, part in self._of_type(TorchOptimizer | TorchScheduler).items():
            own = {key.removeprefix(f"{name}."): v for key, v in stored.items() if key.startswith(f"{name}.")}
            part.restore(own)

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

    def _of_type(self, kind: Any) -> dict[str, Any]:
        return {name: part for name, part in self._parts.items() if isinstance(part, kind)}


def _unflatten(flat: Any, like: Tensors) -> Columns:
    """A vector of another size is a subclass's own, which only has the same name."""
    stops = np.cumsum([tensor.numel() for tensor in like.values()])
    if flat.size != stops[-1]:
        return {}
    pieces = np.split(flat.ravel(), stops[:-1])
    return {name: piece.reshape(like[name].shape) for name, piece in zip(like, pieces, strict=True)}
