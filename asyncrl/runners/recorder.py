"""Turns the interleaved steps of many slots into episode chunks, with no Python work for each step."""

from collections.abc import Iterator

import numpy as np

from asyncrl.envs.results import Results
from asyncrl.envs.shared_memory import STARTED, TERMINATED, TRUNCATED
from asyncrl.envs.spaces import Space
from asyncrl.episodes.chunks import LARGE_BATCH_BYTES, Array, Chunks, Columns, take
from asyncrl.episodes.episode import OPEN, End
from asyncrl.policies.batched import PolicyOutput, blank_samples
from asyncrl.runners.episode_hooks import CallbackEpisodes

_MESSAGE_BYTES = 8 << 20
_DROPPED = -1
_END_OF_OUTCOME = np.full(TRUNCATED + 1, OPEN, np.uint8)
_END_OF_OUTCOME[[TERMINATED, TRUNCATED]] = End.TERMINATED.code, End.TRUNCATED.code


class Recorder:
    """A log with a row for each observation, in the order of arrival.

    A row holds the observation, the reward that came with it, and later the action taken in it.
    `pop_chunks` sorts rows into chunks, and leaves each open episode's last row to begin its next chunk.
    """

    def __init__(
        self,
        actions: Space,
        slots: int,
        first_episode_id: int,
        first_env_index: int,
        callback_episodes: CallbackEpisodes | None,
    ) -> None:
        self.callback_episodes = callback_episodes
        self.steps = 0
        """The steps held."""
        self.latest = np.zeros(slots, np.intp)
        """The row of each slot's newest observation."""
        self.lengths = np.zeros(slots, np.int64)
        """The steps of each slot's current episode, popped or held."""
        self.episode_ids = np.zeros(slots, np.int64)
        self.next_episode_id = first_episode_id
        self.first_env_index = first_env_index
        self._size = 0
        self._arrivals, self._observations, self._inputs = _Table(), _Table(), _Table()
        self._actions, self._samples, self._behaviour = _Table(), _Table(), _Table()
        # An episode may end before any action is chosen, and its chunk needs these columns all the same.
        blank = {leaf.name: np.zeros((1, *leaf.shape), leaf.dtype) for leaf in actions.leaves}
        output = PolicyOutput(blank, blank_samples(actions), np.zeros(1))
        self._write_actions(slice(1), output, np.zeros(1, "f"), version=0, size=1)

    def grow(self, slots: int) -> None:
        self.latest = np.resize(self.latest, slots)
        self.lengths = np.resize(self.lengths, slots)
        self.episode_ids = np.resize(self.episode_ids, slots)

    def add(self, results: Results, inputs: Columns) -> None:
        """Log new observations, and what the connectors changed."""
        slots = results.slots
        is_step = results.outcomes != STARTED
        steps = int(np.count_nonzero(is_step))
        lengths = (self.lengths[slots] + 1) * is_step
        if started := len(slots) - steps:
            first_id = self.next_episode_id
            self.episode_ids[slots[~is_step]] = np.arange(first_id, first_id + started)
            self.next_episode_id += started
        start, stop = self._size, self._size + len(slots)
        rows = slice(start, stop)
        arrivals = {
            "slot": slots,
            "episode": self.episode_ids[slots],
            "t": lengths,
            "is_step": is_step,
            "end": _END_OF_OUTCOME[results.outcomes],
            "reward": results.rewards,
            "mask": results.masks,
        }
        self._arrivals.write(rows, arrivals, stop)
        self._observations.write(rows, results.observations, stop)
        self._inputs.write(rows, inputs, stop)
        self.latest[slots] = np.arange(start, stop)
        self.lengths[slots] = lengths
        self._size = stop
        self.steps += steps
        if self.callback_episodes is not None:
            self.callback_episodes.add(results, self.episode_ids, self.first_env_index)

    def inputs(self, rows: Array) -> tuple[Columns, Array]:
        """What the policy takes for these rows, and their masks."""
        inputs = take(self._observations.columns | self._inputs.columns, rows)
        return inputs, self._arrivals["mask"].take(rows, 0)

    def add_actions(self, rows: Array, output: PolicyOutput, log_probs: Array, version: int) -> None:
        """Complete the rows that were acted on. This must come before the next `pop_chunks`."""
        self._write_actions(rows, output, log_probs, version, self._size)

    def end(self, slots: Array, end: End, *, drop: bool = False) -> None:
        """End these slots' episodes at their newest observations, or `drop` the steps that are still held."""
        if self.callback_episodes is not None:
            self.callback_episodes.end(slots, end)
        if not drop:
            self._arrivals["end"][self.latest[slots]] = end.code
            return
        episodes = self._arrivals["episode"][: self._size]
        for episode_id in self.episode_ids[slots]:
            first, *rest = np.flatnonzero(episodes == episode_id)
            self._arrivals["end"][first] = end.code
            self._arrivals["is_step"][rest] = False
            episodes[rest] = _DROPPED
            self.steps -= len(rest)

    def failed_steps(self, slots: Array, reward: float) -> Results:
        """Results that complete these slots' steps as terminal ones that lead nowhere."""
        rows = self.latest[slots]
        return Results(
            slots=slots,
            outcomes=np.full(len(slots), TERMINATED, np.uint8),
            observations=take(self._observations.columns, rows),
            rewards=np.full(len(slots), reward),
            masks=self._arrivals["mask"][rows],
        )

    def pop_chunks(self, steps: int) -> Iterator[Chunks]:
        """Remove the oldest `steps` steps, as chunks in groups of a few megabytes. Exhaust the iterator."""
        if not self._size:
            return
        arrivals = self._arrivals
        self._behaviour.make_room(self._size)  # a multi-agent env's own steps have no actions
        cut = self._size
        if steps < self.steps:
            cut = int(np.flatnonzero(arrivals["is_step"][:cut])[steps])
        episodes = arrivals["episode"][:cut]
        order = np.argsort(episodes, kind="stable")[np.count_nonzero(episodes == _DROPPED) :]
        firsts = np.flatnonzero(np.diff(episodes[order], prepend=_DROPPED))
        counts = np.diff(firsts, append=len(order))
        last_rows = order[firsts + counts - 1]
        is_open = arrivals["end"][last_rows] == OPEN

        wanted = (counts > 1) | ~is_open
        order, counts = order[np.repeat(wanted, counts)], counts[wanted]
        stops = counts.cumsum()
        groups = stops * (self._observations.row_bytes + self._inputs.row_bytes) // _MESSAGE_BYTES
        for group in np.unique(groups):
            first, last = np.flatnonzero(groups == group)[[0, -1]]
            chunks = self._chunks(order[stops[first] - counts[first] : stops[last]], counts[first : last + 1])
            self.steps -= chunks.steps
            yield chunks

        arrivals["is_step"][:cut] = False
        self._keep(np.concatenate([np.sort(last_rows[is_open]), np.arange(cut, self._size)]))

    def _write_actions(
        self, rows: Array | slice, output: PolicyOutput, log_probs: Array, version: int, size: int
    ) -> None:
        self._behaviour.write(rows, {"log_prob": log_probs, "version": np.array([version])}, size)
        self._actions.write(rows, output.actions, size)
        self._samples.write(rows, output.samples, size)

    def _chunks(self, rows: Array, counts: Array) -> Chunks:
        arrivals, stops = self._arrivals, counts.cumsum()
        first_rows, last_rows = rows[stops - counts], rows[stops - 1]
        acted_on, arrived = np.delete(rows, stops - 1), np.delete(rows, stops - counts)
        return Chunks(
            episode_ids=arrivals["episode"][first_rows],
            env_indices=arrivals["slot"][first_rows] + self.first_env_index,
            starts=arrivals["t"][first_rows],
            lengths=counts - 1,
            ends=arrivals["end"][last_rows],
            observations=take(self._observations.columns, rows),
            inputs=take(self._inputs.columns, rows),
            masks=arrivals["mask"].take(rows, 0),
            actions=take(self._actions.columns, acted_on),
            samples=take(self._samples.columns, acted_on),
            log_probs=self._behaviour["log_prob"][acted_on],
            versions=self._behaviour["version"][acted_on],
            rewards=arrivals["reward"][arrived],
        )

    def _keep(self, rows: Array) -> None:
        tables = self._arrivals, self._observations, self._inputs, self._actions, self._samples
        for table in (*tables, self._behaviour):
            table.keep(rows, self._size)
        self.latest = np.searchsorted(rows, self.latest)
        self._size = len(rows)


