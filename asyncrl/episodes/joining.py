"""Joins interleaved parts into whole episodes."""

from collections.abc import Iterable, Iterator

import numpy as np
from msgspec.structs import replace

from asyncrl.episodes.chunks import Chunks, Columns, take
from asyncrl.episodes.episode import Episode

_ARRAY_OVERHEAD_BYTES = 256


class _Pending:
    """The parts of one episode so far."""

    def __init__(self, first: Episode) -> None:
        self.parts = [_copy(first, first.observations)]
        self.nbytes = _size(first)

    def is_continued_by(self, part: Episode) -> bool:
        last = self.parts[-1]
        return part.start == last.start + len(last) and all(
            np.array_equal(column[-1], part.observations[name][0])
            for name, column in last.observations.items()
        )

    def add(self, part: Episode) -> None:
        self.parts.append(_copy(part, take(part.observations, slice(1, None))))
        self.nbytes += _size(part)

    def join(self) -> Episode:
        return replace(
            self.parts[0],
            observations=_concatenate([part.observations for part in self.parts]),
            actions=_concatenate([part.actions for part in self.parts]),
            rewards=np.concatenate([part.rewards for part in self.parts]),
        )


def join_parts(messages: Iterable[Chunks], part_bytes: int) -> Iterator[Episode]:
    """Episodes of plain columns, each when it ends or outgrows `part_bytes`, and then the open ones."""
    pending: dict[int, _Pending] = {}
    for chunks in messages:
        for part in chunks.episodes(dict, dict):
            held = pending.get(part.id)
            if held and (not held.is_continued_by(part) or (len(part) and held.nbytes >= part_bytes)):
                yield pending.pop(part.id).join()
            if len(part) and part.id in pending:
                pending[part.id].add(part)
            elif len(part):
                pending[part.id] = _Pending(part)
            if part.end and part.id in pending:
                yield replace(pending.pop(part.id).join(), end=part.end)
    for episode_id in list(pending):
        yield pending.pop(episode_id).join()


def _copy(part: Episode, observations: Columns) -> Episode:
    """A view would keep its whole message alive, with the steps of every other episode in it."""
    return replace(
        part,
        observations=_concatenate([observations]),
        actions=_concatenate([part.actions]),
        rewards=part.rewards.copy(),
    )


def _concatenate(parts: list[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _size(part: Episode) -> int:
    arrays = (*part.observations.values(), *part.actions.values(), part.rewards)
    return sum(array.nbytes + _ARRAY_OVERHEAD_BYTES for array in arrays)
