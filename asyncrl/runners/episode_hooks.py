"""The episodes that callbacks are given, which grow step by step, and the order of their hooks."""

import numpy as np

from asyncrl.callbacks import Hooks, custom_metrics
from asyncrl.envs.results import Results
from asyncrl.envs.shared_memory import STARTED, TERMINATED, TRUNCATED
from asyncrl.envs.spaces import EnvSpec
from asyncrl.episodes.chunks import Array, Columns
from asyncrl.episodes.episode import End, Episode

_ENDS = {TERMINATED: End.TERMINATED, TRUNCATED: End.TRUNCATED}
_FIRST_ROWS = 32
_MOST_BYTES = 16 << 20
_REWARD = "reward"


class Transcripts:
    def __init__(self, spec: EnvSpec, *, in_evaluation: bool) -> None:
        self._spec, self._in_evaluation = spec, in_evaluation
        self._open: dict[int, _Transcript] = {}

    def __getitem__(self, slot: int) -> Episode:
        """The slot's current episode, or its last."""
        return self._open[slot].episode

    def arrived(self, results: Results, episode_ids: Array, first_env_index: int) -> None:
        columns = results.observations | {_REWARD: results.rewards}
        for row, (slot, outcome) in enumerate(
            zip(results.slots.tolist(), results.outcomes.tolist(), strict=True)
        ):
            if outcome == STARTED:
                episode = Episode(
                    id=episode_ids.item(slot),
                    observations=None,
                    actions=None,
                    rewards=np.zeros(0),
                    env_index=first_env_index + slot,
                    in_evaluation=self._in_evaluation,
                )
                self._open[slot] = _Transcript(episode, self._spec)
            self._open[slot].observe(columns, row, _ENDS.get(outcome))

    def acted(self, slots: Array, actions: Columns) -> None:
        for row, slot in enumerate(slots.tolist()):
            self._open[slot].act(actions, row)

    def end(self, slots: Array, end: End) -> None:
        for slot in slots.tolist():
            self[slot].end = end


class _Transcript:
    """A very long episode keeps only its latest steps, and `Episode.start` says how many have gone."""

    def __init__(self, episode: Episode, spec: EnvSpec) -> None:
        self.episode, self._spec, self._size = episode, spec, 0
        leaves = (*spec.observation.leaves, *spec.action.leaves)
        self._columns = {leaf.name: np.empty((_FIRST_ROWS, *leaf.shape), leaf.dtype) for leaf in leaves}
        self._columns[_REWARD] = np.empty(_FIRST_ROWS)

    def observe(self, columns: Columns, row: int, end: End | None) -> None:
        if self._size == len(self._columns[_REWARD]):
            self._make_room()
        for name, column in columns.items():
            self._columns[name][self._size] = column[row]
        self._size = size = self._size + 1
        episode, spec, held = self.episode, self._spec, self._columns
        episode.observations = spec.observation.nest(
            {leaf.name: held[leaf.name][:size] for leaf in spec.observation.leaves}
        )
        episode.actions = spec.action.nest(
            {leaf.name: held[leaf.name][: size - 1] for leaf in spec.action.leaves}
        )
        episode.rewards, episode.end = held[_REWARD][1:size], end

    def act(self, actions: Columns, row: int) -> None:
        for name, column in actions.items():
            self._columns[name][self._size - 1] = column[row]

    def _make_room(self) -> None:
        """In new arrays, so that what a callback has kept stays as it was."""
        is_long = sum(column.nbytes for column in self._columns.values()) > _MOST_BYTES
        gone = self._size // 2 if is_long else 0
        self._columns = {
            name: np.resize(old[gone:], (2 * (len(old) - gone), *old.shape[1:]))
            for name, old in self._columns.items()
        }
        self.episode.start += gone
        self._size -= gone


class Watcher:
    def __init__(self, hooks: Hooks, transcripts: Transcripts) -> None:
        self._hooks, self._transcripts = hooks, transcripts
        self._announced: set[int] = set()

    async def announce(self, slots: Array) -> None:
        """Create and start those of these slots' episodes that are new."""
        for slot in slots.tolist():
            if slot not in self._announced:
                self._announced.add(slot)
                await self._hooks.fire("on_episode_created", self._transcripts[slot])
                await self._hooks.fire("on_episode_start", self._transcripts[slot])

    async def stepped(self, slots: Array) -> None:
        if self._hooks.wants("on_episode_step"):
            for slot in slots.tolist():
                await self._hooks.fire("on_episode_step", self._transcripts[slot])

    async def abandon_all(self) -> None:
        for slot in sorted(self._announced):
            for episode in (self._transcripts[slot], *self._transcripts[slot].trajectories):
                episode.end = episode.end or End.ABANDONED
            await self.ended(slot)

    async def ended(self, slot: int) -> dict[str, float]:
        """Return the episode's custom metrics. One that was never announced ends unseen."""
        if slot not in self._announced:
            return {}
        self._announced.remove(slot)
        episode = self._transcripts[slot]
        await self._hooks.fire("on_episode_end", episode)
        return custom_metrics(episode.metrics)