class _Table:
    """Takes its columns' names, shapes and dtypes from the first rows that it is given."""

    def __init__(self) -> None:
        self.columns: Columns = {}
        self._capacity = 0

    def __getitem__(self, name: str) -> Array:
        return self.columns[name]

    @property
    def row_bytes(self) -> int:
        return sum(column[0].nbytes for column in self.columns.values())

    def write(self, rows: Array | slice, values: Columns, size: int) -> None:
        """Set `rows`, all of which are below `size`."""
        if size > self._capacity:
            self._grow(self.columns or values, 2 * size)
        for name, column in values.items():
            self.columns[name][rows] = column

    def make_room(self, size: int) -> None:
        self.write(slice(0), {}, size)

    def keep(self, rows: Array, size: int) -> None:
        """Of `size` rows, move these, which are in order, to the top. The last may be unwritten."""
        written = rows[rows < self._capacity]
        for name, column in self.columns.items():
            if size * column[0].nbytes > LARGE_BATCH_BYTES / 2:  # a new one takes memory only as it fills
                self.columns[name] = np.zeros(column.shape, column.dtype)
            self.columns[name][: len(written)] = column.take(written, 0)

    def _grow(self, examples: Columns, capacity: int) -> None:
        grown = {name: np.zeros((capacity, *like.shape[1:]), like.dtype) for name, like in examples.items()}
        for name, column in self.columns.items():
            grown[name][: len(column)] = column
        self.columns, self._capacity = grown, capacity
