"""How much memory a buffer takes, and how much there is."""

import math
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import DTypeLike

from asyncrl.episodes.chunks import Array

# For cgroup v2 and v1: the controller, and where it states its limit, its use and its reclaimable cache.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


class Allocator:
    """Makes arrays of zeros, whose pages are touched only when written, and adds up their sizes.

    A dry one only adds up, so that the code that builds a buffer is also the code that measures it.
    """

    def __init__(self, *, dry: bool = False) -> None:
        self.nbytes, self._dry = 0, dry

    def __call__(self, dtype: DTypeLike, *shape: int) -> Array:
        self.nbytes += math.prod(shape) * np.dtype(dtype).itemsize
        return np.zeros(0 if self._dry else shape, dtype)


def free_bytes(root: Path = Path("/")) -> int:
    """What this process can still take, within the machine, every cgroup that it is in, and `ulimit -v`."""
    headrooms = [psutil.virtual_memory().available, *_cgroup_headrooms(root)]
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        headrooms.append(limit - psutil.Process().memory_info().vms)
    return max(0, min(headrooms))


def _cgroup_headrooms(root: Path) -> Iterator[int]:
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit, used, cache = _CGROUP_FILES[controller]
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controller / group
            with suppress(OSError, ValueError):  # hidden from a container, or a limit of "max"
                headroom = int((folder / limit).read_text()) - int((folder / used).read_text())
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield headroom + int(stats.get(cache, 0))
