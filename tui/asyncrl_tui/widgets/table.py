"""A table that draws only the visible rows, so that a thousand live rows cost little, and its filter."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.message import Message
from textual.widgets import Input

from asyncrl_tui.drawing.text import Line, Picture, Span, fit, join_lines, placeholder
from asyncrl_tui.formatting import joined, one_line
from asyncrl_tui.widgets.panel import Panel

R = TypeVar("R")

_WHEEL_ROWS, _FAR, _WIDE = 3, 10**9, 120


@dataclass(frozen=True)
class Column(Generic[R]):
    title: str
    width: int
    """0 takes what the others leave."""
    cell: Callable[[R], Span]
    key: Callable[[R], Any] | None = None
    """To sort by. Rows for which it is None go last."""
    align: str = "<"
    """Those aligned to the right sort with the largest first."""
    needs_width: int = 0
    """A narrower table leaves this column out."""


class Table(Panel, Generic[R], can_focus=True):
    """The cursor stays on the first row until it is moved, and then on its row, wherever that goes."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", show=False),
        Binding("down,j", "move(1)", show=False),
        Binding("pageup", "page(-1)", show=False),
        Binding("pagedown", "page(1)", show=False),
        Binding("home,g", f"move(-{_FAR})", show=False),
        Binding("end,G", f"move({_FAR})", show=False),
        Binding("enter", "open", "open"),
        Binding("s", "sort", "sort"),
        Binding("r", "reverse", show=False),
    ]

    class Moved(Message):
        """The user has moved the cursor, or the rows under it."""

    class Opened(Message):
        """Enter, or a double click."""

    def __init__(
        self,
        title: str,
        columns: Sequence[Column[R]],
        rows: Callable[[], Sequence[R]],
        identity: Callable[[R], Hashable],
        search_text: Callable[[R], str],
        empty: Callable[[], str],
    ) -> None:
        """`search_text` is what the filter searches, and `empty` is said when there are no rows."""
        super().__init__(self._draw_table)
        self._title = title
        self._columns = columns
        self._source = rows
        self._identity = identity
        self._search_text = search_text
        self._empty = empty
        self._rows: Sequence[R] = []
        self._cursor = self._top = 0
        self._followed: Hashable = None
        self._sorted_by: Column[R] | None = None
        self._descending = False
        self.filter = ""
        self.can_open = True

    @property
    def selected(self) -> R | None:
        return self._rows[self._cursor] if self._rows else None

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "open" or self.can_open

    @property
    def _gap(self) -> int:
        return 3 if self.size.width >= _WIDE else 1

    def set_filter(self, text: str) -> None:
        self.filter = text
        self._rearrange()

    def action_move(self, rows: int) -> None:
        if self._rows:
            self._cursor = min(len(self._rows) - 1, max(0, self._cursor + rows))
            self._followed = self._identity(self._rows[self._cursor]) if self._cursor else None
            self.redraw()
            self.post_message(self.Moved())

    def action_page(self, pages: int) -> None:
        self.action_move(pages * max(1, self.size.height - 1))

    def action_open(self) -> None:
        self.post_message(self.Opened())

    def action_sort(self) -> None:
        """By each column in turn, and then in the first order again."""
        options = [None, *(column for column, _ in self._layout(self.size.width) if column.key)]
        index = options.index(self._sorted_by) if self._sorted_by in options else 0
        self._sort(options[(index + 1) % len(options)])

    def action_reverse(self) -> None:
        self._descending = not self._descending
        self._rearrange()

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) is None:
            return
        if offset.y == 0:
            self._click_heading(offset.x)
        elif (row := self._top + offset.y - 1) < len(self._rows):
            self.action_move(row - self._cursor)
            if event.chain > 1:
                self.action_open()

    def on_mouse_scroll_down(self) -> None:
        self.action_move(_WHEEL_ROWS)

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-_WHEEL_ROWS)

    def _click_heading(self, x: int) -> None:
        for column, size in self._layout(self.size.width):
            if (x := x - size - self._gap) <= 0:
                if column is self._sorted_by:
                    self.action_reverse()
                elif column.key:
                    self._sort(column)
                return

    def _sort(self, column: Column[R] | None) -> None:
        self._sorted_by = column
        self._descending = column is not None and column.align == ">"
        self._rearrange()

    def _rearrange(self) -> None:
        self._followed = None
        self.redraw()
        self.post_message(self.Moved())

    def _arranged(self, rows: Sequence[R]) -> Sequence[R]:
        if terms := self.filter.lower().split():
            rows = [row for row in rows if _matches(terms, self._search_text(row).lower())]
        if self._sorted_by is None or (key := self._sorted_by.key) is None:
            return rows[::-1] if self._descending else rows
        known = sorted((row for row in rows if key(row) is not None), key=key, reverse=self._descending)
        return known + [row for row in rows if key(row) is None]

    def _layout(self, width: int) -> list[tuple[Column[R], int]]:
        columns = [column for column in self._columns if column.needs_width <= width]
        spare = width - sum(column.width + self._gap for column in columns) + self._gap - 2
        return [(column, column.width or max(0, spare)) for column in columns]

    def _draw_table(self, width: int, height: int) -> Picture:
        everything = self._source()
        rows = self._rows = self._arranged(everything)
        if self._followed is None:
            self._cursor = 0
        else:
            indices = (index for index, row in enumerate(rows) if self._identity(row) == self._followed)
            self._cursor = next(indices, max(0, min(self._cursor, len(rows) - 1)))
        title = joined([self._title, self.filter and f"/{one_line(self.filter, 30)}"], " ")
        if not rows:
            message = "Nothing matches." if everything else self._empty()
            return Picture(placeholder(message, width, height), title)
        room, layout = max(1, height - 1), self._layout(width)
        self._top = max(0, min(self._top, self._cursor, len(rows) - room), self._cursor - room + 1)
        lines = [self._cells([(self._heading(column), column, size) for column, size in layout], " ")]
        for index, row in enumerate(rows[self._top : self._top + room], self._top):
            is_selected = index == self._cursor
            cells = [(column.cell(row), column, size) for column, size in layout]
            line = self._cells(cells, "▌" if is_selected else " ")
            lines.append(
                [(text, f"{style} on-selected") for text, style in fit(line, width)] if is_selected else line
            )
        hidden = f"{len(everything) - len(rows):,} filtered out" if len(rows) < len(everything) else None
        return Picture(lines, title, joined([f"{self._cursor + 1:,} of {len(rows):,}", hidden]))

    def _heading(self, column: Column[R]) -> Span:
        if column is self._sorted_by:
            title = column.title[: column.width - 1] if column.width else column.title
            return title + ("▼" if self._descending else "▲"), "bold accent"
        return column.title, "bold muted"

    def _cells(self, cells: Sequence[tuple[Span, Column[R], int]], cursor: str) -> Line:
        parts = (fit([span], size, column.align) for span, column, size in cells)
        return [(cursor, "accent"), *join_lines(parts, (" " * self._gap, ""))]


def _matches(terms: list[str], text: str) -> bool:
    """A number must match a whole word, so that 3 finds env 3 and not env 13."""
    return all(term in (text.split() if term.isdigit() else text) for term in terms)


class TableView(Vertical):
    """A table with its filter, and any panels about the selected row."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("slash", "filter", "filter"),
        Binding("escape", "clear_filter", show=False),
    ]

    def __init__(self, table: Table[Any]) -> None:
        super().__init__()
        self._table = table
        hint = "Type to filter. Enter keeps it, Esc clears it."
        self._box = Input(placeholder=hint, compact=True, max_length=100)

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
        """Take the keyboard focus."""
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
