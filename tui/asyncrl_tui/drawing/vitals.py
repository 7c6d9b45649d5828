"""The headline figures."""

from typing import NamedTuple

from asyncrl_tui.drawing.ink import Line, Picture, fit
from asyncrl_tui.run.folder import Run
from asyncrl_tui.wording import compact, counted, duration, number, whole

_CARD_WIDTH, _CARD_HEIGHT = 16, 4


class _Tile(NamedTuple):
    label: str
    value: str
    note: str = ""
    style: str = ""


def vitals(run: Run, width: int, height: int) -> Picture:
    """As cards where there is room, and else as a row of labels over a row of values."""
    tiles = _tiles(run)
    count = len(tiles)
    if width >= _CARD_WIDTH * count and height >= _CARD_HEIGHT:
        blocks = [_card(tile, (width + place) // count) for place, tile in enumerate(tiles)]
    else:
        needs = [max(len(tile.label), len(tile.value)) for tile in tiles]
        spare = (width - sum(needs)) // count
        blocks = [_plain(tile, need + spare) for tile, need in zip(tiles, needs, strict=True)]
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
    history, totals, speed = run.history, run.totals, run.steps_per_s
    episodes, in_evaluation = history.progress.episodes, history.incidents.in_evaluation
    scores = history.scalars.get("eval/return_mean")
    elapsed, lost = duration(totals.seconds), history.progress.fault_rate
    time = _Tile("time", elapsed)
    if run.seconds_left is not None:
        time = _Tile("time left", duration(run.seconds_left), f"after {elapsed}")

    def faults(name: str, count: int, style: str) -> _Tile:
        note = f"+{in_evaluation[name]:,} in eval" if in_evaluation[name] else ""
        return _Tile(name, whole(count), note, style if count else "")

    return [
        _Tile("steps", whole(totals.env_steps), counted(totals.updates, "update") if totals.updates else ""),
        _Tile(
            "steps/s",
            whole(speed) if (speed or 0) >= 10 else number(speed),
            "" if run.state.is_live else "mean",
        ),
        time,
        _Tile(
            "return",
            number(totals.episode_return),
            f"{compact(episodes)} episodes" if episodes else "",
            "accent",
        ),
        _Tile(
            "eval",
            number(scores.latest if scores else None),
            counted(history.evaluation_count, "result"),
            "second",
        ),
        _Tile(
            "faults",
            whole(run.faults),
            f"{lost:.1%} lost" if lost else "",
            "bad" if run.faults else "",
        ),
        faults("restarts", totals.env_restarts, "warn"),
        faults("timeouts", run.timeouts, "warn"),
    ]
