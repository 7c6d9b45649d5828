"""Choosing a device, and getting data to it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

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


def claim_thread(device: torch.device, threads: int) -> None:
    """Give the calling thread its own share of the cores, and its own CUDA stream."""
    torch.get_num_threads()  # a thread's first call applies the process's setting, over any made before it
    torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream(device))  # type: ignore[no-untyped-call]


class _Borrowed(threading.local):
    users = 0
    threads = 1


_borrowed = _Borrowed()


@contextmanager
def single_threaded() -> Iterator[None]:
    """Keep torch to one thread on the event loop, and put the setting back once the last run is over.

    Beside busy env hosts, a second thread halves the speed of a small net.
    """
    if not _borrowed.users:
        _borrowed.threads = torch.get_num_threads()
        torch.set_num_threads(1)
    _borrowed.users += 1
    try:
        yield
    finally:
        _borrowed.users -= 1
        if not _borrowed.users:
            torch.set_num_threads(_borrowed.threads)
