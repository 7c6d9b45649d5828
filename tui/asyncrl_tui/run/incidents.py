"""Faults, restarts and warnings: the latest ones, their causes, and each sub-env's record."""

import re
from collections import Counter, deque
from dataclasses import dataclass, field
from functools import lru_cache

from asyncrl_tui.formatting import abridged, counted, headline, one_line
from asyncrl_tui.run.records import IncidentEvent

EVENT_TYPES = frozenset({"env_fault", "env_restart", "env_retired", "runner_restart", "warning", "note"})
MAX_CAUSES = 300
MAX_SLOTS = 65_536 + 1024

SlotKey = tuple[bool, int]
"""`in_evaluation` and `env_index`."""

_KINDS = {
    "env_fault": "fault",
    "env_restart": "restart",
    "env_retired": "retired",
    "runner_restart": "runner",
}
_MESSAGES = {
    "env_restart": "rebuilt, with no fault of its own in the log",
    "env_retired": "it kept failing, so the run goes on without it",
}
_REBUILD_S = 60.0
_NUMBERS = re.compile(r"0x[0-9a-f]+|[0-9a-f-]{12,}|\d+(?:\.\d+)?")


@dataclass(eq=False)
class Incident:
    event: IncidentEvent
    kind: str
    headline: str
    counts_by_env: dict[int, int]
    restarted: bool = False

    @property
    def phase(self) -> str:
        return one_line(self.event.phase, 12)

    @property
    def what(self) -> str:
        return f"{self.kind} in {self.phase}" if self.phase else self.kind

    @property
    def where(self) -> str:
        return _where(self.counts_by_env, self.event)


@dataclass(eq=False)
class Cause:
    """Incidents that differ only in their sub-env and in the numbers in their message."""

    latest: Incident
    first_time: float
    count: int = 0
    restarts: int = 0
    counts_by_env: Counter[int] = field(default_factory=Counter)

    @property
    def where(self) -> str:
        return _where(self.counts_by_env, self.latest.event)


@dataclass
class SlotRecord:
    worker_index: int | None = None
    state: str = "ok"
    restarts: int = 0
    timeouts: int = 0
    last_fault: Incident | None = None
    cause: Cause | None = None
    restarts_due: int = 0
    """Faults that no restart has yet been put down to."""


class Incidents:
    def __init__(self) -> None:
        self.recent: deque[Incident] = deque(maxlen=100)
        """Oldest first. Notes are here too, and nowhere else."""
        self.slots: dict[SlotKey, SlotRecord] = {}
        self.in_training: Counter[str] = Counter()
        self.in_evaluation: Counter[str] = Counter()
        """Each counts faults, timeouts, restarts and warnings."""
        self.total = 0
        self._last_host_failure: Cause | None = None
        self._causes: dict[tuple[object, ...], Cause] = {}

    @property
    def causes(self) -> list[Cause]:
        """The most recent first."""
        return list(reversed(self._causes.values()))

    def add(self, event: IncidentEvent) -> None:
        incident = _incident(event)
        totals = self.in_evaluation if event.in_evaluation else self.in_training
        match event.type:
            case "note":
                self.recent.append(incident)
            case "env_fault":
                totals["faults"] += event.count
                if event.kind == "timeout":
                    totals["timeouts"] += event.count
                self._add_fault(incident, self._add_to_cause(incident))
            case "env_restart":
                totals["restarts"] += event.count
                self._add_restart(incident)
            case _:
                totals["warnings"] += event.type == "warning"
                self._add_to_cause(incident)
                if event.type == "env_retired":
                    for index in incident.counts_by_env:
                        self._slot(event, index).state = "retired"

    def relaunch(self) -> None:
        """Every sub-env is built anew."""
        for slot in self.slots.values():
            slot.state, slot.restarts_due = "ok", 0

    def _add_to_cause(self, incident: Incident) -> Cause:
        event = incident.event
        key = (incident.kind, event.phase[:12], event.in_evaluation, _without_numbers(incident.headline))
        cause = self._causes.pop(key, None)
        cause = self._causes[key] = cause or Cause(incident, event.time)
        cause.latest = incident
        cause.count += event.count
        if len(cause.counts_by_env) < MAX_SLOTS:
            cause.counts_by_env.update(incident.counts_by_env)
        if len(self._causes) > MAX_CAUSES:
            del self._causes[next(iter(self._causes))]
        self.recent.append(incident)
        self.total += event.count
        return cause

    def _add_fault(self, fault: Incident, cause: Cause) -> None:
        if fault.kind in ("crash", "timeout"):
            self._last_host_failure = cause
        for index, count in fault.counts_by_env.items():
            slot = self._slot(fault.event, index)
            slot.state, slot.last_fault, slot.cause = "down", fault, cause
            slot.restarts_due += count
            if fault.kind == "timeout":
                slot.timeouts += count

    def _add_restart(self, restart: Incident) -> None:
        """A restart belongs to its sub-env's last fault, or else to one that has just taken a host down."""
        for index, count in list(restart.counts_by_env.items()):
            slot = self._slot(restart.event, index)
            slot.state = "ok"
            slot.restarts += count
            if slot.restarts_due and slot.cause and slot.last_fault:
                slot.restarts_due = max(0, slot.restarts_due - count)
                slot.cause.restarts += count
                slot.last_fault.restarted = True
                restart.event.count -= restart.counts_by_env.pop(index)
        if restart.event.count > 0:
            cause = self._last_host_failure
            if cause is None or restart.event.time - cause.latest.event.time > _REBUILD_S:
                cause = self._add_to_cause(restart)
            cause.restarts += restart.event.count

    def _slot(self, event: IncidentEvent, index: int) -> SlotRecord:
        key = event.in_evaluation, index
        slot = self.slots.get(key) or SlotRecord()
        if len(self.slots) < MAX_SLOTS:
            self.slots[key] = slot
        if index == event.env_index:
            slot.worker_index = event.worker_index
        return slot


def _incident(event: IncidentEvent) -> Incident:
    event.message = abridged(event.message, 4000) or _MESSAGES.get(event.type, "")
    event.traceback, event.output = abridged(event.traceback, 16_000), abridged(event.output, 8000)
    if event.counts_by_env:
        merged = event.counts_by_env.items()
        counts = {int(index): count for index, count in merged if index.isdecimal() and len(index) < 10}
    else:
        counts = {} if event.env_index is None else {event.env_index: event.count}
    kind = one_line(event.kind, 12) or _KINDS.get(event.type, event.type)
    return Incident(event, kind, _headline(event.message), counts)


def _where(counts_by_env: dict[int, int], event: IncidentEvent) -> str:
    noun = "eval env" if event.in_evaluation else "env"
    if len(counts_by_env) > 1:
        return counted(len(counts_by_env), noun)
    if counts_by_env:
        return f"{noun} {next(iter(counts_by_env))}"
    return "" if event.worker_index is None else f"runner {event.worker_index}"


# A long log repeats a few messages many times.
_headline = lru_cache(256)(headline)


@lru_cache(256)
def _without_numbers(text: str) -> str:
    return _NUMBERS.sub("#", text)
