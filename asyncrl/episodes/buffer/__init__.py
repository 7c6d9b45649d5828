"""A replay buffer of episodes, in NumPy alone."""

from asyncrl.episodes.buffer.buffer import EpisodesBuffer
from asyncrl.episodes.buffer.samples import Sequences, Transitions

__all__ = ["EpisodesBuffer", "Sequences", "Transitions"]
