"""A table with its filter, and any panels about the chosen row."""

from typing import Any, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.widgets import Input

from asyncrl_tui.widgets.panel import Panel
from asyncrl_tui.widgets.table import Table


class Listing(Vertical):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("slash", "filter", "filter"),
        Binding("escape", "clear_filter", show=False),
    ]

    def __init__(self, table: Table[Any]) -> None:
        super().__init__()
        self._table = table
        self._box = Input(
            placeholder="Type to filter. Enter keeps it, Esc clears it.", compact=True, max_length=100
        )

    def compose_around(self) -> ComposeResult:
        """The table, and whatever goes around it."""
        yield self._table

    def compose(self) -> ComposeResult:
        yield from self.compose_around()
        yield self._box

    def redraw(self) -> None:
        self._table.redraw()  # first, since it decides which row the others show
        self.on_table_moved()

    def enter(self) -> None:
        """Take the keys."""
        self._box.display = False
        self.screen.set_focus(self._table)
        self.call_after_refresh(self.redraw)

    def on_table_moved(self) -> None:
        for panel in self.query(Panel):
            if panel is not self._table:
                panel.redraw()

    def action_filter(self) -> None:
        self._box.display = True
        self.screen.set_focus(self._box)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """With no filter to clear, Esc is left to the screen."""
        return action != "clear_filter" or self._box.display or bool(self._box.value)

    def action_clear_filter(self) -> None:
        self._box.value = ""
        self.enter()

    def on_input_changed(self, event: Input.Changed) -> None:
        self._table.set_filter(event.value)

    def on_input_submitted(self) -> None:
        self.enter()
