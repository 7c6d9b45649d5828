"""What this process may use of the machine."""

import errno
import math
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from asyncrl.errors import AsyncRLError

_CGROUP_CPU_LIMIT = Path("/sys/fs/cgroup/cpu.max")
# The limit, the use, and the cache that can be dropped: in cgroup v2, and in v1.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def usable_cores() -> int:
    """The number of cores, within this process's CPU affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if _CGROUP_CPU_LIMIT.exists():
        quota, period = _CGROUP_CPU_LIMIT.read_text().split()
        if quota != "max":
            return min(cores, math.ceil(int(quota) / int(period)))
    return cores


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


@contextmanager
def explained_file_limit() -> Iterator[None]:
    """Running out of file descriptors becomes an `AsyncRLError` that names the fix."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        raise AsyncRLError(
            f"too many open files, with a limit of {limit:,}: raise `ulimit -n`, or use fewer hosts "
            "(a higher runners.envs_per_host, or a lower runners.num_envs)"
        ) from error
