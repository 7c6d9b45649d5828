"""Line charts in Braille dots, which give a cell two columns and four rows, and their axes."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from asyncrl_tui.drawing.text import Line, Span, merge_spans
from asyncrl_tui.formatting import compact, duration
from asyncrl_tui.run.series import Axis, Point

_BLANK = 0x2800
_DOTS = ((0x40, 0x04, 0x02, 0x01), (0x80, 0x20, 0x10, 0x08))
"""By column, and by row from the bottom."""
_CELLS_PER_TICK = 9
_TIME_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200)
_DAY_S = 86_400
_FINE_FACTORS = (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 15)
_HALF_ROW = 3 / 8
"""From the middle of a row to its outermost dot, in rows."""


class Trace(NamedTuple):
    """The means make the line. Behind it, a paler band reaches to each low and high."""

    points: Sequence[Point]
    style: str
    end_symbol: str = "●"
    """Marks the newest point."""


class Marker(NamedTuple):
    x: float
    y: float
    span: Span


class Scale(NamedTuple):
    low: float
    high: float
    ticks: dict[float, str]

    def position(self, value: float, size: int) -> int:
        """Which of `size` positions is nearest to `value`."""
        return min(size - 1, max(0, round((value - self.low) / (self.high - self.low) * (size - 1))))


def smoothed(points: Sequence[Point], weight: float) -> list[Point]:
    """An exponential moving average, corrected for its start. The raw values stay in the band."""
    result = []
    total = total_weight = 0.0
    for x, mean, low, high in points:
        total = weight * total + mean
        total_weight = weight * total_weight + 1
        result.append(Point(x, total / total_weight, low, high))
    return result


def plot(
    traces: Sequence[Trace],
    width: int,
    height: int,
    axis: Axis = "steps",
    markers: Sequence[Marker] = (),
    from_zero: bool = False,
) -> list[Line]:
    """There must be at least one point or mark."""
    rows = height - 1
    points = [point for trace in traces for point in trace.points]
    points += [Point(x, y, y, y) for x, y, _ in markers]
    xs, _, lows, highs = zip(*points, strict=True)
    if rows < 2:
        return []
    y = value_scale(0 if from_zero and min(lows) > 0 else min(lows), max(highs), rows)
    margin = max(map(len, y.ticks.values()))
    columns = width - margin - 2
    if columns < 4:
        return []
    x = (steps_scale if axis == "steps" else time_scale)(min(xs), max(xs), columns // _CELLS_PER_TICK)

    canvas = _Canvas(x, y, columns, rows)
    for trace in traces:
        canvas.draw(trace)
    for trace in traces:
        last = trace.points[-1]
        canvas.marker(Marker(last.x, last.mean, (trace.end_symbol, f"bold {trace.style}")))
    for marker in markers:
        canvas.marker(marker)

    labels = {y.position(value, 4 * rows) // 4: label for value, label in y.ticks.items()}
    lines: list[Line] = [
        [
            (labels.get(row, "").rjust(margin), "muted"),
            (" ┤" if row in labels else " │", "faint"),
            *canvas.line(row, ("┈", "grid") if row in labels else (" ", "")),
        ]
        for row in reversed(range(rows))
    ]
    return [*lines, [(" " * (margin + 2) + _x_labels(x, columns), "muted")]]


def _x_labels(x: Scale, columns: int) -> str:
    text = ""
    for value, label in x.ticks.items():
        start = min(columns - len(label), max(0, x.position(value, columns) - len(label) // 2))
        if not text or start > len(text):
            text = text.ljust(start) + label
    return text


class _Canvas:
    def __init__(self, x: Scale, y: Scale, columns: int, rows: int) -> None:
        self._x, self._y = x, y
        self._width, self._height = 2 * columns, 4 * rows
        self._cells: list[dict[int, tuple[int, str]]] = [{} for _ in range(rows)]
        self._markers: list[dict[int, Span]] = [{} for _ in range(rows)]

    def draw(self, trace: Trace) -> None:
        pooled: dict[int, list[Point]] = {}
        for point in trace.points:  # by position and not by order, since a resumed run goes back a little
            pooled.setdefault(self._x.position(point.x, self._width), []).append(point)
        band, line = [], []
        for column, points in sorted(pooled.items()):
            _, means, lows, highs = zip(*points, strict=True)
            mean = self._level(sum(means) / len(means))
            band.append((column, self._level(min(lows)), self._level(max(highs))))
            line.append((column, mean, mean))
        if band != line:
            self._stroke(band, f"pale {trace.style}")
        self._stroke(line, trace.style)

    def marker(self, marker: Marker) -> None:
        self._markers[self._level(marker.y) // 4][self._x.position(marker.x, self._width) // 2] = marker.span

    def line(self, row: int, empty: Span) -> Line:
        cells = [empty] * (self._width // 2)
        for column, (dots, style) in self._cells[row].items():
            cells[column] = chr(_BLANK + dots), style
        for column, span in self._markers[row].items():
            cells[column] = span
        return merge_spans(cells)

    def _level(self, value: float) -> int:
        return self._y.position(value, self._height)

    def _stroke(self, ranges: list[tuple[int, int, int]], style: str) -> None:
        """Fill each column's range, and join it to the one before."""
        self._fill(*ranges[0], style)
        for (left, low, high), (right, next_low, next_high) in pairwise(ranges):
            below, above = low, high
            for column in range(left + 1, right + 1):
                share = (column - left) / (right - left)
                bottom, top = round(low + share * (next_low - low)), round(high + share * (next_high - high))
                self._fill(column, min(bottom, above + 1), max(top, below - 1), style)
                below, above = bottom, top

    def _fill(self, column: int, bottom: int, top: int, style: str) -> None:
        """A cell has one colour, so a new style clears it."""
        cell = column // 2
        dots = _DOTS[column % 2]
        for level in range(bottom, top + 1):
            cells = self._cells[level // 4]
            before, old_style = cells.get(cell, (0, style))
            cells[cell] = (before if old_style == style else 0) | dots[level % 4], style


def value_scale(low: float, high: float, rows: int) -> Scale:
    """The tightest scale whose ticks are round numbers in the middles of evenly spaced rows."""
    low, high = _widen(low, high)
    scales = []
    for rows_per_tick in (2,) if rows < 8 else (2, 3) if rows < 16 else (3, 4, 5):
        step = _round_up((high - low) / rows * rows_per_tick, _FINE_FACTORS)
        while True:
            unit = step / rows_per_tick
            first = math.floor(low / unit + _HALF_ROW)
            bottom, top = (first - _HALF_ROW) * unit, (first + rows - 1 + _HALF_ROW) * unit
            if top >= high:
                break
            step = _round_up(step * 1.1, _FINE_FACTORS)
        scales.append(Scale(bottom, top, _ticks(bottom, top, step, compact)))
    return min(scales, key=lambda scale: scale.high - scale.low)


def steps_scale(low: float, high: float, max_gaps: int) -> Scale:
    low, high = _widen(low, high)
    return Scale(low, high, _ticks(low, high, _round_up(max(1, (high - low) / max(1, max_gaps))), compact))


def time_scale(low: float, high: float, max_gaps: int) -> Scale:
    low, high = _widen(low, high)
    least = (high - low) / max(1, max_gaps)
    step = next((step for step in _TIME_STEPS_S if step >= least), _DAY_S * math.ceil(least / _DAY_S))
    return Scale(low, high, _ticks(low, high, step, lambda value, _: _short_duration(value)))


def _widen(low: float, high: float) -> tuple[float, float]:
    """A flat line needs some room around it."""
    if high - low > max(1e-6 * max(abs(low), abs(high)), 1e-100):
        return low, high
    return (low - abs(low) / 10, high + abs(high) / 10) if abs(high) > 1e-90 else (0, 1)


def _round_up(size: float, factors: tuple[float, ...] = (1, 2, 2.5, 5, 10, 20)) -> float:
    power: float = 10.0 ** math.floor(math.log10(size))
    return next(factor * power for factor in factors if factor * power >= size)


def _ticks(
    low: float, high: float, step: float, format_label: Callable[[float, int], str]
) -> dict[float, str]:
    values = [n * step for n in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]
    digits = max(3, 2 + math.floor(math.log10(max(abs(low), abs(high), step) / step)))
    return {value: format_label(value, digits) for value in values}


def _short_duration(seconds: float) -> str:
    parts = [part for part in duration(seconds).split() if not part.startswith("00")]
    return " ".join(parts).removesuffix(" 0h")
