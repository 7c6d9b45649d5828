"""The dialogs: scrolling text for the help and for incidents, and the question before a stop."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.geometry import Size
from textual.screen import ModalScreen
from textual.scroll_view import ScrollView
from textual.strip import Strip

from asyncrl_tui.drawing.incidents import incident_details
from asyncrl_tui.drawing.symbols import SLOT_SYMBOLS, labelled
from asyncrl_tui.drawing.text import Line, Picture, fit, flow
from asyncrl_tui.formatting import printable
from asyncrl_tui.run.incidents import Incident
from asyncrl_tui.widgets.panel import Panel, strip_of

DrawLines = Callable[[int], list[Line]]
"""Takes a width."""
_KEYS = {
    "Anywhere": {
        "1-5 Tab": "switch view",
        "o": "open another run",
        "t": "dark or light theme",
        "q": "quit; the run goes on",
    },
    "A live run": {"p": "pause or resume", "c": "save a checkpoint", "x": "save and stop"},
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
_HELP_COLUMN_WIDTH = 34


class Page(ScrollView, can_focus=True):
    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("k", "scroll_up", show=False),
        Binding("j", "scroll_down", show=False),
        Binding("g", "scroll_home", show=False),
        Binding("G", "scroll_end", show=False),
    ]

    def __init__(self, draw: DrawLines) -> None:
        super().__init__()
        self._draw_lines = draw
        self._lines: list[Line] = []

    def on_resize(self) -> None:
        self._lines = self._draw_lines(self.size.width - 2)  # the scrollbar, and a gap
        self.styles.max_height = len(self._lines) + self.styles.gutter.height
        self.virtual_size = Size(0, len(self._lines))
        self.refresh(layout=True)

    def render_line(self, y: int) -> Strip:
        y += self.scroll_offset.y
        return strip_of(self._lines[y] if y < len(self._lines) else [], self.size.width, self)


class TextDialog(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,enter,q,question_mark", "dismiss"),
        Binding("y", "copy"),
    ]

    def __init__(self, title: str, draw: DrawLines, *, to_copy: str = "", id: str | None = None) -> None:
        super().__init__(id=id)
        self._heading = title
        self._draw_lines = draw
        self._to_copy = to_copy

    def compose(self) -> ComposeResult:
        page = Page(self._draw_lines)
        page.border_title = Content(self._heading)
        page.border_subtitle = f"↑↓ scroll · {'y copy · ' if self._to_copy else ''}Esc close"
        yield page

    def action_copy(self) -> None:
        if self._to_copy:
            self.app.copy_to_clipboard(self._to_copy)
            self.notify("Sent to the terminal's clipboard.")


def incident_dialog(incident: Incident) -> TextDialog:
    event = incident.event
    text = printable("\n\n".join(filter(None, [event.message, event.traceback, event.output])))
    return TextDialog(incident.what.capitalize(), partial(incident_details, incident), to_copy=text)


def help_dialog() -> TextDialog:
    return TextDialog("Help", _draw_help, id="help")


def _draw_help(width: int) -> list[Line]:
    lines: list[Line] = []
    for heading, keys in _KEYS.items():
        entries = (
            [(f"{key:<12}", "bold accent"), (f"{meaning:<{_HELP_COLUMN_WIDTH - 12}}", "")]
            for key, meaning in keys.items()
        )
        lines += [[(heading, "bold")], *flow(entries, width, gap=1), []]
    states = (
        [labelled(SLOT_SYMBOLS[state], f"{state:<10}"), (f"{meaning:<{_HELP_COLUMN_WIDTH - 12}}", "")]
        for state, meaning in _STATES.items()
    )
    return [*lines, [("Sub-envs", "bold")], *flow(states, width, gap=1)]


class ConfirmStop(ModalScreen[bool]):
    """Only y agrees, so that no slip of Enter ends a night's run."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y,Y", "dismiss(True)"),
        Binding("n,N,escape,q,enter", "dismiss(False)"),
    ]

    def __init__(self, run_name: str) -> None:
        super().__init__()
        self._run_name = run_name

    def compose(self) -> ComposeResult:
        yield Panel(self._draw)

    def _draw(self, width: int, height: int) -> Picture:
        lines = [
            [("Stop ", ""), (self._run_name, "bold"), ("?", "")],
            [("It saves a checkpoint, and can be resumed.", "muted")],
            [],
            [
                (" y ", "bold reverse bad"),
                (" stop it      ", ""),
                (" n ", "bold reverse accent"),
                (" go on", ""),
            ],
        ]
        return Picture([fit(line, width, "^") for line in lines], "Stop the run")
