"""A run in one line, from the end of its log alone."""

from pathlib import Path
from typing import NamedTuple

from asyncrl_tui.run.folder import Run
from asyncrl_tui.run.liveness import State
from asyncrl_tui.run.records import Summary

_LAST_BYTES = 1 << 18


class Glance(NamedTuple):
    path: Path
    name: str
    state: State = State("loading")
    description: str = ""
    totals: Summary = Summary()
    written: float = 0.0


def glance(path: Path) -> Glance:
    run = Run(path, _LAST_BYTES).load()
    return Glance(path, run.name, run.state, run.description, run.totals, run.history.last_time)
