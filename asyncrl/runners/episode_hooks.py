"""Calling the episode hooks, and building the episodes that they are given, step by step."""

import numpy as np

from asyncrl.callbacks import Hooks, custom_metrics
from asyncrl.envs.results import Results
from asyncrl.envs.shared_memory import STARTED, TERMINATED, TRUNCATED
from asyncrl.envs.spaces import EnvSpec
from asyncrl.episodes.chunks import Array, Columns
from asyncrl.episodes.episode import End, Episode

_ENDS = {TERMINATED: End.TERMINATED, TRUNCATED: End.TRUNCATED}
_FIRST_ROWS = 32
_MAX_BYTES = 16 << 20
_REWARD = "reward"


class EpisodeHooks:
    """Fires the `on_episode_*` hooks, in order and once each."""

    def __init__(self, hooks: Hooks, episodes: "CallbackEpisodes") -> None:
        self._hooks, self._episodes = hooks, episodes
        self._started: set[int] = set()

    async def start(self, slots: Array) -> None:
        """Create and start those of these slots' episodes that are new."""
        for slot in slots.tolist():
            if slot not in self._started:
                self._started.add(slot)
                await self._hooks.fire("on_episode_created", self._episodes[slot])
                await self._hooks.fire("on_episode_start", self._episodes[slot])

    async def step(self, slots: Array) -> None:
        if self._hooks.wants("on_episode_step"):
            for slot in slots.tolist():
                await self._hooks.fire("on_episode_step", self._episodes[slot])

    async def abandon_all(self) -> None:
        for slot in sorted(self._started):
            for episode in (self._episodes[slot], *self._episodes[slot].trajectories):
                episode.end = episode.end or End.ABANDONED
            await self.end(slot)

    async def end(self, slot: int) -> dict[str, float]:
        """Return the episode's custom metrics. One that was never started ends unseen."""
        if slot not in self._started:
            return {}
        self._started.remove(slot)
        episode = self._episodes[slot]
        await self._hooks.fire("on_episode_end", episode)
        return custom_metrics(episode.metrics)


class CallbackEpisodes:
    """An `Episode` for each slot, kept up to date by the recorder."""

    def __init__(self, spec: EnvSpec, *, in_evaluation: bool) -> None:
        self._spec, self._in_evaluation = spec, in_evaluation
        self._builders: dict[int, _EpisodeBuilder] = {}

    def __getitem__(self, slot: int) -> Episode:
        """The slot's current episode, or its last."""
        return self._builders[slot].episode

    def add(self, results: Results, episode_ids: Array, first_env_index: int) -> None:
        columns = results.observations | {_REWARD: results.rewards}
        outcomes = zip(results.slots.tolist(), results.outcomes.tolist(), strict=True)
        for row, (slot, outcome) in enumerate(outcomes):
            if outcome == STARTED:
                episode = Episode.empty(episode_ids.item(slot), first_env_index + slot)
                episode.in_evaluation = self._in_evaluation
                self._builders[slot] = _EpisodeBuilder(episode, self._spec)
            self._builders[slot].observe(columns, row, _ENDS.get(outcome))

    def add_actions(self, slots: Array, actions: Columns) -> None:
        for row, slot in enumerate(slots.tolist()):
            self._builders[slot].act(actions, row)

    def end(self, slots: Array, end: End) -> None:
        for slot in slots.tolist():
            self[slot].end = end


class _EpisodeBuilder:
    """A very long episode keeps only its latest steps, and `Episode.start` says how many have gone."""

    def __init__(self, episode: Episode, spec: EnvSpec) -> None:
        self.episode, self._spec = episode, spec
        self._size = 0
        leaves = (*spec.observation.leaves, *spec.action.leaves)
        self._columns = {leaf.name: np.empty((_FIRST_ROWS, *leaf.shape), leaf.dtype) for leaf in leaves}
        self._columns[_REWARD] = np.empty(_FIRST_ROWS)

    def observe(self, columns: Columns, row: int, end: End | None) -> None:
        if self._size == len(self._columns[_REWARD]):
            self._make_room()
        for name, column in columns.items():
            self._columns[name][self._size] = column[row]
        self._size = size = self._size + 1
        episode, held = self.episode, self._columns
        observed, acted = self._spec.observation, self._spec.action
        episode.observations = observed.nest({leaf.name: held[leaf.name][:size] for leaf in observed.leaves})
        episode.actions = acted.nest({leaf.name: held[leaf.name][: size - 1] for leaf in acted.leaves})
        episode.rewards = held[_REWARD][1:size]
        episode.end = end

    def act(self, actions: Columns, row: int) -> None:
        for name, column in actions.items():
            self._columns[name][self._size - 1] = column[row]

    def _make_room(self) -> None:
        """In new arrays, so that what a callback has kept stays as it was."""
        is_long = sum(column.nbytes for column in self._columns.values()) > _MAX_BYTES
        dropped = self._size // 2 if is_long else 0
        self._columns = {
            name: np.resize(old[dropped:], (2 * (len(old) - dropped), *old.shape[1:]))
            for name, old in self._columns.items()
        }
        self.episode.start += dropped
        self._size -= dropped
