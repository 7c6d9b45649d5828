"""The health map: the state of every sub-env."""

import math
from collections import Counter
from collections.abc import Sequence

from asyncrl_tui.drawing.symbols import SLOT_SYMBOLS, labelled
from asyncrl_tui.drawing.text import Line, Picture, flow, merge_spans, placeholder
from asyncrl_tui.formatting import joined
from asyncrl_tui.run.folder import Run
from asyncrl_tui.run.records import Slot
from asyncrl_tui.run.slots import STATES, URGENCY, key_of

_GROUP = 8


def health_map(run: Run, width: int, height: int, selected: Slot | None = None) -> Picture:
    """Numbered where there is room. With too many sub-envs, a symbol is the worst of several."""
    slots = run.slots
    if not slots:
        return Picture(placeholder(no_slots(run), width, 1), "Health")
    counts = Counter(slot.state for slot in slots)
    entries = ([labelled(SLOT_SYMBOLS[s], f"{counts[s]:,} {s}")] for s in STATES if counts[s])
    legend = flow(entries, width, gap=2)
    rows = max(1, height - len(legend))
    index = next((i for i, slot in enumerate(slots) if selected and key_of(slot) == key_of(selected)), -1)
    digits = len(str(max(slot.env_index for slot in slots)))
    if len(slots) <= rows * (per_row := max(1, (width + 2) // (digits + 4))):
        lines, per_symbol = _numbered(slots, index, per_row, digits), 1
    else:
        lines, per_symbol = _dense(slots, index, width - digits, rows, digits)
    evaluating = sum(slot.in_evaluation for slot in slots)
    caption = joined(
        [
            f"a symbol is the worst of {per_symbol}" if per_symbol > 1 else None,
            f"the last {evaluating:,} evaluate" if evaluating else None,
            "as last seen" if run.state.name in ("killed", "missing") else None,
        ]
    )
    return Picture([*legend, *lines], "Health", caption)


def no_slots(run: Run) -> str:
    return "This run has no training envs." if run.setup.num_envs == 0 else "No sub-env has been reported."


def _numbered(slots: Sequence[Slot], selected: int, per_row: int, digits: int) -> list[Line]:
    lines: list[Line] = [[] for _ in range(0, len(slots), per_row)]
    for index, slot in enumerate(slots):
        symbol, style = SLOT_SYMBOLS[slot.state]
        emphasis = " reverse" if index == selected else ""
        label = f" {slot.env_index:<{digits}}", ("muted" if slot.state == "ok" else style) + emphasis
        lines[index // per_row] += [("  " if index % per_row else "", ""), (symbol, style + emphasis), label]
    return lines


def _dense(
    slots: Sequence[Slot], selected: int, width: int, rows: int, digits: int
) -> tuple[list[Line], int]:
    """Rows hold whole groups, so that their labels are easy to count from."""

    def per_row(cell: int) -> int:
        groups = max(1, width // (_GROUP * cell + 1))
        return _GROUP * (groups - groups % 4 if groups > 8 else groups)

    gap = " " if len(slots) <= rows * per_row(2) else ""
    size = per_row(1 + len(gap))
    per_symbol = math.ceil(len(slots) / (rows * size))
    lines: list[Line] = []
    for first in range(0, len(slots), size * per_symbol):
        cells = [(f"{slots[first].env_index:>{digits}}", "muted")]
        for column, start in enumerate(range(first, min(len(slots), first + size * per_symbol), per_symbol)):
            state = min((slot.state for slot in slots[start : start + per_symbol]), key=URGENCY.__getitem__)
            symbol, style = SLOT_SYMBOLS[state]
            style = f"pale {style}" if state == "ok" else style  # so that trouble stands out
            cells.append(("" if column % _GROUP else " ", style))
            is_selected = start <= selected < start + per_symbol
            cells.append((symbol + gap, f"{style} reverse" if is_selected else style))
        lines.append(merge_spans(cells))
    return lines, per_symbol
