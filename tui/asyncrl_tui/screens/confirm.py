"""The question before a run is stopped."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import ModalScreen

from asyncrl_tui.drawing.ink import Picture, fit
from asyncrl_tui.widgets.panel import Panel


class ConfirmStop(ModalScreen[bool]):
    """Only y agrees, so that no slip of Enter ends a night's run."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y,Y", "dismiss(True)"),
        Binding("n,N,escape,q,enter", "dismiss(False)"),
    ]

    def __init__(self, run_name: str) -> None:
        super().__init__()
        self._run_name = run_name

    def compose(self) -> ComposeResult:
        yield Panel(self._draw)

    def _draw(self, width: int, height: int) -> Picture:
        lines = [
            [("Stop ", ""), (self._run_name, "bold"), ("?", "")],
            [("It saves a checkpoint, and can be resumed.", "muted")],
            [],
            [
                (" y ", "bold reverse bad"),
                (" stop it      ", ""),
                (" n ", "bold reverse accent"),
                (" go on", ""),
            ],
        ]
        return Picture([fit(line, width, "^") for line in lines], "Stop the run")
