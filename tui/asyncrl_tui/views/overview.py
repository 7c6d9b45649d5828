"""Is it learning, is anything broken, and what holds it back?"""

from collections.abc import Callable
from functools import partial

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical

from asyncrl_tui.drawing.charts import evaluation_chart, machine, speed_chart, training_chart
from asyncrl_tui.drawing.header import key_stats
from asyncrl_tui.drawing.health import health_map
from asyncrl_tui.drawing.incidents import latest_incidents
from asyncrl_tui.drawing.pipeline import pipeline
from asyncrl_tui.drawing.text import Picture
from asyncrl_tui.run.folder import Run
from asyncrl_tui.widgets.panel import Panel


class Overview(Vertical):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run

    def compose(self) -> ComposeResult:
        yield self._panel(key_stats, "stats")
        with Horizontal(id="returns"):
            yield self._panel(training_chart, "training")
            yield self._panel(evaluation_chart, "evaluation")
        with Horizontal(id="flow"):
            yield self._panel(pipeline, "pipeline")
            yield self._panel(speed_chart, "speed", "extra")
            yield self._panel(machine, "machine", "extra wider")
        with Horizontal(id="problems"):
            yield self._panel(latest_incidents, "latest")
            yield self._panel(health_map, "health", "extra")

    def redraw(self) -> None:
        for panel in self.query(Panel):
            panel.redraw()

    def enter(self) -> None:
        self.screen.set_focus(None)

    def _panel(self, draw: Callable[[Run, int, int], Picture], id: str, classes: str = "") -> Panel:
        return Panel(partial(draw, self.run), id=id, classes=classes)
