"""Finding memory that keeps growing, and the lines that allocate it: in any process, and in one env."""

import gc
import linecache
import sys
import sysconfig
import tracemalloc
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from msgspec import Struct

from asyncrl.config import Config
from asyncrl.envs.check.random_play import open_random_player
from asyncrl.envs.hosts.launcher import Launcher

_ROUNDS = 8
_MOST_S = 60.0
_finders: list["LeakFinder"] = []
"""In the env's process, the one that is at work."""
_FRAMES = 8
_LEAST_BYTES, _LEAST_NATIVE_BYTES = 4096, 2 << 20
_NUMPY = str(Path(np.__file__).parent)
_STDLIB = sysconfig.get_path("stdlib")


class Leak(Struct):
    place: str | None
    """`file:line`, or None for memory that Python did not allocate."""
    code: str
    size: int
    """The bytes gained from the first mark to the last."""


class LeakReport(Struct):
    leaks: list[Leak]
    steps: int
    episodes: int


async def find_leaks(config: Config, launcher: Launcher, horizon: int | None) -> LeakReport:
    """Take `horizon` steps. Without one, take 8,000, or as many as a minute allows."""
    steps = max(2, (horizon or 8000) // _ROUNDS)
    limit_s = float("inf") if horizon else _MOST_S / _ROUNDS
    async with open_random_player(config, launcher) as player:
        await player.start(config.seed)
        await player.pool.call_envs(_begin)
        steps = len(await player.play(steps, limit_s))  # a warm-up, for caches and lazy imports
        player.episodes = taken = 0
        for round_ in range(_ROUNDS + 1):
            if round_:
                taken += len(await player.play(steps, float("inf")))
            # What an env keeps for one episode is no leak, unless its episodes never end.
            if len(player.resets) > 1:
                await player.reset()
            player.steps.clear()
            del player.resets[2:]
            await player.pool.call_envs(_mark)
        [leaks] = await player.pool.call_envs(_finish)
    return LeakReport(leaks, taken, player.episodes)


def _begin(env: Any) -> None:
    _finders.append(LeakFinder())


def _mark(env: Any) -> None:
    _finders[-1].mark()


def _finish(env: Any) -> list[Leak]:
    return _finders.pop().finish()


class LeakFinder:
    """Traces this process's allocations. `mark` after equal amounts of work, five times or more."""

    def __init__(self) -> None:
        self._was_tracing = tracemalloc.is_tracing()
        self._sizes: list[Counter[tuple[str, int]]] = []
        self._native: list[int] = []
        tracemalloc.start(_FRAMES)

    def mark(self) -> None:
        sys._clear_type_cache()  # it holds on to attribute names, and takes a long time to fill
        gc.collect()
        own = tracemalloc.get_traced_memory()[0] + tracemalloc.get_tracemalloc_memory()
        self._native.append(psutil.Process().memory_info().rss - own)
        sizes: Counter[tuple[str, int]] = Counter()
        for group in tracemalloc.take_snapshot().statistics("traceback"):
            if all(frame.filename not in (__file__, tracemalloc.__file__) for frame in group.traceback):
                # What NumPy or `copy` allocates is put down to the line that called them.
                callers = (frame for frame in reversed(group.traceback) if not _is_library(frame.filename))
                frame = next(callers, group.traceback[-1])
                sizes[frame.filename, frame.lineno] += group.size
        self._sizes.append(sizes)

    def finish(self) -> list[Leak]:
        """Stop tracing. What only grew at first, as a cache does, is no leak."""
        if not self._was_tracing:
            tracemalloc.stop()
        growth = {place: _steady_growth([sizes[place] for sizes in self._sizes]) for place in self._sizes[-1]}
        leaks = [
            Leak(f"{file}:{line}", linecache.getline(file, line).strip(), size)
            for (file, line), size in growth.items()
            if size >= _LEAST_BYTES
        ]
        native = _steady_growth(self._native[1:])  # the first snapshot itself takes some
        if native >= max(_LEAST_NATIVE_BYTES, sum(leak.size for leak in leaks) / 2):
            leaks.append(Leak(None, "", native))
        return sorted(leaks, key=lambda leak: -leak.size)


def _steady_growth(sizes: list[int]) -> int:
    """The growth in all, if a fair part of it came in each of the last rounds but one at most. Else 0."""
    gains = [after - before for before, after in pairwise(sizes)]
    total = sizes[-1] - sizes[0]
    is_small = [gain < total / len(gains) / 4 for gain in gains]
    return total if total > 0 and sum(is_small) <= len(gains) // 4 and not all(is_small[-2:]) else 0


def _is_library(file: str) -> bool:
    return file.startswith(_NUMPY) or (file.startswith(_STDLIB) and "site-packages" not in file)
