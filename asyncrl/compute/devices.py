"""Choosing a device, and sharing torch's process-wide settings with the app around us."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import count

import torch

from asyncrl.errors import ConfigError
from asyncrl.events import Event, Note


@dataclass
class _ThreadSetting:
    """The process's own number of torch threads, and the thread of each run that has changed it."""

    threads: int = 1
    runs: list[int] = field(default_factory=list)
    lock: threading.Lock = field(default_factory=threading.Lock)


_setting = _ThreadSetting()
_global_generator = threading.RLock()


def choose_device(name: str, emit: Callable[[Event], None] = lambda _: None) -> torch.device:
    """Blocks while CUDA starts. Raises `ConfigError` for a named GPU that is absent or unusable."""
    gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name in ("auto", "cpu") and not gpus:
        return torch.device("cpu")
    index = 0 if name == "auto" else torch.device(name).index or 0
    if index >= gpus:
        raise ConfigError(f'device = "{name}", but torch finds {gpus} CUDA devices: use "auto" or "cpu"')
    device = torch.device("cuda", index)
    try:
        torch.ones(1, device=device).item()  # torch also lists the cards that it has no kernels for
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        problem = f"torch cannot use {device} ({cause})"
        if name != "auto":
            raise ConfigError(f'device = "{name}", but {problem}: use "cpu", or another build') from None
        emit(Note(message=f"{problem}, so the CPU is used"))
        return torch.device("cpu")
    return device


def check_device(name: str) -> None:
    """As `choose_device`, but "auto" does not start CUDA, which the run may not need."""
    if name != "auto":
        choose_device(name)


def claim_thread(device: torch.device, *, is_urgent: bool = False) -> None:
    """Give the calling thread one core, and its own CUDA stream. An urgent one's kernels go first."""
    torch.get_num_threads()  # a thread's first call applies the process's setting, over any made before it
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # for this thread alone: Adam's moments decay to them, and they are slow
    if device.type == "cuda":
        torch.cuda.set_device(device)
        priority = -1 if is_urgent else 0
        reserved = capture_stream(device, priority)
        pool = (torch.cuda.Stream(device, priority=priority) for _ in count())  # type: ignore[no-untyped-call]
        torch.cuda.set_stream(next(stream for stream in pool if stream != reserved))


@cache
def capture_stream(device: torch.device, priority: int) -> torch.cuda.Stream:
    """torch hands out a few streams in turn. This one is kept for capturing graphs."""
    return torch.cuda.Stream(device, priority=priority)  # type: ignore[no-untyped-call]


def is_capturing(device: torch.device) -> bool:
    """Whether this thread's work is being recorded in a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@contextmanager
def single_threaded() -> Iterator[None]:
    """Keep torch to one thread on the event loop, and put the setting back once its last run is over.

    Beside busy env hosts, a second thread halves the speed of a small net.
    """
    with _setting.lock:
        threads = torch.get_num_threads()
        if not _setting.runs:
            _setting.threads = threads
        _setting.runs.append(threading.get_ident())
        torch.set_num_threads(1)
    try:
        yield
    finally:
        with _setting.lock:
            _setting.runs.remove(threading.get_ident())
            if threading.get_ident() not in _setting.runs:
                torch.set_num_threads(_setting.threads)


@contextmanager
def repeatable_convolutions() -> Iterator[None]:
    """Keep cuDNN to those that give the same bits each time. `cudnn.flags` would reset its TF32 too."""
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.deterministic
    cudnn.benchmark, cudnn.deterministic = False, True
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.deterministic = before


@contextmanager
def seeded_global_generator(seed: int) -> Iterator[None]:
    """For building users' modules, whose layers take their weights from it. It is put back as it was."""
    with _global_generator, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
