"""The top of the screen: which run this is, its state, and the tabs' labels."""

from asyncrl_tui.drawing.ink import Line, Picture, Span, apart, bar, fit
from asyncrl_tui.drawing.marks import RUN, SLOT
from asyncrl_tui.run.folder import Run
from asyncrl_tui.wording import compact, joined, percent

_WIDE = 120


def header(run: Run, width: int, height: int) -> Picture:
    symbol, style = RUN[run.state.name]
    resumed = "resumed" if run.history.launches > 1 or run.setup.env_steps else None
    left: Line = [
        (f" {symbol} {run.state.name.upper()} ", f"bold reverse {style}"),
        (f" {run.state.detail} " if run.state.detail else "", style),
        (f" {run.name}", "bold"),
        (f"  {joined([run.description, resumed])}", "muted"),
    ]
    right: Line = []
    if (share := run.share_done) is not None and run.state.name != "loading":
        right = [*bar(share, 30 if width >= _WIDE else 8, style), (f" {percent(share):>4} ", "bold")]
    lines = [apart(left, right, width)]
    if run.problem:
        lines.append(fit([(f" ! {run.problem}", "bold warn")], width))
    return Picture(lines)


def tab_labels(run: Run) -> list[tuple[str, Span | None]]:
    """A tab has a badge where there is something in it that should be seen."""
    total, states = run.history.incidents.total, [slot.state for slot in run.slots]
    worst = next((state for state in ("stuck", "down", "retired") if state in states), None)
    return [
        ("Overview", None),
        ("Sub-envs", (f"{SLOT[worst][0]}{states.count(worst)}", SLOT[worst][1]) if worst else None),
        ("Incidents", (f"({compact(total)})", "warn") if total else None),
        ("Evaluation", None),
        ("Metrics", None),
    ]
