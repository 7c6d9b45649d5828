"""The way from the envs to the learner, with its bottleneck."""

from typing import NamedTuple

from asyncrl_tui.drawing.ink import Line, Picture, bar, chained, fit, width_of, wrapped
from asyncrl_tui.run.bottleneck import Bottleneck, find_bottleneck
from asyncrl_tui.run.folder import Run
from asyncrl_tui.wording import MISSING, joined, latency, number, percent

_LINES_FOR_A_LIST = 8


class _Stage(NamedTuple):
    name: str
    share: float | None
    value: str
    note: str


def pipeline(run: Run, width: int, height: int) -> Picture:
    """A stage a line where there is the height, and else all on one line."""
    bottleneck, stages = find_bottleneck(run), _stages(run)
    culprit = bottleneck.stage if bottleneck else None
    if height >= _LINES_FOR_A_LIST:
        lines = [*(_row(stage, stage.name == culprit, width) for stage in stages), []]
    else:
        flows = (_flow(stages, culprit, size) for size in range(12, -1, -1))
        lines = [next((line for line in flows if width_of(line) <= width), _flow(stages, culprit, 0))]
    return Picture([*lines, *_verdict(run, bottleneck, width)], "Pipeline")


def _stages(run: Run) -> list[_Stage]:
    pace, progress, step_s = run.pace, run.history.progress, run.step_s
    healthy, total = run.healthy_envs or (0, 0)
    lag, limit, fill = progress.policy_lag, run.setup.max_policy_lag, progress.queue.fill

    def note(words: str, share: float | None) -> str:
        return "" if share is None else f"{words} {percent(share)}"

    stages = [
        _Stage(
            "envs",
            healthy / total if total else None,
            f"{healthy}/{total}" if total else MISSING,
            joined(["up", latency(step_s) + " a step" if step_s else None], ", "),
        ),
        _Stage(
            "acting", pace.acting, percent(pace.acting), joined(["busy", note("held back", pace.paced)], ", ")
        ),
        _Stage("queue", fill, percent(fill), joined(["full", note("blocking", pace.queue_full)], ", ")),
        _Stage(
            "learner",
            pace.learning,
            percent(pace.learning),
            joined(["busy", note("waiting", pace.queue_empty)], ", "),
        ),
        _Stage(
            "lag",
            lag / limit if lag and limit else None,
            number(lag if lag is None else round(lag, 1)),
            "updates" if limit is None else f"updates, of at most {limit}",
        ),
    ]
    return stages[3:4] if run.setup.num_envs == 0 else stages


def _row(stage: _Stage, is_culprit: bool, width: int) -> Line:
    name = "policy lag" if stage.name == "lag" else stage.name
    return [
        (f"{'▶' if is_culprit else ' '} {name:<11}", "bold warn" if is_culprit else ""),
        *bar(stage.share, max(4, width - 48), _style(stage, is_culprit)),
        *fit([(stage.value, "bold")], 10, ">"),
        (f" {stage.note * (stage.value != MISSING)}", "muted"),
    ]


def _flow(stages: list[_Stage], culprit: str | None, bar_width: int) -> Line:
    def part(stage: _Stage) -> Line:
        is_culprit = stage.name == culprit
        gauge = [*bar(stage.share, bar_width, _style(stage, is_culprit)), (" ", "")]
        return [
            (f"{stage.name} ", "bold warn" if is_culprit else "muted"),
            *(gauge if bar_width and stage.name not in ("envs", "lag") else []),
            (stage.value, "bold"),
        ]

    return chained(map(part, stages), (" → ", "muted"))


def _style(stage: _Stage, is_culprit: bool) -> str:
    return "warn" if is_culprit else "good" if stage.name == "envs" else "accent"


def _verdict(run: Run, bottleneck: Bottleneck | None, width: int) -> list[Line]:
    if bottleneck is None:
        reason = "while the run is paused" if run.state.name == "paused" else "until the log has timings"
        return wrapped([(f"The bottleneck is unknown {reason}.", "muted")], width)
    return [
        *wrapped([(f"Bottleneck: {bottleneck.name}.", "bold warn"), (bottleneck.evidence, "")], width),
        *wrapped([("Try", "bold"), (f"{bottleneck.advice}.", "")], width),
    ]
