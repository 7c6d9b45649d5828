"""The row of tabs."""

from collections.abc import Callable, Sequence

from textual import events
from textual.message import Message

from asyncrl_tui.drawing.ink import Line, Picture, Span, width_of
from asyncrl_tui.widgets.panel import Panel


class Tabs(Panel):
    class Clicked(Message):
        def __init__(self, index: int) -> None:
            super().__init__()
            self.index = index

    def __init__(self, labels: Callable[[], Sequence[tuple[str, Span | None]]]) -> None:
        """`labels` gives each tab's name, and a badge if it calls for attention."""
        super().__init__(self._draw_tabs, ground="raised")
        self._labels = labels
        self.active = 0

    def on_click(self, event: events.Click) -> None:
        x = event.x
        for index, tab in enumerate(self._tabs()):
            if (x := x - width_of(tab)) < 0:
                self.post_message(self.Clicked(index))
                return

    def _draw_tabs(self, width: int, height: int) -> Picture:
        return Picture([[span for tab in self._tabs() for span in tab]])

    def _tabs(self) -> list[Line]:
        tabs = []
        for index, (name, badge) in enumerate(self._labels()):
            tab = [(f" {index + 1} ", "accent"), (f"{name} ", "muted")]
            if badge:
                tab.append((f"{badge[0]} ", badge[1]))
            tabs.append([(text, "bold reverse accent") for text, _ in tab] if index == self.active else tab)
        return tabs
