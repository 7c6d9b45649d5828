"""The connector that brings observations to mean 0 and deviation 1, whatever their units.

No threshold here is absolute, so scaling or shifting the observations changes nothing. A value counts for at
most 10 deviations, so an outlier cannot distort the statistics. A range that moves for good replaces them.
"""

import math
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.compute.tensors import Tensors, to_arrays, to_tensors
from asyncrl.envs.spaces import BoxLeaf, ImageLeaf, Leaf, Space
from asyncrl.episodes.chunks import Array, Chunks, Columns
from asyncrl.episodes.episode import End
from asyncrl.events import Event, Note, RunWarning
from asyncrl.policies.connectors import Connector

_LIMIT = 10.0
"""In deviations, as are the next three."""
_WARNING = 1e4
_MOVED_AWAY = 30.0
_SHRUNK_RANGE = 0.1
_TAIL_SHARE = 0.02
_REMEMBERED_STEPS = 1e6
_WINDOW_STEPS, _ENDLESS_STEPS = 2048, 1000
_SAMPLE_ROWS, _FEWEST_SAMPLE_ROWS, _SAMPLE_BYTES = 256, 64, 4 << 20
_BLOCK_NUMBERS = 1 << 18

Numbers = TypeVar("Numbers", Tensor, Array)
Statistics = dict[str, tuple[Tensor, Tensor]]
"""For each leaf, the factor and the offset."""


