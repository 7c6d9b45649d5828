"""A lane whose slots are taken and left as agents come and go."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from asyncrl.envs.mail import Kind
from asyncrl.episodes.chunks import Chunks
from asyncrl.episodes.episode import OPEN, Episode
from asyncrl.runners.lane import Lane


class Label(Struct, gc=False):
    """Whose trajectory one is."""

    episode_id: int
    env_index: int
    agent: str


class Bench:
    def __init__(self, lane: Lane, kind: Kind) -> None:
        self.lane, self.kind = lane, kind
        self._size = len(lane.recorder.latest)
        self._free = list(range(self._size))
        self._labels: dict[int, Label] = {}

    @property
    def is_empty(self) -> bool:
        return not self._labels

    def occupy(self) -> int:
        if not self._free:
            self._free, self._size = list(range(self._size, 2 * self._size)), 2 * self._size
            self.lane.recorder.grow(self._size)
            self.lane.actor.players.grow(self._size)
        return self._free.pop()

    def vacate(self, index: int) -> None:
        self._free.append(index)

    def label(self, index: int, label: Label) -> Episode | None:
        """Label the trajectory that has just begun at `index`. Return its transcript, if those are kept."""
        recorder = self.lane.recorder
        self._labels[recorder.episode_ids.item(index)] = label
        return None if recorder.transcripts is None else self._named(recorder.transcripts[index], label)

    def take(self, *, as_episodes: bool) -> Iterator[tuple[Chunks, list[tuple[Label, Episode]]]]:
        """All that the lane holds. A label goes with the end of its trajectory."""
        for harvest in (
            self.lane.take(self.lane.recorder.steps, as_episodes=as_episodes) if self._labels else ()
        ):
            [(_, _, chunks)] = harvest.chunks
            labels = [self._labels[key] for key in chunks.episode_ids.tolist()]
            for key in chunks.episode_ids[chunks.ends != OPEN].tolist():
                del self._labels[key]
            trajectories = [
                (label, self._named(e, label)) for label, e in zip(labels, harvest.episodes, strict=False)
            ]
            yield replace(chunks, env_indices=np.array([label.env_index for label in labels])), trajectories

    def _named(self, trajectory: Episode, label: Label) -> Episode:
        trajectory.agent, trajectory.policy, trajectory.env_index = (
            label.agent,
            self.lane.name,
            label.env_index,
        )
        return trajectory
