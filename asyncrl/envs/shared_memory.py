"""The memory that a runner shares with its hosts.

It is held in files that have no name, so nothing is left behind however the processes end. The
runner writes a host's commands only while the host is idle, and reads its results only then.
"""

import ctypes
import mmap
import os
import tempfile
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from asyncrl.envs.spaces import EnvSpec
from asyncrl.episodes.chunks import Array
from asyncrl.events import FaultPhase

# Commands. 0 is none.
STEP, RESET = 1, 2
# Outcomes. 0 is none. Each command gives one observation. From TERMINATED up, the episode has ended.
STARTED, STEPPED, TERMINATED, TRUNCATED = 1, 2, 3, 4

PHASES: tuple[FaultPhase, ...] = get_args(FaultPhase)
IN_CREATE, IN_RESET, IN_STEP, IN_CLOSE = range(len(PHASES))
NO_SEED = -1

_CACHE_LINE = 64
_MFD_CLOEXEC = 1
_AGENT_BUFFER_BYTES = 64 << 20
"""Only the pages that are written to take memory."""


class StepBuffers:
    """One row for each slot: its next command, and the result of its last."""

    def __init__(self, descriptor: int, spec: EnvSpec, rows: int) -> None:
        leaves = (*spec.observation.leaves, *spec.action.leaves)
        fixed = [((), "u1"), ((), "u1"), ((), "i8"), ((), "f8"), ((spec.mask_size,), "?")]
        fixed += [((), "u1"), ((), "i8"), ((0 if spec.agents is None else _AGENT_BUFFER_BYTES,), "u1")]
        arrays = _map(descriptor, rows, [*fixed, *((leaf.shape, leaf.dtype) for leaf in leaves)])
        self.commands, self.outcomes, self.seeds, self.rewards, self.masks = arrays[:5]
        self.retries, self.agent_data_sizes, self.agent_data = arrays[5 : len(fixed)]
        """`retries` counts the earlier attempts at an episode with the same seed."""
        by_name = {leaf.name: array for leaf, array in zip(leaves, arrays[len(fixed) :], strict=True)}
        self.observations = {leaf.name: by_name[leaf.name] for leaf in spec.observation.leaves}
        self.actions = {leaf.name: by_name[leaf.name] for leaf in spec.action.leaves}


class Heartbeat:
    """For each instance, its latest env call, when that began by `time.monotonic`, and what a step took."""

    def __init__(self, descriptor: int, instances: int) -> None:
        self.phases, self.since, self.step_s = _map(descriptor, instances, [((), "u1"), *[((), "f8")] * 2])


class SharedMemory:
    """The heartbeat and the step buffers of one pool. A host passes the descriptors that it was given."""

    def __init__(self, num_envs: int, descriptors: Sequence[int] = ()) -> None:
        self.num_envs = num_envs
        self.descriptors = list(descriptors or (_anonymous_file(), _anonymous_file()))
        self.heartbeat = Heartbeat(self.descriptors[0], num_envs)
        self._buffers: StepBuffers | None = None

    def buffers(self, spec: EnvSpec) -> StepBuffers:
        """Mapped on first use: their shapes are known only once an env has been built."""
        if self._buffers is None:
            rows = spec.slot_map.count_reserved(self.num_envs)
            self._buffers = StepBuffers(self.descriptors[1], spec, rows)
        return self._buffers

    def close(self) -> None:
        for descriptor in self.descriptors:
            os.close(descriptor)
        # A mapping goes with its last view. Drop them now, not when the garbage collector gets to it.
        vars(self.heartbeat).clear()
        if self._buffers is not None:
            vars(self._buffers).clear()


def _anonymous_file() -> int:
    # Not `os.memfd_create`, which portable builds of Python lack even on Linux.
    libc = ctypes.CDLL(None, use_errno=True)
    if not hasattr(libc, "memfd_create"):
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
    descriptor: int = libc.memfd_create(b"asyncrl", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _map(descriptor: int, rows: int, columns: Sequence[tuple[tuple[int, ...], Any]]) -> list[Array]:
    sizes = [rows * int(np.prod(shape)) * np.dtype(dtype).itemsize for shape, dtype in columns]
    *offsets, total = np.cumsum([0, *(size + -size % _CACHE_LINE for size in sizes)]).tolist()
    os.ftruncate(descriptor, total)
    memory = mmap.mmap(descriptor, total)
    placed = zip(columns, offsets, strict=True)
    return [np.ndarray((rows, *shape), dtype, memory, offset) for (shape, dtype), offset in placed]