class Normalize(Connector):
    """Normalises each number of each leaf that has no scale of its own, in float64, and then narrows it."""

    variance_floor = 0.0

    def bind(self, observations: Space, actions: Space) -> Space:
        leaves = [leaf for leaf in observations.leaves if _has_no_scale(leaf)]
        self._scales = {leaf.name: _Scale(leaf, self.variance_floor) for leaf in leaves}
        self.reads, self.scales = list(self._scales), nn.ModuleList(self._scales.values())
        ends = pairwise([0, *accumulate(leaf.size for leaf in leaves)])
        self._parts = {name: slice(*pair) for name, pair in zip(self._scales, ends, strict=True)}
        row_bytes = max(1, sum(leaf.nbytes for leaf in leaves))
        self._window = _Window(min(_SAMPLE_ROWS, max(_FEWEST_SAMPLE_ROWS, _SAMPLE_BYTES // row_bytes)))
        return observations

    def forward(self, columns: Tensors) -> Tensors:
        return {
            name: _normalized(columns[name], s.factor, s.offset).float() for name, s in self._scales.items()
        }

    def for_arrays(self) -> Callable[[Columns], Columns]:
        """`forward`, with the statistics as they stand. A tick pays by the call, so the leaves are joined."""
        if self._forward_hooks or self._forward_pre_hooks or not self._scales:
            return lambda columns: to_arrays(self(to_tensors(columns)))
        factor = np.concatenate([scale.factor.numpy() for scale in self._scales.values()], axis=None)
        offset = np.concatenate([scale.offset.numpy() for scale in self._scales.values()], axis=None)

        def normalize(columns: Columns) -> Columns:
            rows = len(columns[next(iter(self._parts))])
            flat = [columns[name].reshape(rows, part.stop - part.start) for name, part in self._parts.items()]
            joined = _normalized(np.concatenate(flat, 1), factor, offset)
            return {
                name: joined[:, part].astype(np.float32).reshape(columns[name].shape)
                for name, part in self._parts.items()
            }

        return normalize

    def statistics(self) -> Statistics:
        """A copy of them as they stand, for `normalize_batch`. It is empty until there are some."""
        return {name: (s.factor.clone(), s.offset.clone()) for name, s in self._scales.items() if s.count}

    def learn_from(self, columns: Columns, chunks: Chunks) -> list[Event]:
        if not self._scales:
            return []
        rows, events = chunks.step_rows, list[Event]()
        self._window.add(columns, rows, chunks)
        for name, scale in self._scales.items():
            events += scale.update(columns[name], rows, self._window.sample(name))
        if self._window.is_full:
            for name, scale in self._scales.items():
                events += scale.follow(self._window.sample(name))
            self._window.clear()
        return events


def normalize_batch(columns: Tensors, statistics: Statistics, *, may_overwrite: bool = False) -> Tensors:
    """The columns, with those that have statistics normalised."""
    columns = columns.copy()
    for name, (factor, offset) in statistics.items():
        raw = columns[name]
        if not (may_overwrite and raw.dtype is torch.float32):
            columns[name] = torch.empty_like(raw, dtype=torch.float32)
        for block in _blocks(len(raw), factor.numel()):
            columns[name][block] = _normalized(raw[block], factor, offset)
    return columns


def _normalized(x: Numbers, factor: Numbers, offset: Numbers) -> Numbers:
    """In float64."""
    scaled = x * factor
    scaled += offset
    return scaled.clip(-_LIMIT, _LIMIT)


class _Window:
    """A random sample of the latest steps. It spans a whole episode, so it shows every phase of one."""

    def __init__(self, size: int) -> None:
        self._size, self._random = size, np.random.default_rng(0)
        self._rows: Columns = {}
        self._is_episodic = False
        self.clear()

    def clear(self) -> None:
        self._keys = np.zeros(0)
        self._steps = 0
        self._first_steps: dict[int, int] = {}
        self._spans_episode = False

    @property
    def is_full(self) -> bool:
        return self._spans_episode and self._steps >= _WINDOW_STEPS

    def sample(self, name: str) -> Array:
        return self._rows[name][: len(self._keys)]

    def add(self, columns: Columns, rows: Array, chunks: Chunks) -> None:
        held = len(self._keys)
        keys = np.concatenate([self._keys, self._random.random(len(rows))])
        kept = np.sort(keys.argpartition(min(self._size, len(keys) - 1))[: self._size])
        new = kept[kept >= held]
        # Each new row takes the place of one that leaves, or else a place that is still empty.
        is_free = np.ones(len(kept), bool)
        is_free[kept[kept < held]] = False
        places = np.flatnonzero(is_free)
        for name, column in columns.items():
            if name not in self._rows:
                self._rows[name] = np.empty((self._size, *column.shape[1:]), column.dtype)
            self._rows[name][places] = column[rows[new - held]]
        self._keys = keys[: len(kept)]
        self._keys[places] = keys[new]
        self._steps += len(rows)
        self._spans_episode = self._spans_episode or self._completes_episode(chunks)

    def _completes_episode(self, chunks: Chunks) -> bool:
        """Where episodes never end, a long stretch of one stands in."""
        has_ended = (chunks.ends == End.TERMINATED.code) | (chunks.ends == End.TRUNCATED.code)
        self._is_episodic |= bool(has_ended.any())
        parts = chunks.episode_ids, chunks.starts, chunks.starts + chunks.lengths, has_ended
        for episode_id, start, stop, ended in zip(*(part.tolist() for part in parts), strict=True):
            first = self._first_steps.setdefault(episode_id, start)
            if (ended and first == 0) or (not self._is_episodic and stop - first >= _ENDLESS_STEPS):
                return True
        return False


class _Scale(nn.Module):
    """The statistics of one leaf. A number that has never varied is given as 0."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    factor: Tensor
    offset: Tensor

    def __init__(self, leaf: Leaf, variance_floor: float) -> None:
        super().__init__()
        self._name, self._floor = leaf.name, variance_floor
        # The last two have a batch axis, since a tensor with no axes would not widen the observation.
        shapes = {"count": (), "mean": leaf.shape, "variance": leaf.shape}
        for name, shape in (shapes | dict.fromkeys(("factor", "offset"), (1, *leaf.shape))).items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))
        self._lowest: Array | float = math.inf
        self._highest: Array | float = -math.inf
        """Of all the steps in the window."""
        self._was_unfit: Array | bool = False
        self._has_warned = False

    def update(self, column: Array, rows: Array, sample: Array) -> list[Event]:
        mean, variance = self.mean.numpy(), self.variance.numpy()
        if not self.count:
            mean[...], variance[...] = _robust_moments(sample)
        limit = np.where(variance > 0, _LIMIT * np.sqrt(variance), np.inf)
        total: Array | float = 0.0
        squares: Array | float = 0.0
        for block in _blocks(len(rows), mean.size):
            # NumPy reduces quickest along the axis that is contiguous, so that should be the longer one.
            values = column.take(rows[block], 0)
            values = np.asarray(values, np.float64, order="F" if len(values) > mean.size else "C")
            self._lowest = np.minimum(self._lowest, values.min(0))
            self._highest = np.maximum(self._highest, values.max(0))
            values -= mean
            np.minimum(np.maximum(values, -limit, out=values), limit, out=values)
            total += values.sum(0)
            squares += np.square(values, out=values).sum(0)
        warnings = self._outlier_warnings(mean, limit * (_WARNING / _LIMIT))

        count = min(self.count.item(), _REMEMBERED_STEPS) + len(rows)
        shift = total / count
        variance[...] = np.maximum(0, (1 - len(rows) / count) * variance + squares / count - shift**2)
        mean += shift
        self.count.fill_(count)
        self._refresh()
        return warnings

    def follow(self, sample: Array) -> list[Event]:
        """At a window's end. Numbers that two windows in a row show to have moved take this one's moments."""
        mean, variance = self.mean.numpy(), self.variance.numpy()
        new_mean, new_variance = _robust_moments(sample)
        has_left = new_variance + (new_mean - mean) ** 2 > _MOVED_AWAY**2 * variance
        has_shrunk = (self._highest - self._lowest) ** 2 < _SHRUNK_RANGE**2 * variance
        is_unfit = (has_left | has_shrunk) & (new_variance > 0)
        has_moved = is_unfit & self._was_unfit
        self._lowest, self._highest, self._was_unfit = math.inf, -math.inf, is_unfit & ~has_moved
        if not has_moved.any():
            return []
        np.copyto(mean, new_mean, where=has_moved)
        np.copyto(variance, new_variance, where=has_moved)
        self._refresh()
        numbers = f"{np.count_nonzero(has_moved)} of the {mean.size} numbers in {self._name}"
        return [Note(message=f"{numbers} have moved to another range, and the normaliser has followed")]

    def _outlier_warnings(self, mean: Array, bound: Array) -> list[Event]:
        furthest = np.where(self._highest - mean > mean - self._lowest, self._highest, self._lowest)
        outliers = furthest[np.abs(furthest - mean) > bound]
        if self._has_warned or not outliers.size:
            return []
        self._has_warned = True
        problem = f"{self._name} held {outliers[0]:g}, which is over {_WARNING:,.0f} deviations from its mean"
        return [RunWarning(message=f"{problem}. Such outliers are clipped to {_LIMIT:g} deviations")]

    def _refresh(self) -> None:
        variance = self.variance.numpy() + self._floor
        factor = np.where(variance > 0, variance, np.inf) ** -0.5
        self.factor.numpy()[0], self.offset.numpy()[0] = factor, -self.mean.numpy() * factor


def _robust_moments(sample: Array) -> tuple[Array, Array]:
    """The mean and variance, with each value held to within reach of the bulk. Rare flags count in full."""
    numbers = sample.reshape(len(sample), -1)
    tail = min(math.ceil(_TAIL_SHARE * len(sample)), (len(sample) - 1) // 4)
    mean, variance = np.empty((2, numbers.shape[1]))
    for block in _blocks(numbers.shape[1], len(sample)):
        ordered = np.sort(numbers[:, block], 0).astype(np.float64)
        low, spread = ordered[tail], ordered[-1 - tail] - ordered[tail]
        reach = np.where(spread > 0, 2 * spread, np.inf)
        above_low = (ordered - low).clip(-reach, spread + reach)
        mean[block], variance[block] = low + above_low.mean(0), above_low.var(0)
    return mean.reshape(sample.shape[1:]), variance.reshape(sample.shape[1:])


def _blocks(rows: int, numbers: int) -> Iterator[slice]:
    """Few enough rows at a time that their float64 copies stay small."""
    size = max(1, _BLOCK_NUMBERS // max(1, numbers))
    return (slice(start, start + size) for start in range(0, rows, size))


def _has_no_scale(leaf: Leaf) -> bool:
    is_plain_box = isinstance(leaf, BoxLeaf) and not leaf.is_mask
    return is_plain_box or (isinstance(leaf, ImageLeaf) and leaf.peak is None)
