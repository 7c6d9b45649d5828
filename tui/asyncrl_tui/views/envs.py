"""Every sub-env: the health map, and a table."""

from operator import attrgetter

from textual.app import ComposeResult

from asyncrl_tui.drawing.health import health_map, no_slots
from asyncrl_tui.drawing.symbols import SLOT_SYMBOLS, labelled
from asyncrl_tui.drawing.text import Picture, Span
from asyncrl_tui.formatting import MISSING, duration, latency, number, whole
from asyncrl_tui.run.folder import Run
from asyncrl_tui.run.records import Slot
from asyncrl_tui.run.slots import URGENCY, key_of, name_of, problem_of
from asyncrl_tui.screens.dialogs import incident_dialog
from asyncrl_tui.widgets.panel import FittedPanel, Panel
from asyncrl_tui.widgets.table import Column, Table, TableView


def _state(slot: Slot) -> Span:
    label = f"stuck {duration(slot.busy_s)}" if slot.state == "stuck" else slot.state
    return labelled(SLOT_SYMBOLS[slot.state], label)


def _index(slot: Slot) -> str:
    return f"e{slot.env_index}" if slot.in_evaluation else str(slot.env_index)


def _runner(slot: Slot) -> str:
    return "eval" if slot.in_evaluation else MISSING if slot.worker_index is None else str(slot.worker_index)


def _count(count: int) -> Span:
    return whole(count), "warn" if count else "muted"


def _problem(slot: Slot) -> Span:
    return f" {problem_of(slot)}", "warn" if slot.state == "stuck" else "muted"


def _urgency(slot: Slot) -> tuple[int, float]:
    return URGENCY[slot.state], -slot.busy_s if slot.state == "stuck" else 0


def _search_text(slot: Slot) -> str:
    role = f"e{slot.env_index} eval" if slot.in_evaluation else ""
    return f"{slot.env_index} {slot.state} {role} {slot.last_error or ''}"


_COLUMNS: list[Column[Slot]] = [
    Column("env", 5, lambda slot: (_index(slot), "bold"), key_of),
    Column("runner", 7, lambda slot: (_runner(slot), "muted"), attrgetter("worker_index"), needs_width=100),
    Column("state", 13, _state, _urgency),
    Column("step", 7, lambda slot: (latency(slot.step_s), ""), attrgetter("step_s"), ">"),
    Column("episodes", 8, lambda slot: (whole(slot.episodes), ""), attrgetter("episodes"), ">"),
    Column("return", 7, lambda slot: (number(slot.episode_return), ""), attrgetter("episode_return"), ">"),
    Column("restarts", 8, lambda slot: _count(slot.restarts), attrgetter("restarts"), ">"),
    Column("timeouts", 8, lambda slot: _count(slot.timeouts), attrgetter("timeouts"), ">"),
    Column(" last error", 0, _problem, attrgetter("last_error")),
]


class Envs(TableView):
    def __init__(self, run: Run) -> None:
        self.run = run
        self.table: Table[Slot] = Table(
            "Sub-envs",
            _COLUMNS,
            lambda: sorted(run.slots, key=_urgency),
            key_of,
            _search_text,
            lambda: no_slots(run),
        )
        super().__init__(self.table)

    def compose_around(self) -> ComposeResult:
        yield FittedPanel(lambda width, height: health_map(self.run, width, height, self.table.selected))
        yield self.table
        yield Panel(self._draw_details, id="details")

    def on_table_opened(self) -> None:
        if slot := self.table.selected:
            record = self.run.history.incidents.slots.get(key_of(slot))
            if record and record.last_fault:
                self.app.push_screen(incident_dialog(record.last_fault))
            else:
                self.notify(f"The log has no fault of {name_of(slot)}.")

    def _draw_details(self, width: int, height: int) -> Picture:
        """A narrow table has little room for the error."""
        slot = self.table.selected
        return Picture([[(f"{name_of(slot)} ", "bold"), _problem(slot)]] if slot and problem_of(slot) else [])
