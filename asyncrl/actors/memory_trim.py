"""Giving freed memory back to the system.

glibc keeps freed blocks of up to 32 MB, and seldom reuses those that torch has aligned. With large
observations, such holes soon take more memory than the batches do.
"""

import ctypes

import anyio
import psutil

from asyncrl.actors.thread import WorkerThread

_INTERVAL_S = 0.05
_ALLOWED_BYTES, _ALLOWED_SHARE = 32e6, 0.05


def trim_heap() -> None:
    if (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
        trim(0)


async def trim_heap_regularly() -> None:
    """Runs until it is cancelled. It acts only well above the most memory that was really in use."""
    process, most_in_use = psutil.Process(), 0
    with WorkerThread("heap") as thread:
        while True:
            if process.memory_info().rss > most_in_use + max(_ALLOWED_BYTES, _ALLOWED_SHARE * most_in_use):
                await thread.run(trim_heap)
                most_in_use = max(most_in_use, process.memory_info().rss)
            await anyio.sleep(_INTERVAL_S)
