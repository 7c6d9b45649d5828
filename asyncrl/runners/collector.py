"""The part of a runner that differs between one agent and many."""

from collections.abc import Iterator
from typing import Protocol

from msgspec import Struct

from asyncrl.envs.results import Results
from asyncrl.envs.spaces import EnvSpec
from asyncrl.episodes.chunks import Array, Chunks, Columns
from asyncrl.episodes.codec import encode
from asyncrl.episodes.episode import End, Episode
from asyncrl.episodes.score import Score
from asyncrl.policies.weights import Lineup
from asyncrl.runners.recorder import Recorder


class Delivery(Struct):
    """What goes on the learner's queue."""

    env_steps: int
    messages: list[tuple[str, EnvSpec, bytes]]
    """A policy's name, its spaces, and its chunks in the wire format."""

    @property
    def size(self) -> int:
        return sum(len(message) for _, _, message in self.messages)


class Harvest(Struct):
    """Steps that have been taken out of a runner."""

    env_steps: int
    chunks: list[tuple[str, EnvSpec, Chunks]]
    """For each policy that learns."""
    episodes: list[Episode]
    """The same steps as users see them, if they were asked for."""

    def encoded(self) -> Delivery:
        return Delivery(self.env_steps, [(name, spec, encode(chunks)) for name, spec, chunks in self.chunks])


class Collector(Protocol):
    """Chooses the actions of a runner's slots, and records what comes of them."""

    recorder: Recorder
    """Has a row for each result of each slot."""

    async def load(self, lineup: Lineup) -> None: ...

    def record(self, results: Results) -> None: ...

    async def decide(self, slots: Array) -> Columns:
        """The actions to send."""

    def complete(self, slot: int, score: Score, penalty: float | None) -> None:
        """Add what only the collector knows to an episode's score.

        One that a fault has interrupted has a `penalty` for each who still plays, and is yet to be ended.
        """

    def end(self, slots: Array, end: End, *, drop: bool = False) -> None:
        """End these slots' episodes where they stand. `drop` discards their steps that are still held."""

    def terminate(self, slots: Array, reward: float) -> None:
        """Complete these slots' failed steps as terminal ones that lead nowhere."""

    def take(self, steps: int, *, as_episodes: bool) -> Iterator[Harvest]:
        """Remove the oldest `steps` env steps. The iterator must be exhausted."""
