"""Choosing the actions of a runner's slots, and recording what comes of them."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
from msgspec import Struct

from asyncrl.envs.results import Results
from asyncrl.envs.spaces import EnvSpec
from asyncrl.episodes.chunks import Array, Chunks, Columns, concatenate
from asyncrl.episodes.codec import encode
from asyncrl.episodes.episode import End, Episode
from asyncrl.episodes.results import EpisodeResult
from asyncrl.policies.batched import PolicyOutput
from asyncrl.policies.weights import SINGLE_POLICY, PolicyWeights
from asyncrl.runners.acting import Actor
from asyncrl.runners.recorder import Recorder


class EncodedRollout(Struct):
    """What goes on the learner's queue."""

    env_steps: int
    messages: list[tuple[str, EnvSpec, bytes]]
    """A policy's name, its spaces, and its chunks in the wire format."""

    @property
    def size(self) -> int:
        return sum(len(message) for _, _, message in self.messages)


class Rollout(Struct):
    """Steps that have been taken out of a runner."""

    env_steps: int
    chunks: list[tuple[str, EnvSpec, Chunks]]
    """For each policy that learns."""
    episodes: list[Episode]
    """The same steps as users see them, if they were asked for."""

    def encoded(self) -> EncodedRollout:
        return EncodedRollout(
            self.env_steps, [(name, spec, encode(chunks)) for name, spec, chunks in self.chunks]
        )


class Collector(Protocol):
    """Chooses the actions of a runner's slots, and records what comes of them."""

    recorder: Recorder
    """Has a row for each result of each slot."""

    async def load(self, policies: PolicyWeights) -> None: ...

    def record(self, results: Results) -> None: ...

    async def decide(self, slots: Array) -> Columns:
        """The actions to send."""

    def complete(self, slot: int, score: EpisodeResult, penalty: float | None) -> None:
        """Add what only the collector knows to an episode's score.

        One that a fault has interrupted has a `penalty` for each who still plays, and is yet to be ended.
        """

    def end(self, slots: Array, end: End, *, drop: bool = False) -> None:
        """End these slots' episodes where they stand. `drop` discards their steps that are still held."""

    def terminate(self, slots: Array, reward: float) -> None:
        """Complete these slots' failed steps as terminal ones that lead nowhere."""

    def take(self, steps: int, *, as_episodes: bool) -> Iterator[Rollout]:
        """Remove the oldest `steps` env steps. The iterator must be exhausted."""


class PolicyCollector:
    """The whole `Collector` of a single-agent runner. A multi-agent one has a lane for each policy."""

    def __init__(self, actor: Actor, recorder: Recorder, version: int, name: str = SINGLE_POLICY) -> None:
        self.actor, self.recorder, self.name, self._version = actor, recorder, name, version
        self._unrecorded: list[tuple[Array, PolicyOutput]] = []

    async def load(self, policies: PolicyWeights) -> None:
        self._record_decisions()
        await self.actor.load(policies.weights.get(self.name, self.actor.weights))
        self._version = policies.version

    def record(self, results: Results) -> None:
        self.recorder.add(results, self.actor.connect(results))

    async def decide(self, slots: Array) -> Columns:
        rows = self.recorder.latest[slots]
        decisions = await self.actor.decide(slots, *self.recorder.inputs(rows))
        self._unrecorded.append((rows, decisions))
        if self.recorder.transcripts is not None:
            self.recorder.transcripts.acted(slots, decisions.actions)
        return decisions.actions

    def complete(self, slot: int, score: EpisodeResult, penalty: float | None) -> None:
        score.episode_return += penalty or 0

    def end(self, slots: Array, end: End, *, drop: bool = False) -> None:
        self.recorder.end(slots, end, drop=drop)

    def terminate(self, slots: Array, reward: float) -> None:
        self.record(self.recorder.failed_steps(slots, reward))

    def take(self, steps: int, *, as_episodes: bool) -> Iterator[Rollout]:
        self._record_decisions()
        spec = self.actor.weights.spec
        for chunks in self.recorder.take(steps):
            episodes = chunks.episodes(spec.observation.nest, spec.action.nest) if as_episodes else []
            yield Rollout(chunks.steps, [(self.name, spec, chunks)], episodes)

    def _record_decisions(self) -> None:
        """Done for many ticks at once, which keeps the log-probabilities out of each tick's time."""
        if self._unrecorded:
            rows, parts = zip(*self._unrecorded, strict=True)
            decisions, self._unrecorded = concatenate(parts), []
            self.recorder.add_decisions(
                np.concatenate(rows), decisions, self.actor.log_probs(decisions), self._version
            )
