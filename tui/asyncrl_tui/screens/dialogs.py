"""A dialog for text that may be longer than the screen."""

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

from asyncrl_tui.drawing.accounts import account
from asyncrl_tui.drawing.ink import Line
from asyncrl_tui.run.incidents import Incident
from asyncrl_tui.widgets.panel import strip_of
from asyncrl_tui.wording import printable

Write = Callable[[int], list[Line]]
"""Takes a width."""


class Page(ScrollView, can_focus=True):
    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("k", "scroll_up", show=False),
        Binding("j", "scroll_down", show=False),
        Binding("g", "scroll_home", show=False),
        Binding("G", "scroll_end", show=False),
    ]

    def __init__(self, write: Write) -> None:
        super().__init__()
        self._write = write
        self._lines: list[Line] = []

    def on_resize(self) -> None:
        self._lines = self._write(self.size.width - 2)  # the scrollbar, and a gap
        self.styles.max_height = len(self._lines) + self.styles.gutter.height
        self.virtual_size = Size(0, len(self._lines))
        self.refresh(layout=True)

    def render_line(self, y: int) -> Strip:
        y += self.scroll_offset.y
        return strip_of(self._lines[y] if y < len(self._lines) else [], self.size.width, self)


class Reader(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,enter,q,question_mark", "dismiss"),
        Binding("y", "copy"),
    ]

    def __init__(self, title: str, write: Write, *, to_copy: str = "", id: str | None = None) -> None:
        super().__init__(id=id)
        self._heading, self._write, self._to_copy = title, write, to_copy

    def compose(self) -> ComposeResult:
        page = Page(self._write)
        page.border_title = Content(self._heading)
        page.border_subtitle = f"↑↓ scroll · {'y copy · ' if self._to_copy else ''}Esc close"
        yield page

    def action_copy(self) -> None:
        if self._to_copy:
            self.app.copy_to_clipboard(self._to_copy)
            self.notify("Sent to the terminal's clipboard.")


def incident_reader(incident: Incident) -> Reader:
    event = incident.event
    text = printable("\n\n".join(filter(None, [event.message, event.traceback, event.output])))
    return Reader(incident.what.capitalize(), partial(account, incident), to_copy=text)
