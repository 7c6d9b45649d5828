"""A user's optimisers and schedulers from `torch.optim`, watched and saved as our `Optimizer` is."""

from typing import Any

import msgspec
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from asyncrl.compute.devices import is_capturing
from asyncrl.compute.optimizer import norm_of
from asyncrl.compute.tensors import Tensors
from asyncrl.compute.tracing import is_tracing
from asyncrl.episodes.chunks import Columns


class TorchOptimizer:
    """Has it skip a gradient that is not finite. In a CUDA graph, which cannot branch, that is zeroed."""

    def __init__(self, optimizer: torch.optim.Optimizer, device: torch.device) -> None:
        self.optimizer = optimizer
        self._first_rates = self._plain_rates()
        self._taken, self._tried = torch.zeros(2, dtype=torch.int64, device=device)
        optimizer.register_step_pre_hook(self._before_step)

    def skipped_all(self) -> bool | None:
        """As `Optimizer.skipped_all`."""
        skipped = not self._taken if self._tried else None
        self._taken.zero_()
        self._tried.zero_()
        return skipped

    def state_dict(self) -> Tensors:
        state = {"rates": _encoded([self._first_rates, self._plain_rates()])}
        for index, values in self.optimizer.state_dict()["state"].items():
            if all(isinstance(value, Tensor | int | float) for value in values.values()):  # all but LBFGS
                state |= {f"{index}/{key}": torch.as_tensor(value) for key, value in values.items()}
        return state

    def restore(self, stored: Columns) -> None:
        if "rates" not in stored:
            return
        state: dict[int, Tensors] = {}
        for index, key in (path.split("/", 1) for path in stored if path.split("/")[0].isdecimal()):
            state.setdefault(int(index), {})[key] = torch.tensor(stored[f"{index}/{key}"])
        groups = self.optimizer.param_groups
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        self.optimizer.param_groups = groups  # not copies, whose rates would no longer follow a schedule
        first_rates, rates = msgspec.msgpack.decode(stored["rates"].data)
        if first_rates == self._first_rates:  # or else the user has asked for other ones
            for index, rate in rates.items():
                groups[index]["lr"] = rate

    def _plain_rates(self) -> dict[int, float]:
        rates = (group.get("lr") for group in self.optimizer.param_groups)
        return {index: float(rate) for index, rate in enumerate(rates) if isinstance(rate, int | float)}

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        found = (p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None)
        if gradients := [gradient._values() if gradient.is_sparse else gradient for gradient in found]:
            is_finite = norm_of(gradients).isfinite()
            self._taken += is_finite
            self._tried += 1
            if is_capturing(is_finite.device) or (is_finite.is_cuda and is_tracing()):
                for gradient in gradients:
                    gradient.masked_fill_(~is_finite, 0)
            elif not is_finite:
                optimizer.zero_grad()


class TorchScheduler:
    def __init__(self, scheduler: LRScheduler) -> None:
        self._scheduler = scheduler

    def state_dict(self) -> Tensors:
        """Without the base rates, so that a resumed run can be given other ones."""
        return {
            "progress": _encoded({k: v for k, v in self._scheduler.state_dict().items() if k != "base_lrs"})
        }

    def restore(self, stored: Columns) -> None:
        if "progress" in stored:
            self._scheduler.load_state_dict(msgspec.msgpack.decode(stored["progress"].data))


def _encoded(value: object) -> Tensor:
    return torch.frombuffer(bytearray(msgspec.msgpack.encode(value, enc_hook=float)), dtype=torch.uint8)
