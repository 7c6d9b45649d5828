"""Each evaluation's result."""

from functools import partial
from operator import attrgetter

from textual.app import ComposeResult

from asyncrl_tui.drawing.charts import evaluation_chart
from asyncrl_tui.drawing.symbols import evaluation_symbol, labelled
from asyncrl_tui.drawing.text import Line, Picture, Span, flow, wrapped
from asyncrl_tui.formatting import MISSING, clock, latency, number, one_line, whole
from asyncrl_tui.run.folder import Run
from asyncrl_tui.run.records import Evaluation
from asyncrl_tui.screens.dialogs import TextDialog
from asyncrl_tui.widgets.panel import Panel
from asyncrl_tui.widgets.table import Column, Table, TableView


def _count(title: str, width: int, field: str, needs_width: int = 0, style: str = "") -> Column[Evaluation]:
    read = attrgetter(field)
    return Column(
        title, width, lambda r: (whole(read(r)), style if read(r) else "muted"), read, ">", needs_width
    )


def _status(result: Evaluation) -> Span:
    return labelled(evaluation_symbol(result.status), one_line(result.status, 12))


def _spread(result: Evaluation) -> Span:
    return MISSING if result.return_std is None else f"± {number(result.return_std)}", "muted"


def _episodes(result: Evaluation) -> Span:
    if result.unfinished_episodes:
        total = (result.episodes or 0) + result.unfinished_episodes
        return f"{whole(result.episodes)} of {whole(total)}", "warn"
    return whole(result.episodes), ""


def _details(result: Evaluation, width: int) -> list[Line]:
    facts = {
        "at": clock(result.time),
        "took": latency(result.seconds),
        "episode length": number(result.length_mean),
        "healthy envs": whole(result.healthy_envs),
        "env restarts": whole(result.env_restarts),
        **{one_line(name, 60): number(value) for name, value in result.metrics.items()},
    }
    problem = wrapped([(one_line(result.problem or "", 1000), "warn")], width)
    parts = ([(f"{name} ", "muted"), (value, "")] for name, value in facts.items() if value != MISSING)
    return problem + flow(parts, width)


class Evaluations(TableView):
    def __init__(self, run: Run) -> None:
        self.run = run
        columns: list[Column[Evaluation]] = [
            Column("", 6, lambda result: ("★ best" if result is run.history.best else "", "bold warn")),
            _count("step", 11, "env_steps"),
            Column("mean", 8, lambda r: (number(r.return_mean), "bold"), attrgetter("return_mean"), ">"),
            Column("spread", 8, _spread, attrgetter("return_std")),
            Column("status", 10, _status, attrgetter("status")),
            Column("episodes", 9, _episodes, attrgetter("episodes"), ">"),
            _count("crashed", 7, "crashed_episodes", style="warn"),
            _count("runners", 7, "healthy_runners"),
            _count("envs", 6, "healthy_envs", 120),
            Column("took", 9, lambda r: (latency(r.seconds), "muted"), attrgetter("seconds"), ">", 120),
            Column("at", 10, lambda r: (clock(r.time), "muted"), attrgetter("time"), ">", 120),
            Column("problem", 0, lambda r: (one_line(r.problem or ""), "warn"), needs_width=150),
        ]
        self.table: Table[Evaluation] = Table(
            "Results",
            columns,
            lambda: list(reversed(run.history.evaluations)),
            id,
            lambda result: (
                f"{result.env_steps} {result.status} {'best' if result is run.history.best else ''}"
            ),
            lambda: "No evaluation yet.",
        )
        super().__init__(self.table)

    def compose_around(self) -> ComposeResult:
        yield Panel(partial(evaluation_chart, self.run), id="chart")
        yield self.table
        yield Panel(self._draw_details, id="details")

    def on_table_opened(self) -> None:
        if result := self.table.selected:
            title = f"Evaluation after {whole(result.env_steps)} steps"
            self.app.push_screen(TextDialog(title, lambda width: _details(result, width)))

    def _draw_details(self, width: int, height: int) -> Picture:
        return Picture(_details(result, width) if (result := self.table.selected) else [])
