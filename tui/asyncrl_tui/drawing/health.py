"""The health map: every sub-env at a glance."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from asyncrl_tui.drawing.ink import Line, Picture, flowed, notice
from asyncrl_tui.drawing.marks import SLOT, labelled
from asyncrl_tui.run.folder import Run
from asyncrl_tui.run.records import Slot
from asyncrl_tui.run.slots import STATES, URGENCY, key_of
from asyncrl_tui.wording import joined

_GROUP = 8


def health_map(run: Run, width: int, height: int, chosen: Slot | None = None) -> Picture:
    """Numbered where there is room. With too many sub-envs, a mark is the worst of several."""
    slots = run.slots
    if not slots:
        return Picture(notice(no_slots(run), width, 1), "Health")
    counts = Counter(slot.state for slot in slots)
    legend = flowed(([labelled(SLOT[s], f"{counts[s]:,} {s}")] for s in STATES if counts[s]), width, gap=2)
    rows = max(1, height - len(legend))
    place = next((i for i, slot in enumerate(slots) if chosen and key_of(slot) == key_of(chosen)), -1)
    digits = len(str(max(slot.env_index for slot in slots)))
    if len(slots) <= rows * (across := max(1, (width + 2) // (digits + 4))):
        lines, pooled = _numbered(slots, place, across, digits), 1
    else:
        lines, pooled = _dense(slots, place, width - digits, rows, digits)
    evaluating = sum(slot.in_evaluation for slot in slots)
    caption = joined(
        [
            f"a mark is the worst of {pooled}" if pooled > 1 else None,
            f"the last {evaluating:,} evaluate" if evaluating else None,
            "as last seen" if run.state.name in ("killed", "missing") else None,
        ]
    )
    return Picture([*legend, *lines], "Health", caption)


def no_slots(run: Run) -> str:
    return "This run has no training envs." if run.setup.num_envs == 0 else "No sub-env has been reported."


def _numbered(slots: Sequence[Slot], chosen: int, across: int, digits: int) -> list[Line]:
    lines: list[Line] = [[] for _ in range(0, len(slots), across)]
    for place, slot in enumerate(slots):
        symbol, style = SLOT[slot.state]
        emphasis = " reverse" * (place == chosen)
        label = f" {slot.env_index:<{digits}}", ("muted" if slot.state == "ok" else style) + emphasis
        lines[place // across] += [("  " * bool(place % across), ""), (symbol, style + emphasis), label]
    return lines


def _dense(slots: Sequence[Slot], chosen: int, width: int, rows: int, digits: int) -> tuple[list[Line], int]:
    """Rows hold whole groups, so that their labels are easy to count from."""

    def across(cell: int) -> int:
        groups = max(1, width // (_GROUP * cell + 1))
        return _GROUP * (groups - groups % 4 if groups > 8 else groups)

    gap = " " if len(slots) <= rows * across(2) else ""
    size = across(1 + len(gap))
    pooled = math.ceil(len(slots) / (rows * size))
    lines: list[Line] = []
    for first in range(0, len(slots), size * pooled):
        cells = [(f"{slots[first].env_index:>{digits}}", "muted")]
        for column, start in enumerate(range(first, min(len(slots), first + size * pooled), pooled)):
            state = min((slot.state for slot in slots[start : start + pooled]), key=URGENCY.__getitem__)
            symbol, style = SLOT[state]
            style = f"pale {style}" if state == "ok" else style  # so that trouble stands out
            style += " reverse" * (start <= chosen < start + pooled)
            cells += [(" " * (column % _GROUP == 0), style.removesuffix(" reverse")), (symbol + gap, style)]
        lines.append(
            [("".join(text for text, _ in run), style) for style, run in groupby(cells, lambda c: c[1])]
        )
    return lines, pooled
