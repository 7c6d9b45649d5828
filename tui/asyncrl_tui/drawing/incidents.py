"""Incidents: the latest in a line each, and one in full."""

from asyncrl_tui.drawing.symbols import SLOT_SYMBOLS, incident_label, labelled
from asyncrl_tui.drawing.text import Line, Picture, fit, flow, justified, paragraphs, placeholder
from asyncrl_tui.formatting import clock, one_line, printable, whole
from asyncrl_tui.run.folder import Run
from asyncrl_tui.run.incidents import Incident
from asyncrl_tui.run.records import Slot
from asyncrl_tui.run.slots import describe_call, name_of

_WIDE, _FEW_LINES = 100, 3


def latest_incidents(run: Run, width: int, height: int) -> Picture:
    """Sub-envs that are stuck now come first, since they may be about to time out."""
    stuck = sorted((slot for slot in run.slots if slot.state == "stuck"), key=lambda slot: -slot.busy_s)
    recent, total = run.history.incidents.recent, run.history.incidents.total
    shown = [entry for entry in reversed(recent) if entry.kind != "note" or height > _FEW_LINES or not total]
    lines = [_stuck_line(slot, width) for slot in stuck[: max(1, height // 2)] if run.state.is_live]
    lines += [_line(incident, width) for incident in shown[: max(0, height - len(lines))]]
    caption = f"{total:,} in all" if total else ""
    lines = lines or placeholder("✓ Nothing has gone wrong.", width, height)
    return Picture(lines, "Latest incidents", caption)


def _stuck_line(slot: Slot, width: int) -> Line:
    what = labelled(SLOT_SYMBOLS["stuck"], "stuck")
    return [*_prefix("now", what, name_of(slot), width), (describe_call(slot), "warn")]


def _line(incident: Incident, width: int) -> Line:
    event = incident.event
    what = incident_label(incident.kind, incident.what if width >= _WIDE else incident.kind)
    times = f"x{event.count:,} " if event.count > 1 else ""
    prefix = _prefix(clock(event.time), what, incident.where, width)
    left = [*prefix, (times, "bold"), (incident.headline, "")]
    return justified(left, [("↻ restarted", "second")], width) if incident.restarted else left


def _prefix(when: str, what: tuple[str, str], where: str, width: int) -> Line:
    wide = width >= _WIDE
    return [(f"{when:<9}", "muted"), *fit([what], 22 if wide else 12), (f"{where:<{13 if wide else 7}} ", "")]


def incident_details(incident: Incident, width: int) -> list[Line]:
    """All that the log has on an incident."""
    event = incident.event
    facts = {
        "at": clock(event.time),
        "in": incident.where,
        "times": whole(event.count) if event.count > 1 else "",
        "episode step": whole(event.episode_step) if event.episode_step else "",
        "episode seed": "" if event.episode_seed is None else str(event.episode_seed),
        "exit code": "" if event.exit_code is None else f"{event.exit_code:g}",
        "last actions": one_line(str(event.last_actions), 60) if event.last_actions else "",
    }
    lines = paragraphs(printable(event.message).strip(), width, "bold")
    lines += flow(([(f"{name} ", "muted"), (value, "")] for name, value in facts.items() if value), width)
    if traceback := printable(event.traceback).rstrip():
        lines += [[], [("Traceback", "bold accent")]]
        for line in traceback.split("\n"):
            lines += paragraphs(line, width, _traceback_style(line))
    if output := printable(event.output.replace("\r\n", "\n").replace("\r", "\n")).rstrip():
        lines += [[], [("The env's last output", "bold accent")], *paragraphs(output, width)]
    return lines


def _traceback_style(line: str) -> str:
    if line.lstrip().startswith(("File ", "Traceback ")) or not line.strip(" ^~"):
        return "muted"
    return "" if line.startswith(" ") else "bad"
