"""The plain-text report of `--once`."""

from collections import Counter
from collections.abc import Iterable, Iterator

from asyncrl_tui.formatting import clock, counted, duration, joined, number, one_line, percent, whole
from asyncrl_tui.run.bottleneck import find_bottleneck
from asyncrl_tui.run.folder import Run
from asyncrl_tui.run.records import Evaluation
from asyncrl_tui.run.slots import HEALTHY, STATES, name_of, problem_of

_SHOWN = 8


def report(run: Run) -> str:
    history = run.history
    sections = {
        "Recent incidents, by cause": _incidents(run),
        "Sub-envs with faults": _slots(run),
        "Recent evaluations": [_evaluation(result, run) for result in list(history.evaluations)[-_SHOWN:]],
        "Notes": [entry.headline for entry in history.incidents.recent if entry.kind == "note"][-_SHOWN:],
    }
    lines = [f"{one_line(str(run.path))}: {_listed([run.state.name, run.state.detail])}"]
    lines += [run.problem] if run.problem else []
    lines += [f"  {label:<15} {value}" for label, value in _figures(run) if value]
    for heading, section in sections.items():
        if rows := [f"  {row}".rstrip() for row in section]:
            lines += ["", heading, *rows]
    return "\n".join(lines)


def _figures(run: Run) -> Iterator[tuple[str, str]]:
    totals, history, share = run.totals, run.history, run.share_done
    yield "run", run.description.replace(" · ", ", ")
    yield "env steps", _listed([whole(totals.env_steps), share and f"{percent(share)} done"])
    yield "updates", whole(totals.updates)
    yield "speed", "" if run.steps_per_s is None else f"{whole(run.steps_per_s)} steps/s"
    left = run.seconds_left and f"{duration(run.seconds_left)} left"
    yield "time", _listed([duration(totals.seconds), left])
    yield "launches", str(history.launches) if history.launches > 1 else ""
    yield "episode return", number(totals.episode_return)
    for policy, series in list(history.scalars.under("return/").items())[: 2 * _SHOWN]:
        yield f"  {policy}", number(series.latest)
    if best := history.best:
        yield "best evaluation", f"{number(best.return_mean)} at {whole(best.env_steps)} steps"
    yield "env faults", whole(run.faults)
    yield "env restarts", whole(totals.env_restarts)
    yield "env timeouts", whole(run.timeouts)
    states = Counter(slot.state for slot in run.training_slots)
    yield "sub-envs", _listed(f"{states[state]:,} {state}" for state in STATES if states[state])
    if bottleneck := find_bottleneck(run):
        yield "bottleneck", f"{bottleneck.name}. {bottleneck.evidence}"
        yield "try", bottleneck.advice


def _incidents(run: Run) -> Iterator[str]:
    causes = run.history.incidents.causes
    for cause in causes[:_SHOWN]:
        latest, restarts = cause.latest, cause.restarts and counted(cause.restarts, "restart")
        facts = latest.what, cause.where, counted(cause.count, "time"), restarts
        yield f"{clock(latest.event.time)}  {_listed(facts)}"
        yield f"  {latest.headline}"
    if len(causes) > _SHOWN:
        yield f"and {len(causes) - _SHOWN} more"


def _slots(run: Run) -> Iterator[str]:
    fine = (*HEALTHY, "closed")
    slots = [slot for slot in run.slots if slot.restarts or slot.last_error or slot.state not in fine]
    slots.sort(key=lambda slot: (slot.state != "stuck", slot.state in fine, -slot.restarts))
    for slot in slots[:_SHOWN]:
        facts = slot.state, counted(slot.restarts, "restart"), counted(slot.timeouts, "timeout")
        yield f"{name_of(slot):<12} {_listed(facts)}  {one_line(problem_of(slot), 60)}"
    if len(slots) > _SHOWN:
        yield f"and {len(slots) - _SHOWN} more"


def _evaluation(result: Evaluation, run: Run) -> str:
    spread = "" if result.return_std is None else f" +/- {number(result.return_std)}"
    facts = [
        f"return {number(result.return_mean)}{spread}",
        one_line(result.status, 12),
        result.episodes is not None and counted(result.episodes, "episode"),
        result is run.history.best and "best",
    ]
    return f"{whole(result.env_steps):>11} steps  {_listed(facts)}"


def _listed(parts: Iterable[object]) -> str:
    return joined((part for part in parts if isinstance(part, str)), ", ")
