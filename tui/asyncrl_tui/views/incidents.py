"""Restarts, timeouts and warnings, by cause."""

from operator import attrgetter

from textual.app import ComposeResult

from asyncrl_tui.drawing.accounts import account
from asyncrl_tui.drawing.ink import Picture
from asyncrl_tui.drawing.marks import incident_mark, labelled
from asyncrl_tui.run.folder import Run
from asyncrl_tui.run.incidents import Cause
from asyncrl_tui.screens.reader import incident_reader
from asyncrl_tui.widgets.listing import Listing
from asyncrl_tui.widgets.panel import Panel
from asyncrl_tui.widgets.table import Column, Table
from asyncrl_tui.wording import clock, whole

_COLUMNS: list[Column[Cause]] = [
    Column(
        "last", 8, lambda cause: (clock(cause.latest.event.time), "muted"), attrgetter("latest.event.time")
    ),
    Column(
        "first",
        9,
        lambda cause: (clock(cause.first_time), "muted"),
        attrgetter("first_time"),
        needs_width=110,
    ),
    Column(
        "kind", 11, lambda c: labelled(incident_mark(c.latest.kind), c.latest.kind), attrgetter("latest.kind")
    ),
    Column("phase", 6, lambda cause: (cause.latest.phase, ""), attrgetter("latest.phase"), needs_width=110),
    Column("count", 7, lambda cause: (whole(cause.count), "bold"), attrgetter("count"), ">"),
    Column("restarts", 8, lambda cause: (whole(cause.restarts), ""), attrgetter("restarts"), ">"),
    Column(" where", 13, lambda cause: (f" {cause.where}", ""), lambda cause: len(cause.counts_by_env)),
    Column("cause", 0, lambda cause: (cause.latest.headline, ""), attrgetter("latest.headline")),
]


def _words(cause: Cause) -> str:
    return " ".join([cause.latest.what, cause.where, cause.latest.headline, *map(str, cause.counts_by_env)])


class Incidents(Listing):
    def __init__(self, run: Run) -> None:
        self.run = run
        self.table: Table[Cause] = Table(
            "Incidents, by cause",
            _COLUMNS,
            lambda: run.history.incidents.causes,
            id,
            _words,
            lambda: "✓ Nothing has gone wrong.",
        )
        super().__init__(self.table)

    def compose_around(self) -> ComposeResult:
        yield self.table
        yield Panel(self._draw_preview, id="preview")

    def on_table_opened(self) -> None:
        if cause := self.table.chosen:
            self.app.push_screen(incident_reader(cause.latest))

    def _draw_preview(self, width: int, height: int) -> Picture:
        if (cause := self.table.chosen) is None:
            return Picture([], "Latest of this cause")
        return Picture(account(cause.latest, width), f"Latest {cause.latest.what}", "Enter opens it in full")
