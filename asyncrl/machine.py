"""What this process may use of the machine."""

import errno
import math
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from asyncrl.errors import AsyncRLError

_CGROUP_CPU_LIMIT = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    """The number of cores, within this process's CPU affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if _CGROUP_CPU_LIMIT.exists():
        quota, period = _CGROUP_CPU_LIMIT.read_text().split()
        if quota != "max":
            return min(cores, math.ceil(int(quota) / int(period)))
    return cores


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
