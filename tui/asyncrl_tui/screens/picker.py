"""The choice among several runs."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import Footer

from asyncrl_tui.drawing.marks import RUN, labelled
from asyncrl_tui.run.glance import Glance, glance
from asyncrl_tui.widgets.listing import Listing
from asyncrl_tui.widgets.table import Column, Table
from asyncrl_tui.wording import clock, number, one_line, whole

_REFRESH_S = 2.0
_RUNS_A_REDRAW = 20

_COLUMNS: list[Column[Glance]] = [
    Column("run", 0, lambda run: (run.name, "bold"), lambda run: run.name),
    Column(
        "state", 11, lambda run: labelled(RUN[run.state.name], run.state.name), lambda run: run.state.name
    ),
    Column("env", 48, lambda run: (run.description, "muted"), lambda run: run.description, needs_width=130),
    Column("steps", 12, lambda run: (whole(run.totals.env_steps), ""), lambda run: run.totals.env_steps, ">"),
    Column(
        "return",
        8,
        lambda run: (number(run.totals.episode_return), "accent"),
        lambda run: run.totals.episode_return,
        ">",
    ),
    Column(
        "restarts",
        9,
        lambda run: (whole(run.totals.env_restarts), ""),
        lambda run: run.totals.env_restarts,
        ">",
    ),
    Column("written", 9, lambda run: (clock(run.written), "muted"), lambda run: run.written, ">"),
]


class Picker(Screen[Path | None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,o", "dismiss", "back"),
        Binding("question_mark", "app.help", "help"),
        Binding("q", "app.quit", "quit"),
    ]

    def __init__(self, paths: Sequence[Path], *, can_go_back: bool) -> None:
        super().__init__()
        self._runs, self._can_go_back = (
            {path: Glance(path, one_line(path.name)) for path in paths},
            can_go_back,
        )
        self._table = Table(
            "Runs, newest first",
            _COLUMNS,
            lambda: list(self._runs.values()),
            lambda run: run.path,
            lambda run: f"{run.name} {run.state.name} {run.description}",
            lambda: "No runs.",
        )
        self._listing = Listing(self._table)

    def compose(self) -> ComposeResult:
        yield self._listing
        yield Footer(compact=True, show_command_palette=False)

    def on_mount(self) -> None:
        self._listing.enter()
        self.run_worker(self._follow())

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "dismiss" or self._can_go_back

    def on_table_opened(self) -> None:
        if run := self._table.chosen:
            self.dismiss(run.path)

    async def _follow(self) -> None:
        while True:
            unsettled = [
                run for run in self._runs.values() if run.state.name not in ("finished", "failed", "killed")
            ]
            for count, run in enumerate(unsettled, 1):
                self._runs[run.path] = glance(run.path)
                if count % _RUNS_A_REDRAW == 0:
                    self._table.redraw()
                await asyncio.sleep(0)
            self._table.redraw()
            await asyncio.sleep(_REFRESH_S)
