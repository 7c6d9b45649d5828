"""Line charts in Braille dots, which give a cell two columns and four rows."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from asyncrl_tui.drawing.ink import Line, Span
from asyncrl_tui.drawing.scales import Scale, steps_scale, time_scale, value_scale
from asyncrl_tui.run.series import Axis, Point

_BLANK = 0x2800
_DOTS = ((0x40, 0x04, 0x02, 0x01), (0x80, 0x20, 0x10, 0x08))
"""By column, and by row from the bottom."""
_CELLS_A_TICK = 9


class Trace(NamedTuple):
    """The means make the line. Behind it, a paler band reaches to each low and high."""

    points: Sequence[Point]
    style: str
    tip: str = "●"
    """Marks the newest point."""


class Mark(NamedTuple):
    x: float
    y: float
    span: Span


def smoothed(points: Sequence[Point], weight: float) -> list[Point]:
    """An exponential moving average, corrected for its start. The raw values stay in the band."""
    result, total, mass = [], 0.0, 0.0
    for x, mean, low, high in points:
        total, mass = weight * total + mean, weight * mass + 1
        result.append(Point(x, total / mass, low, high))
    return result


def plot(
    traces: Sequence[Trace],
    width: int,
    height: int,
    axis: Axis = "steps",
    marks: Sequence[Mark] = (),
    from_zero: bool = False,
) -> list[Line]:
    """There must be at least one point or mark."""
    rows = height - 1
    points = [point for trace in traces for point in trace.points]
    points += [Point(x, y, y, y) for x, y, _ in marks]
    xs, _, lows, highs = zip(*points, strict=True)
    if rows < 2:
        return []
    y = value_scale(0 if from_zero and min(lows) > 0 else min(lows), max(highs), rows)
    margin = max(map(len, y.ticks.values()))
    columns = width - margin - 2
    if columns < 4:
        return []
    x = (steps_scale if axis == "steps" else time_scale)(min(xs), max(xs), columns // _CELLS_A_TICK)

    canvas = _Canvas(x, y, columns, rows)
    for trace in traces:
        canvas.draw(trace)
    for trace in traces:
        canvas.mark(Mark(trace.points[-1].x, trace.points[-1].mean, (trace.tip, f"bold {trace.style}")))
    for mark in marks:
        canvas.mark(mark)

    labels = {y.place(value, 4 * rows) // 4: label for value, label in y.ticks.items()}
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
        start = min(columns - len(label), max(0, x.place(value, columns) - len(label) // 2))
        if not text or start > len(text):
            text = text.ljust(start) + label
    return text


class _Canvas:
    def __init__(self, x: Scale, y: Scale, columns: int, rows: int) -> None:
        self._x, self._y, self._width, self._height = x, y, 2 * columns, 4 * rows
        self._cells: list[dict[int, tuple[int, str]]] = [{} for _ in range(rows)]
        self._marks: list[dict[int, Span]] = [{} for _ in range(rows)]

    def draw(self, trace: Trace) -> None:
        pooled: dict[int, list[Point]] = {}
        for point in trace.points:  # by position and not by order, since a resumed run goes back a little
            pooled.setdefault(self._x.place(point.x, self._width), []).append(point)
        band, line = [], []
        for column, points in sorted(pooled.items()):
            _, means, lows, highs = zip(*points, strict=True)
            mean = self._level(sum(means) / len(means))
            band.append((column, self._level(min(lows)), self._level(max(highs))))
            line.append((column, mean, mean))
        if band != line:
            self._stroke(band, f"pale {trace.style}")
        self._stroke(line, trace.style)

    def mark(self, mark: Mark) -> None:
        self._marks[self._level(mark.y) // 4][self._x.place(mark.x, self._width) // 2] = mark.span

    def line(self, row: int, empty: Span) -> Line:
        cells = [empty] * (self._width // 2)
        for column, (dots, style) in self._cells[row].items():
            cells[column] = chr(_BLANK + dots), style
        for column, span in self._marks[row].items():
            cells[column] = span
        return [("".join(text for text, _ in run), style) for style, run in groupby(cells, lambda c: c[1])]

    def _level(self, value: float) -> int:
        return self._y.place(value, self._height)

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
        place, dots = column // 2, _DOTS[column % 2]
        for level in range(bottom, top + 1):
            cells = self._cells[level // 4]
            before, old_style = cells.get(place, (0, style))
            cells[place] = (before if old_style == style else 0) | dots[level % 4], style
