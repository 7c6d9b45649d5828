"""Whether a run is live, finished or killed."""

import socket
from typing import Literal, NamedTuple

import psutil

from asyncrl_tui.formatting import duration, one_line
from asyncrl_tui.run.records import End, Start

SILENCE_S = 15.0
"""A live run writes every second."""
_START_TOLERANCE_S = 2.0
_STOP_REASONS = {"signal": "stopped by a signal", "stopped": "stopped on request", "cancelled": "cancelled"}
_STAGES = {"starting": "before its first update", "finishing": "saving and evaluating"}

Name = Literal[
    "loading", "waiting", "live", "paused", "unresponsive", "finished", "failed", "killed", "missing"
]


class State(NamedTuple):
    name: Name
    detail: str = ""

    @property
    def is_live(self) -> bool:
        return self.name in ("live", "paused", "unresponsive")


def is_process_alive(start: Start | None) -> bool | None:
    """None if that cannot be told from this machine."""
    if start is None or not start.pid or start.process_start is None or start.host != socket.gethostname():
        return None
    try:
        process = psutil.Process(start.pid)
        is_same = abs(process.create_time() - start.process_start) < _START_TOLERANCE_S  # pids are reused
        return is_same and process.status() != psutil.STATUS_ZOMBIE
    except (psutil.NoSuchProcess, OverflowError):
        return False
    except psutil.Error:
        return None


def state_of(end: End | None, is_alive: bool | None, silent_s: float, stage: str) -> State:
    if end is not None:
        reason = one_line(end.summary.stop_reason, 30)
        if reason == "error" or end.error:
            return State("failed", "ended by an error")
        return State("finished", _STOP_REASONS.get(reason, reason and f"reached stop.{reason}"))
    if is_alive is False:
        return State("killed", f"last heard {duration(silent_s)} ago")
    if silent_s > SILENCE_S:
        return State("unresponsive" if is_alive else "killed", f"silent for {duration(silent_s)}")
    return State("paused") if stage == "paused" else State("live", _STAGES.get(stage, "training"))
