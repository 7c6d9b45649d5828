"""A symbol and a style for each state. The symbol or a word always goes with the colour."""

from asyncrl_tui.drawing.text import Span

RUN_SYMBOLS: dict[str, Span] = {
    "loading": ("◌", "muted"),
    "waiting": ("◌", "muted"),
    "live": ("●", "good"),
    "paused": ("‖", "warn"),
    "unresponsive": ("▲", "warn"),
    "finished": ("✓", "accent"),
    "failed": ("✗", "bad"),
    "killed": ("✗", "bad"),
    "missing": ("?", "bad"),
}
SLOT_SYMBOLS: dict[str, Span] = {
    "stuck": ("▲", "bold warn"),
    "down": ("✗", "bold bad"),
    "blocked": ("△", "warn"),
    "retired": ("⊘", "bad"),
    "building": ("◌", "accent"),
    "recovered": ("↻", "second"),
    "ok": ("■", "good"),
    "closed": ("□", "muted"),
}
_INCIDENT: dict[str, Span] = {
    "timeout": ("▲", "warn"),
    "warning": ("!", "warn"),
    "restart": ("↻", "second"),
    "retired": ("⊘", "bad"),
    "note": ("i", "accent"),
}
_EVALUATION: dict[str, Span] = {"complete": ("✓", "good"), "timeout": ("▲", "warn")}
_FAILURE = ("✗", "bad")


def incident_label(kind: str, label: str) -> Span:
    return labelled(_INCIDENT.get(kind, _FAILURE), label)


def evaluation_symbol(status: str) -> Span:
    return _EVALUATION.get(status, _FAILURE)


def labelled(symbol: Span, label: str) -> Span:
    return f"{symbol[0]} {label}", symbol[1]
