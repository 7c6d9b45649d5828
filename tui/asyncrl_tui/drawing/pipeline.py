"""The stages from the envs to the learner, and which is the bottleneck."""

from typing import NamedTuple

from asyncrl_tui.drawing.text import Line, Picture, bar, fit, join_lines, width_of, wrapped
from asyncrl_tui.formatting import MISSING, latency, number, percent
from asyncrl_tui.run.bottleneck import Bottleneck, find_bottleneck
from asyncrl_tui.run.folder import Run

_LINES_FOR_A_LIST = 8


class _Stage(NamedTuple):
    name: str
    share: float | None
    value: str
    note: str


def pipeline(run: Run, width: int, height: int) -> Picture:
    """A stage a line where there is the height, and else all on one line."""
    bottleneck = find_bottleneck(run)
    stages = _stages(run)
    slowest = bottleneck.stage if bottleneck else None
    if height >= _LINES_FOR_A_LIST:
        lines = [*(_row(stage, stage.name == slowest, width) for stage in stages), []]
    else:
        rows = (_compact_row(stages, slowest, size) for size in range(12, -1, -1))
        lines = [next((line for line in rows if width_of(line) <= width), _compact_row(stages, slowest, 0))]
    return Picture([*lines, *_advice(run, bottleneck, width)], "Pipeline")


def _stages(run: Run) -> list[_Stage]:
    rates, progress, step_s = run.rates, run.history.progress, run.step_s
    healthy, total = run.healthy_envs or (0, 0)
    lag, limit = progress.policy_lag, run.setup.max_policy_lag

    def stage(name: str, share: float | None, meaning: str, wait: str, wait_share: float | None) -> _Stage:
        note = meaning if wait_share is None else f"{meaning}, {wait} {percent(wait_share)}"
        return _Stage(name, share, percent(share), note)

    stages = [
        _Stage(
            "envs",
            healthy / total if total else None,
            f"{healthy}/{total}" if total else MISSING,
            f"up, {latency(step_s)} a step" if step_s else "up",
        ),
        stage("acting", rates.acting, "busy", "held back", rates.rate_limited),
        stage("queue", progress.queue.fill, "full", "blocking", rates.queue_full),
        stage("learner", rates.learning, "busy", "waiting", rates.queue_empty),
        _Stage(
            "lag",
            lag / limit if lag and limit else None,
            number(lag if lag is None else round(lag, 1)),
            "updates" if limit is None else f"updates, of at most {limit}",
        ),
    ]
    return stages[3:4] if run.setup.num_envs == 0 else stages


def _row(stage: _Stage, is_bottleneck: bool, width: int) -> Line:
    name = "policy lag" if stage.name == "lag" else stage.name
    return [
        (f"{'▶' if is_bottleneck else ' '} {name:<11}", "bold warn" if is_bottleneck else ""),
        *bar(stage.share, max(4, width - 48), _style(stage, is_bottleneck)),
        *fit([(stage.value, "bold")], 10, ">"),
        (" " if stage.value == MISSING else f" {stage.note}", "muted"),
    ]


def _compact_row(stages: list[_Stage], slowest: str | None, bar_width: int) -> Line:
    def part(stage: _Stage) -> Line:
        is_bottleneck = stage.name == slowest
        usage = [*bar(stage.share, bar_width, _style(stage, is_bottleneck)), (" ", "")]
        usage = usage if bar_width and stage.name not in ("envs", "lag") else []
        return [(f"{stage.name} ", "bold warn" if is_bottleneck else "muted"), *usage, (stage.value, "bold")]

    return join_lines(map(part, stages), (" → ", "muted"))


def _style(stage: _Stage, is_bottleneck: bool) -> str:
    return "warn" if is_bottleneck else "good" if stage.name == "envs" else "accent"


def _advice(run: Run, bottleneck: Bottleneck | None, width: int) -> list[Line]:
    if bottleneck is None:
        reason = "while the run is paused" if run.state.name == "paused" else "until the log has timings"
        return wrapped([(f"The bottleneck is unknown {reason}.", "muted")], width)
    return [
        *wrapped([(f"Bottleneck: {bottleneck.name}.", "bold warn"), (bottleneck.evidence, "")], width),
        *wrapped([("Try", "bold"), (f"{bottleneck.advice}.", "")], width),
    ]
