"""Parts of many episodes, stored end to end in columns."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple, replace
from numpy.typing import NDArray

from asyncrl.episodes.episode import END_BY_CODE, OPEN, End, Episode

S = TypeVar("S", bound=Struct)
Array = NDArray[Any]
Columns = dict[str, Array]
"""One array for each leaf of a space, by the leaf's name, with the same number of rows in each."""
MASKS = "masks"
"""The name of the action masks, where they travel among other columns."""
LARGE_BATCH_BYTES = 128_000_000
"""From this size, memory is saved at some cost in time."""


class Chunks(Struct, frozen=True, eq=False):
    """C chunks with S steps in all. A chunk of T steps has T + 1 observations, so there are S + C.

    A chunk is a run of consecutive steps from one episode. One with no steps only tells of an end.
    """

    # A row for each chunk.
    episode_ids: Array
    env_indices: Array
    starts: Array
    """Steps of the episode before this chunk."""
    lengths: Array
    ends: Array
    """`End.code`, or `OPEN`."""

    # A row for each observation.
    observations: Columns
    """As the env returned them."""
    inputs: Columns
    """What the env-to-policy connectors made of them: only the columns that they changed."""
    masks: Array
    """Which discrete actions were allowed."""

    # A row for each step.
    actions: Columns
    """As the env received them."""
    samples: Columns
    """As the policy sampled them, before the policy-to-env connectors."""
    log_probs: Array
    """Of the samples, under the weights that produced them."""
    versions: Array
    """Of those weights."""
    rewards: Array

    @property
    def steps(self) -> int:
        return len(self.rewards)

    @property
    def step_rows(self) -> Array:
        """For each step, the row of the observation that it was taken in. The next row is its outcome."""
        return np.arange(self.steps) + np.repeat(np.arange(len(self.lengths)), self.lengths)

    @property
    def is_last(self) -> Array:
        """For each step, whether it is the last of its chunk."""
        return self._mark_last_steps(self.lengths > 0)

    @property
    def is_terminal(self) -> Array:
        """For each step, whether the episode terminated with it."""
        return self._mark_last_steps((self.lengths > 0) & (self.ends == End.TERMINATED.code))

    def _mark_last_steps(self, chosen: Array) -> Array:
        marks = np.zeros(self.steps, bool)
        marks[self.lengths.cumsum()[chosen] - 1] = True
        return marks

    def episodes(
        self, nest_observations: Callable[[Columns], Any], nest_actions: Callable[[Columns], Any]
    ) -> list[Episode]:
        """One `Episode` of views for each chunk. The callables turn columns into the space's own nesting."""
        episodes = []
        for index, stop in enumerate(self.lengths.cumsum()):
            steps = slice(stop - self.lengths[index], stop)
            rows = slice(steps.start + index, stop + index + 1)
            episode = Episode(
                id=int(self.episode_ids[index]),
                observations=nest_observations(take(self.observations, rows)),
                actions=nest_actions(take(self.actions, steps)),
                rewards=self.rewards[steps],
                end=END_BY_CODE[self.ends[index]],
                start=int(self.starts[index]),
                env_index=int(self.env_indices[index]),
            )
            episodes.append(episode)
        return episodes

    def cut(self, start: int, stop: int) -> "Chunks":
        """Views of the observations in rows `start` to `stop`, and of the steps between them."""
        if start == 0 and stop == len(self.masks):
            return self
        return self._cut(start, stop, *self._row_bounds())

    def split(self, max_rows: int) -> Iterator["Chunks"]:
        """Consecutive pieces, each with at most `max_rows` observations and no episode twice."""
        ids = self.episode_ids.tolist()
        rows = self.steps + len(ids)
        if 0 < rows <= max_rows and len(set(ids)) == len(ids):
            yield self
            return
        firsts, stops = self._row_bounds()
        row = 0
        while row < rows:
            low = int(stops.searchsorted(row, "right"))
            chunk_stop = int(stops[_first_repeat(ids, low, int(firsts.searchsorted(row + max_rows))) - 1])
            stop = min(row + max_rows, chunk_stop)
            yield self._cut(row, stop, firsts, stops)
            row = stop - 1 if stop < chunk_stop else stop  # both halves have the observation at a cut

    def _row_bounds(self) -> tuple[Array, Array]:
        stops = (self.lengths + 1).cumsum()
        return stops - self.lengths - 1, stops

    def _cut(self, start: int, stop: int, firsts: Array, stops: Array) -> "Chunks":
        low, high = int(stops.searchsorted(start, "right")), int(firsts.searchsorted(stop))
        chunks, rows, steps = slice(low, high), slice(start, stop), slice(start - low, stop - high)
        begins = np.maximum(firsts[chunks], start)
        return Chunks(
            episode_ids=self.episode_ids[chunks],
            env_indices=self.env_indices[chunks],
            starts=self.starts[chunks] + begins - firsts[chunks],
            lengths=np.minimum(stops[chunks], stop) - begins - 1,
            ends=np.where(stops[chunks] > stop, OPEN, self.ends[chunks]),
            observations=take(self.observations, rows),
            inputs=take(self.inputs, rows),
            masks=self.masks[rows],
            actions=take(self.actions, steps),
            samples=take(self.samples, steps),
            log_probs=self.log_probs[steps],
            versions=self.versions[steps],
            rewards=self.rewards[steps],
        )


def take(columns: Columns, rows: Array | slice) -> Columns:
    """The same rows of every column: views for a slice, else copies."""
    if isinstance(rows, slice):
        return {name: column[rows] for name, column in columns.items()}
    return {name: column.take(rows, 0) for name, column in columns.items()}


def concatenate(parts: Sequence[S]) -> S:
    """Join Structs of arrays and columns, such as `Chunks`, end to end, in new arrays."""
    fields = zip(*map(astuple, parts), strict=True)
    return type(parts[0])(*(join_columns(f) if isinstance(f[0], dict) else np.concatenate(f) for f in fields))


def join_columns(parts: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def drain(parts: list[Chunks], on_release: Callable[[], None]) -> Chunks:
    """As `concatenate`, but it empties the list as it goes, so that no observation is held twice."""
    rows = sum(len(part.masks) for part in parts)
    joined = concatenate([replace(part, observations={}, inputs={}) for part in parts])
    for ours, like in ((joined.observations, parts[0].observations), (joined.inputs, parts[0].inputs)):
        ours.update({name: np.empty((rows, *c.shape[1:]), c.dtype) for name, c in like.items()})
    while parts:
        rows -= _copy_rows(parts.pop(), joined, stop=rows)
        on_release()
    return joined


def _copy_rows(part: Chunks, joined: Chunks, stop: int) -> int:
    count = len(part.masks)
    for ours, theirs in ((joined.observations, part.observations), (joined.inputs, part.inputs)):
        for name, column in theirs.items():
            ours[name][stop - count : stop] = column
    return count


def _first_repeat(ids: list[int], start: int, stop: int) -> int:
    seen = set()
    for index in range(start, stop):
        if ids[index] in seen:
            return index
        seen.add(ids[index])
    return stop
