"""Making sure that no process outlives the one that is responsible for it."""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Container
from contextlib import suppress

import psutil

_REAP_S = 2.0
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
    while pids := [pid for pid in children() if pid not in spare]:
        for pid in pids:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


class Reaper:
    """Reaps the adopted orphans that have exited, which would otherwise stay as zombies for good.

    They cannot be told from an env's own children, so the env is first given time to collect those.
    """

    def __init__(self) -> None:
        self._zombies: set[int] = set()
        self._next_round = time.monotonic() + _REAP_S

    def reap(self) -> None:
        if time.monotonic() < self._next_round:
            return
        self._next_round = time.monotonic() + _REAP_S
        earlier, self._zombies = self._zombies, set()
        with suppress(ChildProcessError, psutil.Error):
            if sys.platform == "linux" and os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                zombies = {c.pid for c in psutil.Process().children() if c.status() == psutil.STATUS_ZOMBIE}
                self._zombies = zombies - earlier
                for pid in zombies & earlier:
                    os.waitpid(pid, 0)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
