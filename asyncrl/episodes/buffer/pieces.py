"""Cuts chunks into pieces that the ring can write in one go."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from asyncrl.episodes.chunks import Chunks, take
from asyncrl.episodes.episode import OPEN


def pieces(chunks: Chunks, most_rows: int) -> Iterator[Chunks]:
    """Each has at most `most_rows` observations and no episode twice. Only what the ring stores is cut."""
    ids, rows = chunks.episode_ids.tolist(), chunks.steps + len(chunks.lengths)
    if 0 < rows <= most_rows and len(set(ids)) == len(ids):
        yield chunks
        return
    stops = (chunks.lengths + 1).cumsum()
    firsts = stops - chunks.lengths - 1
    row = 0
    while row < rows:
        low = int(stops.searchsorted(row, "right"))
        high = _first_repeat(ids, low, int(firsts.searchsorted(row + most_rows)))
        stop = min(row + most_rows, int(stops[high - 1]))
        is_cut = stop < stops[high - 1]
        chosen = slice(low, high)
        begins = firsts[chosen].clip(min=row)
        steps = slice(row - low, stop - high)
        yield replace(
            chunks,
            episode_ids=chunks.episode_ids[chosen],
            env_indices=chunks.env_indices[chosen],
            starts=chunks.starts[chosen] + begins - firsts[chosen],
            lengths=stops[chosen].clip(max=stop) - begins - 1,
            ends=np.where(stops[chosen] > stop, OPEN, chunks.ends[chosen]),
            observations=take(chunks.observations, slice(row, stop)),
            actions=take(chunks.actions, steps),
            rewards=chunks.rewards[steps],
        )
        row = stop - 1 if is_cut else stop  # both halves of a chunk have the observation at the cut


def _first_repeat(ids: list[int], start: int, stop: int) -> int:
    seen = set()
    for index in range(start, stop):
        if ids[index] in seen:
            return index
        seen.add(ids[index])
    return stop
