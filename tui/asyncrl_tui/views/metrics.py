"""Any logged number, as a chart."""

from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal

from asyncrl_tui.drawing.charts import machine, series_chart
from asyncrl_tui.drawing.text import Picture, Span, flow, placeholder
from asyncrl_tui.formatting import number, whole
from asyncrl_tui.run.folder import Run
from asyncrl_tui.run.series import Axis
from asyncrl_tui.widgets.panel import Panel
from asyncrl_tui.widgets.table import Column, Table, TableView

_SMOOTHINGS = (0, 0.6, 0.8, 0.9, 0.95, 0.99)
_LEADING = ("episode_return", "eval/return_mean", "steps_per_s")


def _figure(value: float) -> str:
    return whole(value) if value % 1 == 0 and abs(value) < 1e7 else number(value)


class Metrics(TableView):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("plus,equals_sign", "smooth(1)", show=False),
        Binding("minus", "smooth(-1)", show=False),
        Binding("a", "switch_axis", show=False),
    ]

    def __init__(self, run: Run) -> None:
        self.run = run
        self._smoothing = 0
        self._axis: Axis = "steps"
        columns: list[Column[str]] = [
            Column("name", 0, lambda name: (name, ""), str),
            Column("latest", 9, self._latest, lambda name: run.history.scalars[name].latest, ">"),
        ]
        self.table: Table[str] = Table("Metrics", columns, self._names, str, str, lambda: "None yet.")
        self.table.can_open = False
        super().__init__(self.table)

    def compose_around(self) -> ComposeResult:
        with Horizontal():
            yield self.table
            yield Panel(self._draw_chart, id="chart")
        yield Panel(partial(machine, self.run), id="usage")

    def action_smooth(self, change: int) -> None:
        self._smoothing = min(len(_SMOOTHINGS) - 1, max(0, self._smoothing + change))
        self.redraw()

    def action_switch_axis(self) -> None:
        self._axis = "time" if self._axis == "steps" else "steps"
        self.redraw()

    def _names(self) -> list[str]:
        """The headline ones, then the algorithm's and the user's, and then the run's own counters."""
        scalars = self.run.history.scalars
        return sorted(
            scalars, key=lambda name: (name not in _LEADING, name not in scalars.metrics, "/" in name, name)
        )

    def _latest(self, name: str) -> Span:
        scalars = self.run.history.scalars
        return ("NaN", "bad") if name in scalars.not_finite else (_figure(scalars[name].latest), "muted")

    def _draw_chart(self, width: int, height: int) -> Picture:
        name = self.table.selected
        if name is None or (series := self.run.history.scalars.get(name)) is None:
            return Picture(placeholder("Nothing to chart.", width, height))
        facts = {"latest": self._latest(name)[0], "min": _figure(series.low), "max": _figure(series.high)}
        summary = flow(([(f"{label} ", "muted"), (value, "bold")] for label, value in facts.items()), width)
        weight = _SMOOTHINGS[self._smoothing]
        chart = series_chart(series, width, height - len(summary), self._axis, weight)
        axis = self._axis if series.has_steps else "time"
        return Picture([*summary, *chart], name, f"smoothing {weight or 'off'} (+ -) · by {axis} (a)")
