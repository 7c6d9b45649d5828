"""Detecting an env call that hangs. The runner does it from outside, by the heartbeat that hosts write."""

import time

from asyncrl.config import Faults
from asyncrl.envs.hosts.host import Host, HostCall
from asyncrl.events import FaultPhase

_SETTINGS = {"create": "start_timeout_s", "reset": "reset_timeout_s"}
_IMPORT_S = 120.0
"""The least time allowed before a host starts: importing is no env call, so no env's deadline fits it."""
_STUCK_STEPS, _STUCK_SHARE = 10, 0.5
_LEAST_STUCK_S = {"step": 1.0, "close": 1.0, "reset": 5.0, "create": 30.0}


class HangDetector:
    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._shortest_s = min(faults.step_timeout_s, faults.reset_timeout_s, faults.start_timeout_s)
        self._suspects: dict[Host, HostCall] = {}

    def enforce_deadline(self, host: Host) -> None:
        """Abort the host if one env call has taken too long."""
        if not host.busy or host.connection is None or host.overdue:
            return
        waited_s = time.monotonic() - host.sent_at
        if waited_s < self._shortest_s or (not host.connection.started and waited_s < _IMPORT_S):
            return
        call = host.current_call()
        if time.monotonic() - call.since > self.deadline_s(call.phase):
            # Seen twice: if it was our own loop that stalled, the reply is read between the two checks.
            if call == self._suspects.get(host):
                host.abort()
            self._suspects[host] = call

    def deadline_s(self, phase: FaultPhase) -> float:
        seconds: float = getattr(self._faults, _setting(phase))
        return seconds

    def looks_stuck(self, phase: FaultPhase, busy_s: float, step_s: float) -> bool:
        """An early warning for the monitor, given the time that the env's steps usually take."""
        usual_s = max(_LEAST_STUCK_S[phase], _STUCK_STEPS * step_s)
        return busy_s > min(usual_s, _STUCK_SHARE * self.deadline_s(phase))

    def describe(self, phase: FaultPhase, *, at_shutdown: bool) -> str:
        setting = f"faults.{_setting(phase)} = {self.deadline_s(phase):g}"
        limit = "the end of the run" if at_shutdown else f"its deadline ({setting})"
        return f"{phase} had not returned by {limit}"


def _setting(phase: FaultPhase) -> str:
    return _SETTINGS.get(phase, "step_timeout_s")
