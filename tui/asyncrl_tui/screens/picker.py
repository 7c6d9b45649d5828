"""The screen for picking one of several runs."""

import asyncio
from collections.abc import Callable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import Footer

from asyncrl_tui.drawing.symbols import RUN_SYMBOLS, labelled
from asyncrl_tui.drawing.text import Span
from asyncrl_tui.formatting import clock, number, one_line, whole
from asyncrl_tui.run.folder import Run
from asyncrl_tui.run.liveness import State
from asyncrl_tui.run.records import Summary
from asyncrl_tui.widgets.table import Column, Table, TableView

_REFRESH_S = 2.0
_RUNS_PER_REDRAW = 20
_LAST_BYTES = 1 << 18


class _Row(NamedTuple):
    """A run in one line, from the end of its log alone."""

    path: Path
    name: str
    state: State = State("loading")
    description: str = ""
    totals: Summary = Summary()
    written: float = 0.0


def _read_row(path: Path) -> _Row:
    run = Run(path, _LAST_BYTES).load()
    return _Row(path, run.name, run.state, run.description, run.totals, run.history.last_time)


def _state(name: str) -> Span:
    return labelled(RUN_SYMBOLS[name], name)


def _total(title: str, width: int, field: str, show: Callable[[Any], str], style: str = "") -> Column[_Row]:
    read = attrgetter(f"totals.{field}")
    return Column(title, width, lambda run: (show(read(run)), style), read, ">")


_COLUMNS: list[Column[_Row]] = [
    Column("run", 0, lambda run: (run.name, "bold"), lambda run: run.name),
    Column("state", 11, lambda run: _state(run.state.name), lambda run: run.state.name),
    Column("env", 48, lambda run: (run.description, "muted"), lambda run: run.description, needs_width=130),
    _total("steps", 12, "env_steps", whole),
    _total("return", 8, "episode_return", number, "accent"),
    _total("restarts", 9, "env_restarts", whole),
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
        self._runs = {path: _Row(path, one_line(path.name)) for path in paths}
        self._can_go_back = can_go_back
        self._table = Table(
            "Runs, newest first",
            _COLUMNS,
            lambda: list(self._runs.values()),
            lambda run: run.path,
            lambda run: f"{run.name} {run.state.name} {run.description}",
            lambda: "No runs.",
        )
        self._view = TableView(self._table)

    def compose(self) -> ComposeResult:
        yield self._view
        yield Footer(compact=True, show_command_palette=False)

    def on_mount(self) -> None:
        self._view.enter()
        self.run_worker(self._follow())

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "dismiss" or self._can_go_back

    def on_table_opened(self) -> None:
        if run := self._table.selected:
            self.dismiss(run.path)

    async def _follow(self) -> None:
        while True:
            ended = "finished", "failed", "killed"
            changing = [run for run in self._runs.values() if run.state.name not in ended]
            for count, run in enumerate(changing, 1):
                self._runs[run.path] = _read_row(run.path)
                if count % _RUNS_PER_REDRAW == 0:
                    self._table.redraw()
                await asyncio.sleep(0)
            self._table.redraw()
            await asyncio.sleep(_REFRESH_S)
