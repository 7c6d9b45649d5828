"""Making sure that no process outlives the one that is responsible for it."""

import ctypes
import os
import signal
import sys
from collections.abc import Container
from contextlib import suppress

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """On Linux, become the parent of any descendant whose own parent exits, such as a daemon."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    """On Linux, be killed when the parent process exits."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def children() -> set[int]:
    return {child.pid for child in psutil.Process().children()}


def kill_children(*, spare: Container[int] = ()) -> None:
    """Kill and reap this process's children, and the orphans that it thereby adopts."""
    while doomed := [pid for pid in children() if pid not in spare]:
        for pid in doomed:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
