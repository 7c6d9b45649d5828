"""Running env code in a fork that leaves no trace, on the disk or anywhere else.

This keeps a well-meant trial from having side effects. It is no defence against code that means harm.
"""

import builtins
import io
import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

_POLL_S = 0.002
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_OUTWARD_EVENTS = (
    "socket.connect",
    "socket.bind",
    "socket.send",
    "socket.getaddrinfo",
    "subprocess.",
    "sqlite3.connect",
    "shutil.",
    *(f"os.{name}" for name in ("system", "exec", "posix_spawn", "fork", "kill", "mkdir", "rmdir", "remove")),
    *(f"os.{name}" for name in ("rename", "link", "symlink", "truncate", "chmod", "chown", "utime")),
)

Write = Callable[[bytes], object]
Pause = Callable[[float], Awaitable[None]]


async def output_of_fork(
    work: Callable[[Write], None], limit_s: float, pause: Pause, *, own_group: bool = False
) -> bytes:
    """What `work` has written by the time it returns, dies, or is killed for taking over `limit_s`.

    With `own_group`, the forks that it makes are killed with it.
    """
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb", buffering=0) as pipe:
        with os.fdopen(writer, "wb"):
            if not (pid := os.fork()):
                _run_fork(work, writer, limit_s, own_group)
        try:
            os.set_blocking(reader, False)
            output, deadline = b"", time.monotonic() + limit_s
            while (part := pipe.read()) != b"" and time.monotonic() < deadline:
                output += part or b""
                await pause(_POLL_S)
            return output
        finally:
            for kill in (os.kill, os.killpg) if own_group else (os.kill,):
                with suppress(ProcessLookupError, PermissionError):
                    kill(pid, signal.SIGKILL)
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)


def shares_memory() -> bool:
    """Whether a fork's writes might reach another process through memory that is not ours. Linux only."""
    maps = Path("/proc/self/maps")
    shared = (line for line in maps.read_bytes().splitlines() if b" rw-s " in line) if maps.exists() else ()
    return any(b"memfd:asyncrl" not in line and b"io_uring" not in line for line in shared)


def block_side_effects() -> None:
    """From now on, what this process writes to files is dropped, and any other outward act ends it."""
    sys.dont_write_bytecode = True
    open_file, open_descriptor = io.open, os.open

    def harmless_open(file: Any, mode: str = "r", *args: Any, **keywords: Any) -> Any:
        if set(mode) & set("wax+") and not isinstance(file, int):
            file, mode = os.devnull, mode.replace("x", "w")
        return open_file(file, mode, *args, **keywords)

    def harmless_open_descriptor(path: Any, flags: int, *args: Any, **keywords: Any) -> int:
        if flags & _WRITING:
            return open_descriptor(os.devnull, os.O_RDWR)
        return open_descriptor(path, flags, *args, **keywords)

    def watch(event: str, args: tuple[Any, ...]) -> None:
        writes = event == "open" and args[2] & _WRITING and args[0] != os.devnull and type(args[0]) is not int
        if writes or event.startswith(_OUTWARD_EVENTS):
            os._exit(1)

    builtins.open = io.open = harmless_open
    os.open = harmless_open_descriptor
    sys.addaudithook(watch)


def _run_fork(work: Callable[[Write], None], output: int, limit_s: float, own_group: bool) -> NoReturn:
    try:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGALRM, signal.SIGTERM, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, limit_s)  # in case its parent is killed
        if own_group:
            os.setsid()
        nowhere = os.open(os.devnull, os.O_RDWR)
        for descriptor in {int(path.name) for path in Path("/dev/fd").iterdir()} - {output, nowhere}:
            os.dup2(nowhere, descriptor)
        work(lambda data: os.write(output, data))
    finally:
        os._exit(0)
