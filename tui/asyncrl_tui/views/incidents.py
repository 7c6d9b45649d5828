"""Restarts, timeouts and warnings, by cause."""

from operator import attrgetter

from textual.app import ComposeResult

from asyncrl_tui.drawing.incidents import incident_details
from asyncrl_tui.drawing.symbols import incident_label
from asyncrl_tui.drawing.text import Picture
from asyncrl_tui.formatting import clock, whole
from asyncrl_tui.run.folder import Run
from asyncrl_tui.run.incidents import Cause
from asyncrl_tui.screens.dialogs import incident_dialog
from asyncrl_tui.widgets.panel import Panel
from asyncrl_tui.widgets.table import Column, Table, TableView

_COLUMNS: list[Column[Cause]] = [
    Column("last", 8, lambda c: (clock(c.latest.event.time), "muted"), attrgetter("latest.event.time")),
    Column("first", 9, lambda c: (clock(c.first_time), "muted"), attrgetter("first_time"), needs_width=110),
    Column("kind", 11, lambda c: incident_label(c.latest.kind, c.latest.kind), attrgetter("latest.kind")),
    Column("phase", 6, lambda c: (c.latest.phase, ""), attrgetter("latest.phase"), needs_width=110),
    Column("count", 7, lambda cause: (whole(cause.count), "bold"), attrgetter("count"), ">"),
    Column("restarts", 8, lambda cause: (whole(cause.restarts), ""), attrgetter("restarts"), ">"),
    Column(" where", 13, lambda cause: (f" {cause.where}", ""), lambda cause: len(cause.counts_by_env)),
    Column("cause", 0, lambda cause: (cause.latest.headline, ""), attrgetter("latest.headline")),
]


def _search_text(cause: Cause) -> str:
    return " ".join([cause.latest.what, cause.where, cause.latest.headline, *map(str, cause.counts_by_env)])


class Incidents(TableView):
    def __init__(self, run: Run) -> None:
        self.run = run
        self.table: Table[Cause] = Table(
            "Incidents, by cause",
            _COLUMNS,
            lambda: run.history.incidents.causes,
            id,
            _search_text,
            lambda: "✓ Nothing has gone wrong.",
        )
        super().__init__(self.table)

    def compose_around(self) -> ComposeResult:
        yield self.table
        yield Panel(self._draw_preview, id="preview")

    def on_table_opened(self) -> None:
        if cause := self.table.selected:
            self.app.push_screen(incident_dialog(cause.latest))

    def _draw_preview(self, width: int, height: int) -> Picture:
        if (cause := self.table.selected) is None:
            return Picture([], "Latest of this cause")
        details = incident_details(cause.latest, width)
        return Picture(details, f"Latest {cause.latest.what}", "Enter opens it in full")
