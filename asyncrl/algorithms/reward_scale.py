"""The units that an algorithm learns rewards in, and the limit on rewards that seem to be glitches."""

import math

import numpy as np
import torch

from asyncrl.compute.tensors import Tensors
from asyncrl.episodes.chunks import Array, Chunks
from asyncrl.episodes.episode import OPEN
from asyncrl.events import Event, RunWarning

REWARD_STATE = "rewards."
"""How the names of its tensors begin."""

_OUTLIER_FACTOR = 100.0
_RECURRENCES = 3
_PERIOD_STEPS, _PERIOD_EPISODES = 50_000, 100
_STRETCH_STEPS = 1000
"""A long episode counts as several."""


class RewardScale:
    """A reward's size is trusted once three recent episodes have reached it. Till then, it is limited.

    So a glitch does no harm, and a large reward that is real soon counts in full. "Recent" is this period and
    the one before it. The unit is the root mean square of the rewards other than 0.
    """

    def __init__(self, *, has_unit: bool) -> None:
        self._has_unit, self._has_warned = has_unit, False
        self._peaks = np.zeros((2, _RECURRENCES))
        """The largest rewards of each period, each from another episode."""
        self._sources: list[tuple[int, int] | None] = [None] * _RECURRENCES
        self._period = np.zeros(2)
        """Its steps and episodes so far."""
        self._moments = np.zeros(2)
        """The count and the mean square."""

    @property
    def is_known(self) -> bool:
        return bool(self._moments[1])

    @property
    def unit(self) -> float:
        return math.sqrt(self._moments[1]) if self._has_unit and self.is_known else 1.0

    def state(self) -> Tensors:
        arrays = {"peaks": self._peaks, "period": self._period, "moments": self._moments}
        return {REWARD_STATE + name: torch.from_numpy(array) for name, array in arrays.items()}

    def apply(self, rewards: Array, summed: int = 1) -> Array:
        """Rewards as they are trained on. Each may be the sum of several."""
        limit = summed * _OUTLIER_FACTOR * self._trusted()
        scaled: Array = rewards.clip(-limit, limit) / self.unit
        return scaled

    def learn(self, chunks: Chunks) -> list[Event]:
        sizes = np.abs(chunks.rewards)
        self._note_peaks(chunks, sizes)
        if not (nonzero := np.count_nonzero(sizes)):
            return []
        trusted, (count, mean_square) = self._trusted(), self._moments
        squares = np.square(np.minimum(sizes, _OUTLIER_FACTOR * trusted)).sum()
        # The cap lets the unit come down at once when larger rewards have stopped coming.
        self._moments[:] = (
            count + nonzero,
            min((count * mean_square + squares) / (count + nonzero), trusted**2),
        )
        if self._has_warned or sizes.max() <= _OUTLIER_FACTOR * trusted:
            return []
        self._has_warned = True
        message = (
            f"a reward of {chunks.rewards[sizes.argmax()]:g} is an outlier: others reach {trusted:g}. It is "
            f"trained on as {_OUTLIER_FACTOR:g} times that, unless such rewards keep coming"
        )
        return [RunWarning(message=message)]

    def _trusted(self) -> float:
        peaks = sorted((peak for peak in self._peaks.ravel().tolist() if peak), reverse=True)
        return peaks[:_RECURRENCES][-1] if peaks else math.inf

    def _note_peaks(self, chunks: Chunks, sizes: Array) -> None:
        earlier, current = self._peaks
        if (self._period >= (_PERIOD_STEPS, _PERIOD_EPISODES)).all() and current.any():
            earlier[:] = current
            current[:] = self._period[:] = 0
        self._period += chunks.steps, int(np.count_nonzero(chunks.ends != OPEN))
        with_steps = np.flatnonzero(chunks.lengths)
        peaks = np.maximum.reduceat(sizes, (chunks.lengths.cumsum() - chunks.lengths)[with_steps])
        for index in peaks.argsort()[-_RECURRENCES:]:
            chunk = with_steps[index]
            source = chunks.episode_ids.item(chunk), chunks.starts.item(chunk) // _STRETCH_STEPS
            place = self._sources.index(source) if source in self._sources else int(current.argmin())
            if peaks[index] > current[place]:
                current[place], self._sources[place] = peaks[index], source
