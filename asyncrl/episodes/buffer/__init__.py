"""A replay buffer of episodes, in NumPy alone."""

from asyncrl.episodes.buffer.buffer import EpisodesBuffer, Sequences, Transitions

__all__ = ["EpisodesBuffer", "Sequences", "Transitions"]
