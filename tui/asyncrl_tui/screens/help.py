"""The keys and the symbols."""

from asyncrl_tui.drawing.ink import Line, flowed
from asyncrl_tui.drawing.marks import SLOT, labelled
from asyncrl_tui.screens.reader import Reader

_KEYS = {
    "Anywhere": {
        "1-5 Tab": "switch view",
        "o": "open another run",
        "t": "dark or light theme",
        "q": "quit; the run goes on",
    },
    "A live run": {
        "p": "pause or resume",
        "c": "save a checkpoint",
        "x": "save and stop",
    },
    "Tables": {
        "↑ ↓ j k": "move",
        "Enter": "open the row",
        "s r": "sort, reverse",
        "/ Esc": "filter, clear it",
    },
    "Metrics": {"+ -": "more, less smoothing", "a": "by steps or by time"},
}
_STATES = {
    "ok": "stepping",
    "recovered": "a fault this minute",
    "stuck": "in an overlong call",
    "blocked": "shares a stuck host",
    "building": "being created",
    "down": "awaits its restart",
    "retired": "given up on",
    "closed": "no longer in use",
}
_COLUMN = 34


def help_screen() -> Reader:
    return Reader("Help", _write, id="help")


def _write(width: int) -> list[Line]:
    lines: list[Line] = []
    for heading, keys in _KEYS.items():
        entries = (
            [(f"{key:<12}", "bold accent"), (f"{meaning:<{_COLUMN - 12}}", "")]
            for key, meaning in keys.items()
        )
        lines += [[(heading, "bold")], *flowed(entries, width, gap=1), []]
    states = (
        [labelled(SLOT[state], f"{state:<10}"), (f"{meaning:<{_COLUMN - 12}}", "")]
        for state, meaning in _STATES.items()
    )
    return [*lines, [("Sub-envs", "bold")], *flowed(states, width, gap=1)]
