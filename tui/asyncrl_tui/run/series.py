"""The history of every logged number, in bounded memory."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import chain, compress
from typing import Any, Literal, NamedTuple

from asyncrl_tui.formatting import one_line
from asyncrl_tui.run.records import LARGEST, Fields

Axis = Literal["steps", "time"]

BUCKETS = 512
MAX_SERIES = 4096
_NUMBERS = {int, float}
_DEEPEST = 3


class Point(NamedTuple):
    """Consecutive values, of which the last was logged at `x`."""

    x: float
    mean: float
    low: float
    high: float


class Series:
    """Values are pooled in buckets, which merge in pairs when there are too many. Extremes survive that."""

    def __init__(self) -> None:
        self.latest, self.count = 0.0, 0
        self._steps, self._seconds, self._sums, self._lows, self._highs = (array("d") for _ in range(5))
        self._stride = 1

    @property
    def low(self) -> float:
        return min(self._lows)

    @property
    def high(self) -> float:
        return max(self._highs)

    @property
    def has_steps(self) -> bool:
        """Whether steps would make an axis. They stand still in a run that has no envs."""
        return self._steps[-1] > 0

    def extend(self, steps: Sequence[float], seconds: Sequence[float], values: Sequence[float]) -> None:
        done = 0
        while done < len(values):
            filled = self.count % self._stride
            if not filled and len(self._sums) == BUCKETS:
                self._merge_pairs()
            part = values[done : done + self._stride - filled]
            done += len(part)
            self.count += len(part)
            total, low, high = sum(part), min(part), max(part)
            if filled:
                del self._steps[-1], self._seconds[-1]
                total += self._sums.pop()
                low, high = min(low, self._lows.pop()), max(high, self._highs.pop())
            self._steps.append(steps[done - 1])
            self._seconds.append(seconds[done - 1])
            self._sums.append(total)
            self._lows.append(low)
            self._highs.append(high)
        self.latest = values[-1]

    def points(self, axis: Axis = "steps") -> list[Point]:
        """Oldest first. The last is always the newest value itself."""
        xs, stride = self._steps if axis == "steps" else self._seconds, self._stride
        means = [total / stride for total in self._sums]
        means[-1] = self.latest
        return list(map(Point, xs, means, self._lows, self._highs))

    def _merge_pairs(self) -> None:
        self._steps, self._seconds = self._steps[1::2], self._seconds[1::2]
        self._sums = array("d", map(float.__add__, self._sums[::2], self._sums[1::2]))
        self._lows = array("d", map(min, self._lows[::2], self._lows[1::2]))
        self._highs = array("d", map(max, self._highs[::2], self._highs[1::2]))
        self._stride *= 2


class Scalars(dict[str, Series]):
    """A series for each name. `queue.fill` is named `queue/fill`, and `metrics.entropy` just `entropy`."""

    def __init__(self) -> None:
        super().__init__()
        self.not_finite: set[str] = set()
        """The names whose newest value was null, NaN or Inf."""
        self.metrics: set[str] = set()
        """The names that came from `metrics`: the algorithm's and the user's."""

    def record(
        self, rows: Sequence[Fields], steps: Sequence[float], seconds: Sequence[float], prefix: str = ""
    ) -> None:
        """Rows are taken a column at a time, which leaves the loops over a day's values to C."""
        for path, values in _columns(rows):
            is_metric = path[0] == "metrics" and len(path) > 1
            name = one_line(prefix + "/".join(path[1:] if is_metric else path), 120)
            usable = None if all_numbers(values) else list(map(is_number, values))
            if name not in self:
                if len(self) >= MAX_SERIES or (usable and not any(usable)):
                    continue
                self[name] = Series()
                if is_metric:
                    self.metrics.add(name)
            if usable is None:
                self[name].extend(steps, seconds, values)
            elif any(usable):
                self[name].extend(*(list(compress(column, usable)) for column in (steps, seconds, values)))
            if values[-1] is None:
                self.not_finite.add(name)
            else:
                self.not_finite.discard(name)

    def under(self, prefix: str) -> dict[str, Series]:
        return {name.removeprefix(prefix): self[name] for name in self if name.startswith(prefix)}


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= LARGEST


def all_numbers(values: Sequence[Any]) -> bool:
    return set(map(type, values)) <= _NUMBERS and min(values) >= -LARGEST and max(values) <= LARGEST


def _columns(rows: Sequence[Fields], *path: str) -> Iterator[tuple[tuple[str, ...], list[Any]]]:
    for key in dict.fromkeys(chain.from_iterable(rows)):
        if not path and key in ("type", "time", "paused", "final"):
            continue
        values = [row.get(key, "") for row in rows]
        if dict not in map(type, values):
            yield (*path, key), values
        elif len(path) < _DEEPEST:
            tables = [value if isinstance(value, dict) else {} for value in values]
            yield from _columns(tables, *path, key)
