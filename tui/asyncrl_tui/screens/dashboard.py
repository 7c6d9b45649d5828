"""One run: its header and tabs, the loop that follows it, and its controls."""

import asyncio
import time
from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import Footer

from asyncrl.live import Command, send_command
from asyncrl_tui.drawing.header import header, tab_labels
from asyncrl_tui.run.folder import Run
from asyncrl_tui.screens.confirm import ConfirmStop
from asyncrl_tui.views.envs import Envs
from asyncrl_tui.views.evaluations import Evaluations
from asyncrl_tui.views.incidents import Incidents
from asyncrl_tui.views.metrics import Metrics
from asyncrl_tui.views.overview import Overview
from asyncrl_tui.widgets.panel import FittedPanel
from asyncrl_tui.widgets.tabs import Tabs
from asyncrl_tui.wording import whole

_POLL_S = 0.2
_REDRAW_S = 1.1
"""When the log has no news. A little over its usual second, so that the two do not both cause a redraw."""
_LOADING_REDRAW_S = 0.5
_ASKED = {
    "pause": "Pausing.",
    "resume": "Resuming.",
    "checkpoint": "Saving a checkpoint.",
    "stop": "Stopping.",
}


class Dashboard(Screen[None]):
    AUTO_FOCUS = ""
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (130, "-wide"), (170, "-widest")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "-short"), (36, "-tall")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        *(Binding(str(index + 1), f"show({index})", show=False) for index in range(5)),
        Binding("tab,right,l", "turn(1)", show=False),
        Binding("shift+tab,left,h", "turn(-1)", show=False),
        Binding("p", "send('pause')", "pause"),
        Binding("p", "send('resume')", "resume"),
        Binding("c", "send('checkpoint')", "checkpoint"),
        Binding("x", "stop", "stop"),
        Binding("o", "app.pick", "runs"),
        Binding("question_mark", "app.help", "help"),
        Binding("q", "app.quit", "quit"),
    ]

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run
        self._views = Overview(run), Envs(run), Incidents(run), Evaluations(run), Metrics(run)
        self._header = FittedPanel(partial(header, run), id="header", ground="raised")
        self._tabs = Tabs(partial(tab_labels, run))
        self._checkpoint_asked: float | None = None

    def compose(self) -> ComposeResult:
        yield self._header
        yield self._tabs
        for view in self._views:
            view.display = view is self._views[0]
            yield view
        yield Footer(compact=True, show_command_palette=False)

    def on_mount(self) -> None:
        self.run.read_log()
        self.run.refresh()
        self.call_after_refresh(self.run_worker, self._follow)

    def on_screen_resume(self) -> None:
        self._redraw()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if parameters in (("pause",), ("resume",)):
            return self.run.state.is_live and (self.run.state.name == "paused") == ("resume" in parameters)
        return self.run.state.is_live or action not in ("send", "stop")

    def action_show(self, index: int) -> None:
        self._tabs.active = index
        for view in self._views:
            view.display = view is self._views[index]
        self._views[index].enter()
        self._tabs.redraw()

    def action_turn(self, change: int) -> None:
        self.action_show((self._tabs.active + change) % len(self._views))

    def on_tabs_clicked(self, event: Tabs.Clicked) -> None:
        self.action_show(event.index)

    def action_stop(self) -> None:
        self.app.push_screen(
            ConfirmStop(self.run.name), lambda agreed: self.action_send("stop") if agreed else None
        )

    def action_send(self, command: Command) -> None:
        try:
            send_command(self.run.path, command)
        except PermissionError:
            self.notify("Only the run's owner can control it.", severity="error")
        except FileNotFoundError:
            self.notify("This run is not taking commands.", severity="error")
        except OSError as error:
            self.notify(f"Cannot {command}: {error.strerror}.", severity="error", markup=False)
        else:
            self.notify(_ASKED[command])
            if command == "checkpoint":
                self._checkpoint_asked = self.run.history.last_time

    async def _follow(self) -> None:
        """A long log is read in pieces, between which keys and drawing get their turn."""
        run, drawn_at = self.run, time.monotonic()
        while True:
            has_news, waited_s = run.read_log(), time.monotonic() - drawn_at
            if waited_s >= _LOADING_REDRAW_S if run.is_loading else has_news or waited_s >= _REDRAW_S:
                self._update()
                drawn_at = time.monotonic()
            await asyncio.sleep(0 if run.is_loading else _POLL_S)

    def _update(self) -> None:
        before = self.run.state.name
        self.run.refresh()
        if self.run.state.name != before:
            self.refresh_bindings()
        saved = self.run.history.checkpoint
        if self._checkpoint_asked is not None and saved and saved.time > self._checkpoint_asked:
            self._checkpoint_asked = None
            self.notify(f"Checkpoint saved at {whole(saved.env_steps)} steps.")
        if self.is_current:
            self._redraw()

    def _redraw(self) -> None:
        self._header.redraw()
        self._tabs.redraw()
        self._views[self._tabs.active].redraw()
