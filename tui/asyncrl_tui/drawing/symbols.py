"""A symbol and a style for each state. The symbol or a word always goes with the colour."""

from asyncrl_tui.drawing.ink import Span

RUN: dict[str, Span] = {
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
SLOT: dict[str, Span] = {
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


def incident_mark(kind: str) -> Span:
    return _INCIDENT.get(kind, _FAILURE)


def evaluation_mark(status: str) -> Span:
    return _EVALUATION.get(status, _FAILURE)


def labelled(mark: Span, label: str) -> Span:
    return f"{mark[0]} {label}", mark[1]
