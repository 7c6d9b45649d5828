"""The top of the screen: which run this is, its state, the tabs' labels, and the row of key numbers."""

from typing import NamedTuple

from asyncrl_tui.drawing.symbols import RUN_SYMBOLS, SLOT_SYMBOLS
from asyncrl_tui.drawing.text import Line, Picture, Span, bar, fit, justified
from asyncrl_tui.formatting import compact, duration, joined, number, percent, whole
from asyncrl_tui.run.folder import Run

_WIDE = 120
_CARD_WIDTH, _CARD_HEIGHT = 16, 4


class _Tile(NamedTuple):
    label: str
    value: str
    note: str = ""
    style: str = ""


def header(run: Run, width: int, height: int) -> Picture:
    symbol, style = RUN_SYMBOLS[run.state.name]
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
    lines = [justified(left, right, width)]
    if run.problem:
        lines.append(fit([(f" ! {run.problem}", "bold warn")], width))
    return Picture(lines)


def tab_labels(run: Run) -> list[tuple[str, Span | None]]:
    """A tab has a badge where there is something in it that should be seen."""
    total, states = run.history.incidents.total, [slot.state for slot in run.slots]
    worst = next((state for state in ("stuck", "down", "retired") if state in states), None)
    return [
        ("Overview", None),
        (
            "Sub-envs",
            (f"{SLOT_SYMBOLS[worst][0]}{states.count(worst)}", SLOT_SYMBOLS[worst][1]) if worst else None,
        ),
        ("Incidents", (f"({compact(total)})", "warn") if total else None),
        ("Evaluation", None),
        ("Metrics", None),
    ]


def key_stats(run: Run, width: int, height: int) -> Picture:
    """As cards where there is room, and else as a row of labels over a row of values."""
    tiles = _tiles(run)
    count = len(tiles)
    if width >= _CARD_WIDTH * count and height >= _CARD_HEIGHT:
        blocks = [_card(tile, (width + index) // count) for index, tile in enumerate(tiles)]
    else:
        widths = [max(len(tile.label), len(tile.value)) for tile in tiles]
        spare = (width - sum(widths)) // count
        blocks = [_plain(tile, least + spare) for tile, least in zip(tiles, widths, strict=True)]
    return Picture([[span for part in parts for span in part] for parts in zip(*blocks, strict=True)])


def _plain(tile: _Tile, width: int) -> list[Line]:
    return [fit([span], width, "^") for span in ((tile.label, "muted"), (tile.value, f"bold {tile.style}"))]


def _card(tile: _Tile, width: int) -> list[Line]:
    side, spans = ("│", "faint"), ((tile.value, f"bold {tile.style}"), (tile.note, "muted"))
    return [
        [("╭─ ", "faint"), (tile.label, "muted"), (f" {'─' * (width - len(tile.label) - 5)}╮", "faint")],
        *([side, *fit([span], width - 2, "^"), side] for span in spans),
        [(f"╰{'─' * (width - 2)}╯", "faint")],
    ]


def _tiles(run: Run) -> list[_Tile]:
    history, totals = run.history, run.totals
    speed, left_s = run.steps_per_s, run.seconds_left
    progress, evaluations = history.progress, history.scalars.get("eval/return_mean")
    eval_return = number(evaluations.latest if evaluations else None)
    elapsed = duration(totals.seconds)
    mean = f"mean {whole(run.mean_steps_per_s)}" if run.state.is_live else "mean"
    lost = f"{progress.fault_rate:.1%} lost" if progress.fault_rate else ""
    stuck = sum(slot.state == "stuck" for slot in run.slots) if run.state.is_live else 0

    def counter(name: str, count: int, note: str, style: str) -> _Tile:
        more = history.incidents.in_evaluation[name]
        note = note or (f"+{more:,} in eval" if more else "")
        return _Tile(name, whole(count), note, style if count else "")

    return [
        _Tile("steps", whole(totals.env_steps), _count_note(totals.updates, "update")),
        _Tile("steps/s", whole(speed) if (speed or 0) >= 10 else number(speed), mean),
        _Tile("time", elapsed)
        if left_s is None
        else _Tile("time left", duration(left_s), f"after {elapsed}"),
        _Tile("return", number(totals.episode_return), _count_note(progress.episodes, "episode"), "accent"),
        _Tile("eval", eval_return, _count_note(history.evaluation_count, "result"), "second"),
        counter("faults", run.faults, lost, "bad"),
        counter("restarts", totals.env_restarts, "", "warn"),
        counter("timeouts", run.timeouts, f"{stuck:,} stuck now" if stuck else "", "warn"),
    ]


def _count_note(count: int | None, noun: str) -> str:
    return f"{compact(count)} {noun}{'' if count == 1 else 's'}" if count else ""
