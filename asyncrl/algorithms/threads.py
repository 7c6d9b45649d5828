"""Sharing out torch's threads."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch


def claim_thread(device: torch.device, threads: int) -> None:
    """Give the calling thread its own share of the cores, and its own CUDA stream."""
    torch.get_num_threads()  # a thread's first call applies the process's setting, over any made before it
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # for this thread alone: Adam's moments fade to them, and they are slow
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream(device))  # type: ignore[no-untyped-call]


@dataclass
class _Loan:
    """The process's own number of torch threads, and the runs that have borrowed it, by thread."""

    threads: int = 1
    borrowers: list[int] = field(default_factory=list)
    lock: threading.Lock = field(default_factory=threading.Lock)


_loan = _Loan()


@contextmanager
def single_threaded() -> Iterator[None]:
    """Keep torch to one thread on the event loop, and put the setting back once its last run is over.

    Beside busy env hosts, a second thread halves the speed of a small net.
    """
    with _loan.lock:
        threads = torch.get_num_threads()
        if not _loan.borrowers:
            _loan.threads = threads
        _loan.borrowers.append(threading.get_ident())
        torch.set_num_threads(1)
    try:
        yield
    finally:
        with _loan.lock:
            _loan.borrowers.remove(threading.get_ident())
            if threading.get_ident() not in _loan.borrowers:
                torch.set_num_threads(_loan.threads)
