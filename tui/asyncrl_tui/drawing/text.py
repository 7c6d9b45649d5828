"""Lines of styled text, and how to fit them to a width."""

import textwrap
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

Span = tuple[str, str]
"""Text and its style: words such as "bold bad", which the theme gives a meaning."""
Line = list[Span]

_LEVELS = "▁▂▃▄▅▆▇█"


class Picture(NamedTuple):
    lines: list[Line]
    title: str = ""
    caption: str = ""
    """These two go in the border."""


def width_of(line: Line) -> int:
    return sum(cell_len(text) for text, _ in line)


def fit(line: Line, width: int, align: str = "<") -> Line:
    """Exactly `width` cells: padded, or cut with an ellipsis."""
    spare = width - width_of(line)
    if spare >= 0:
        before = {"<": 0, "^": spare // 2, ">": spare}[align]
        return [(" " * before, ""), *line, (" " * (spare - before), "")]
    kept: Line = []
    for text, style in line:
        if (size := cell_len(text)) >= width:
            return [*kept, (set_cell_size(text, width - 1) + "…", style)] if width > 0 else []
        kept.append((text, style))
        width -= size
    return kept


def justified(left: Line, right: Line, width: int) -> Line:
    """One at each edge. The left one is cut if they do not fit."""
    return [*fit(left, width - width_of(right) - 1), (" ", ""), *right]


def join_lines(parts: Iterable[Line], separator: Span = ("   ", "")) -> Line:
    return [span for part in parts for span in (separator, *part)][1:]


def merge_spans(line: Line) -> Line:
    """Join neighbours that have the same style."""
    return [("".join(text for text, _ in run), style) for style, run in groupby(line, lambda span: span[1])]


def flow(parts: Iterable[Line], width: int, gap: int = 3) -> list[Line]:
    """As many parts on each line as fit."""
    lines: list[Line] = []
    for part in parts:
        if lines and width_of(lines[-1]) + gap + width_of(part) <= width:
            lines[-1] += [(" " * gap, ""), *part]
        else:
            lines.append(list(part))
    return lines


def wrapped(line: Line, width: int) -> list[Line]:
    return flow(([(word, style)] for text, style in line for word in text.split()), width, gap=1)


def paragraphs(text: str, width: int, style: str = "") -> list[Line]:
    """Text with its own line breaks and indents kept."""
    lines = (textwrap.wrap(line, max(1, width), break_on_hyphens=False) or [""] for line in text.split("\n"))
    return [[(part, style)] for parts in lines for part in parts]


def placeholder(text: str, width: int, height: int) -> list[Line]:
    """What a panel says in its middle when it has nothing to show."""
    lines = [fit(line, width, "^") for line in wrapped([(text, "muted")], width)]
    return [*([] for _ in range((height - len(lines)) // 2)), *lines]


def bar(share: float | None, width: int, style: str) -> Line:
    """Filled and empty differ in weight too, not only in colour."""
    filled = round(min(1, max(0, share or 0)) * width)
    return [("━" * filled, style), ("─" * (width - filled), "faint")]


def sparkline(values: Sequence[float], width: int) -> str:
    """The last `width` values, on a scale from 0."""
    values = values[-width:] if width > 0 else []
    top = max(values, default=0)
    return "".join(_LEVELS[round(max(0, value) / top * 7) if top > 0 else 0] for value in values)
