"""Tells callbacks about a runner's episodes, in the same order for one agent or many."""

from asyncrl.callbacks import Hooks, custom_metrics
from asyncrl.episodes.chunks import Array
from asyncrl.episodes.episode import End
from asyncrl.runners.transcripts import Transcripts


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
