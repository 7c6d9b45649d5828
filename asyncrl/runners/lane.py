"""One policy's part of a runner: its actor, and the record of what it did."""

from collections.abc import Iterator

import numpy as np

from asyncrl.envs.results import Results
from asyncrl.episodes.chunks import Array, Columns, concatenate
from asyncrl.episodes.episode import End
from asyncrl.episodes.score import Score
from asyncrl.policies.player import Decisions
from asyncrl.policies.weights import SOLO, Lineup
from asyncrl.runners.acting import Actor
from asyncrl.runners.collector import Harvest
from asyncrl.runners.recorder import Recorder


class Lane:
    """The whole `Collector` of a single-agent runner. A multi-agent one has a lane for each policy."""

    def __init__(self, actor: Actor, recorder: Recorder, version: int, name: str = SOLO) -> None:
        self.actor, self.recorder, self.name, self._version = actor, recorder, name, version
        self._unrecorded: list[tuple[Array, Decisions]] = []

    async def load(self, lineup: Lineup) -> None:
        self._record_decisions()
        await self.actor.load(lineup.weights.get(self.name, self.actor.weights))
        self._version = lineup.version

    def record(self, results: Results) -> None:
        self.recorder.add(results, self.actor.connect(results))

    async def decide(self, slots: Array) -> Columns:
        rows = self.recorder.latest[slots]
        decisions = await self.actor.decide(slots, *self.recorder.inputs(rows))
        self._unrecorded.append((rows, decisions))
        if self.recorder.transcripts is not None:
            self.recorder.transcripts.acted(slots, decisions.actions)
        return decisions.actions

    def complete(self, slot: int, score: Score, penalty: float | None) -> None:
        score.episode_return += penalty or 0

    def end(self, slots: Array, end: End, *, drop: bool = False) -> None:
        self.recorder.end(slots, end, drop=drop)

    def terminate(self, slots: Array, reward: float) -> None:
        self.record(self.recorder.failed_steps(slots, reward))

    def take(self, steps: int, *, as_episodes: bool) -> Iterator[Harvest]:
        self._record_decisions()
        spec = self.actor.weights.spec
        for chunks in self.recorder.take(steps):
            episodes = chunks.episodes(spec.observation.nest, spec.action.nest) if as_episodes else []
            yield Harvest(chunks.steps, [(self.name, spec, chunks)], episodes)

    def _record_decisions(self) -> None:
        """Done for many ticks at once, which keeps the log-probabilities out of each tick's time."""
        if self._unrecorded:
            rows, parts = zip(*self._unrecorded, strict=True)
            decisions, self._unrecorded = concatenate(parts), []
            self.recorder.add_decisions(
                np.concatenate(rows), decisions, self.actor.log_probs(decisions), self._version
            )
