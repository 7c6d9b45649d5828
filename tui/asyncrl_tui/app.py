"""The Textual app."""

import asyncio
import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from textual.app import App
from textual.binding import Binding, BindingType

from asyncrl_tui.run.files import runs_inside
from asyncrl_tui.run.folder import Run
from asyncrl_tui.screens.dashboard import Dashboard
from asyncrl_tui.screens.dialogs import help_dialog
from asyncrl_tui.screens.picker import Picker
from asyncrl_tui.theme import THEMES, terminal_theme

_PARENT_POLL_S = 0.5


class Monitor(App[None]):
    TITLE = "asyncrl-monitor"
    CSS_PATH = "app.tcss"
    ENABLE_COMMAND_PALETTE = False
    NOTIFICATION_TIMEOUT = 3
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("t", "switch_theme", show=False),
        Binding("ctrl+c", "quit", show=False, priority=True),
    ]

    def __init__(self, paths: Sequence[Path], theme: str | None = None, parent: int | None = None) -> None:
        """Several `paths` are offered to pick from. The app ends with the process `parent`."""
        super().__init__()
        self._paths = paths
        self._parent_pid = parent
        for definition in THEMES:
            self.register_theme(definition)
        self.theme = theme or terminal_theme()

    def on_mount(self) -> None:
        if not self.is_headless:  # an orderly exit is what restores the terminal
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                asyncio.get_running_loop().add_signal_handler(number, self.exit)
        if self._parent_pid is not None:
            self.set_interval(_PARENT_POLL_S, self._exit_if_orphaned)
        if len(self._paths) > 1:
            self.push_screen(Picker(self._paths, can_go_back=False), self._open)
        else:
            self._open(self._paths[0])

    def action_pick(self) -> None:
        folders = {path.absolute().parent for path in self._paths}
        found = [path for folder in sorted(folders) for path in runs_inside(folder)]
        self.push_screen(Picker(found, can_go_back=True), self._open)

    def action_help(self) -> None:
        self.push_screen(help_dialog())

    def action_switch_theme(self) -> None:
        self.theme = "light" if self.current_theme.dark else "dark"

    def _open(self, path: Path | None) -> None:
        if path is None:
            return
        if any(isinstance(screen, Dashboard) for screen in self.screen_stack):
            self.switch_screen(Dashboard(Run(path)))
        else:
            self.push_screen(Dashboard(Run(path)))

    def _exit_if_orphaned(self) -> None:
        if os.getppid() != self._parent_pid:
            self.exit()
