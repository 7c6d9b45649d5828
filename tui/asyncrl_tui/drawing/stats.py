"""The headline figures."""

from typing import NamedTuple

from asyncrl_tui.drawing.ink import Line, Picture, fit
from asyncrl_tui.run.folder import Run
from asyncrl_tui.wording import compact, duration, number, whole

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
    history, totals, speed, left_s = run.history, run.totals, run.steps_per_s, run.seconds_left
    progress, scores = history.progress, history.scalars.get("eval/return_mean")
    elapsed, stuck = duration(totals.seconds), sum(slot.state == "stuck" for slot in run.slots)
    mean = f"mean {whole(run.mean_steps_per_s)}" if run.state.is_live else "mean"

    def trouble(name: str, count: int, note: str, style: str) -> _Tile:
        more = history.incidents.in_evaluation[name]
        return _Tile(name, whole(count), note or (f"+{more:,} in eval" if more else ""), style * bool(count))

    return [
        _Tile("steps", whole(totals.env_steps), _some(totals.updates, "update")),
        _Tile("steps/s", whole(speed) if (speed or 0) >= 10 else number(speed), mean),
        _Tile("time", elapsed)
        if left_s is None
        else _Tile("time left", duration(left_s), f"after {elapsed}"),
        _Tile("return", number(totals.episode_return), _some(progress.episodes, "episode"), "accent"),
        _Tile(
            "eval",
            number(scores.latest if scores else None),
            _some(history.evaluation_count, "result"),
            "second",
        ),
        trouble(
            "faults", run.faults, f"{progress.fault_rate:.1%} lost" if progress.fault_rate else "", "bad"
        ),
        trouble("restarts", totals.env_restarts, "", "warn"),
        trouble(
            "timeouts", run.timeouts, f"{stuck:,} stuck now" if stuck and run.state.is_live else "", "warn"
        ),
    ]


def _some(count: int | None, noun: str) -> str:
    return f"{compact(count)} {noun}{'s' * (count != 1)}" if count else ""
