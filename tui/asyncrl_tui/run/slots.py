"""Each sub-env as it is now: `status.json` joined with the log."""

from collections.abc import Iterable

from msgspec.structs import replace

from asyncrl_tui.formatting import duration, headline, one_line
from asyncrl_tui.run.incidents import MAX_SLOTS, SlotKey, SlotRecord
from asyncrl_tui.run.liveness import State
from asyncrl_tui.run.records import Slot

STATES = ("stuck", "down", "blocked", "retired", "building", "recovered", "ok", "closed")
"""The most urgent first. Recovered is ok, but with a recent fault."""
URGENCY = {state: rank for rank, state in enumerate(STATES)}
HEALTHY = ("ok", "recovered")

_RECOVERED_S = 60.0


def key_of(slot: Slot) -> SlotKey:
    return slot.in_evaluation, slot.env_index


def describe_call(slot: Slot) -> str:
    """The call that a stuck sub-env is in."""
    deadline = f"; its deadline is {duration(slot.deadline_s)}" if slot.deadline_s else ""
    return f"in {one_line(slot.phase or 'a call', 12)} for {duration(slot.busy_s)}{deadline}"


def name_of(slot: Slot) -> str:
    return f"eval env {slot.env_index}" if slot.in_evaluation else f"env {slot.env_index}"


def problem_of(slot: Slot) -> str:
    """What it is stuck in, or else its last error."""
    return describe_call(slot) if slot.state == "stuck" else headline(slot.last_error or "")


class Slots:
    def __init__(self) -> None:
        # A runner that has closed is gone from the status, but its figures are still of interest.
        self._seen: dict[SlotKey, Slot] = {}
        self._present: set[SlotKey] = set()

    def update(self, slots: Iterable[Slot]) -> None:
        reported = {key_of(slot): slot for slot in slots}
        self._present = set(reported)
        self._seen = (self._seen if len(self._seen) < MAX_SLOTS else {}) | reported

    def join(
        self, records: dict[SlotKey, SlotRecord], num_envs: int, run: State, now: float, status_age_s: float
    ) -> list[Slot]:
        expected = () if self._seen and run.is_live else range(min(num_envs, MAX_SLOTS))
        keys = self._seen.keys() | records.keys() | {(False, index) for index in expected}
        slots = []
        for key in sorted(keys):
            record = records.get(key)
            slot = replace(self._seen[key]) if key in self._seen else _unreported(key, record)
            if record is not None:
                _add_record(slot, record, now if run.is_live else None)
            has_closed = run.name in ("finished", "failed") or (self._seen and key not in self._present)
            if has_closed and slot.state != "retired":
                slot.state, slot.phase = "closed", None
            elif slot.state not in URGENCY:
                slot.state = "ok"
            if slot.phase and run.is_live:
                slot.busy_s += status_age_s
            slots.append(slot)
        return slots


def _unreported(key: SlotKey, record: SlotRecord | None) -> Slot:
    record = record or SlotRecord()
    return Slot(key[1], record.worker_index, key[0], record.state, episodes=None)


def _add_record(slot: Slot, record: SlotRecord, now: float | None) -> None:
    """The log counts over all launches, and the status may be a moment ahead of it."""
    slot.restarts, slot.timeouts = max(slot.restarts, record.restarts), max(slot.timeouts, record.timeouts)
    if fault := record.last_fault:
        slot.last_error = slot.last_error or fault.headline
        if slot.state == "ok" and now is not None and now - fault.event.time < _RECOVERED_S:
            slot.state = "recovered"
