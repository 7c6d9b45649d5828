"""One run: its header and tabs, the loop that follows it, and its controls."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.screen import Screen
from textual.widgets import Footer

from asyncrl.live import Command, send_command
from asyncrl_tui.drawing.header import header, tab_labels
from asyncrl_tui.drawing.text import Line, Picture, Span, width_of
from asyncrl_tui.formatting import whole
from asyncrl_tui.run.folder import Run
from asyncrl_tui.screens.dialogs import ConfirmStop
from asyncrl_tui.views.envs import Envs
from asyncrl_tui.views.evaluations import Evaluations
from asyncrl_tui.views.incidents import Incidents
from asyncrl_tui.views.metrics import Metrics
from asyncrl_tui.views.overview import Overview
from asyncrl_tui.widgets.panel import FittedPanel, Panel

_POLL_S = 0.2
_REDRAW_S = 1.1
"""While the log is silent. A little over its usual second, so that the two do not both cause a redraw."""
_LOADING_REDRAW_S = 0.5
_COMMAND_NOTICES = {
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
        Binding("tab,right,l", "cycle_tab(1)", show=False),
        Binding("shift+tab,left,h", "cycle_tab(-1)", show=False),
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
        self._header = FittedPanel(partial(header, run), id="header", background="raised")
        self._tabs = Tabs(partial(tab_labels, run))
        self._checkpoint_requested: float | None = None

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

    def action_cycle_tab(self, change: int) -> None:
        self.action_show((self._tabs.active + change) % len(self._views))

    def on_tabs_clicked(self, event: "Tabs.Clicked") -> None:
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
            self.notify(_COMMAND_NOTICES[command])
            if command == "checkpoint":
                self._checkpoint_requested = self.run.history.last_time

    async def _follow(self) -> None:
        """A long log is read in pieces, between which keys and drawing get their turn."""
        run, drawn_at = self.run, time.monotonic()
        while True:
            has_events = run.read_log()
            waited_s = time.monotonic() - drawn_at
            if waited_s >= _LOADING_REDRAW_S if run.is_loading else has_events or waited_s >= _REDRAW_S:
                self._update()
                drawn_at = time.monotonic()
            await asyncio.sleep(0 if run.is_loading else _POLL_S)

    def _update(self) -> None:
        before = self.run.state.name
        self.run.refresh()
        if self.run.state.name != before:
            self.refresh_bindings()
        saved = self.run.history.checkpoint
        if self._checkpoint_requested is not None and saved and saved.time > self._checkpoint_requested:
            self._checkpoint_requested = None
            self.notify(f"Checkpoint saved at {whole(saved.env_steps)} steps.")
        if self.is_current:
            self._redraw()

    def _redraw(self) -> None:
        self._header.redraw()
        self._tabs.redraw()
        self._views[self._tabs.active].redraw()


class Tabs(Panel):
    class Clicked(Message):
        def __init__(self, index: int) -> None:
            super().__init__()
            self.index = index

    def __init__(self, labels: Callable[[], Sequence[tuple[str, Span | None]]]) -> None:
        """`labels` gives each tab's name, and a badge if it calls for attention."""
        super().__init__(self._draw_tabs, background="raised")
        self._labels = labels
        self.active = 0

    def on_click(self, event: events.Click) -> None:
        x = event.x
        for index, tab in enumerate(self._tabs()):
            if (x := x - width_of(tab)) < 0:
                self.post_message(self.Clicked(index))
                return

    def _draw_tabs(self, width: int, height: int) -> Picture:
        return Picture([[span for tab in self._tabs() for span in tab]])

    def _tabs(self) -> list[Line]:
        tabs = []
        for index, (name, badge) in enumerate(self._labels()):
            tab = [(f" {index + 1} ", "accent"), (f"{name} ", "muted")]
            if badge:
                tab.append((f"{badge[0]} ", badge[1]))
            tabs.append([(text, "bold reverse accent") for text, _ in tab] if index == self.active else tab)
        return tabs
