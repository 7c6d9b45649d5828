"""Choosing a device, and getting data to it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from asyncrl.errors import ConfigError


def choose_device(name: str) -> torch.device:
    """Raises `ConfigError` for a GPU that is not there."""
    gpus = 0 if name == "cpu" else torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name in ("auto", "cpu"):
        return torch.device("cuda", 0) if gpus else torch.device("cpu")
    index = torch.device(name).index or 0
    if index >= gpus:
        raise ConfigError(f'device = "{name}", but torch finds {gpus} CUDA devices: use "auto" or "cpu"')
    return torch.device("cuda", index)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to a GPU through pinned memory, without waiting. On the CPU, this is the tensor itself."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def repeatable(device: torch.device, wanted: bool) -> AbstractContextManager[Any]:
    """Keep cuDNN to the convolutions that give the same bits each time."""
    if wanted and device.type == "cuda":
        return torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True)
    return nullcontext()
