"""Columns as tensors, and their way to and from a device."""

import torch
from torch import Tensor, nn

from asyncrl.episodes.chunks import Columns

Tensors = dict[str, Tensor]
"""Columns as tensors, by name, with the batch first."""


def to_tensors(columns: Columns) -> Tensors:
    return {name: torch.from_numpy(column) for name, column in columns.items()}


def to_arrays(columns: Tensors) -> Columns:
    return {name: column.numpy() for name, column in columns.items()}


def unstacked(columns: Tensors) -> list[Tensors]:
    """Views of each index along the first axis."""
    return [
        dict(zip(columns, part, strict=True))
        for part in zip(*map(torch.unbind, columns.values()), strict=True)
    ]


def copy_out(tensors: Tensors) -> Columns:
    """Copies on the CPU. NumPy has no bfloat16, so that is widened."""
    widened = {torch.bfloat16: torch.float32}
    on_cpu = {name: t.detach().to("cpu", widened.get(t.dtype), copy=True) for name, t in tensors.items()}
    return to_arrays(on_cpu)


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """In memory that `device` can read by itself. That is the tensor, if it is there already."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to a GPU through pinned memory, without waiting. On the CPU, this is the tensor itself."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def cache_attributes(root: nn.Module) -> None:
    """For a module whose parts are never moved or replaced: make them plain attributes.

    `nn.Module` finds them by way of a failed lookup, which is a third of the cost of acting with a small net.
    """
    for module in root.modules():
        if type(module).__module__.startswith("asyncrl."):
            vars(module).update({**module._parameters, **module._buffers, **module._modules})
