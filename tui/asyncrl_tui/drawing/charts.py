"""The charts of a run."""

from itertools import islice

from asyncrl_tui.drawing.ink import Line, Picture, flowed, notice
from asyncrl_tui.drawing.marks import evaluation_mark
from asyncrl_tui.drawing.plot import Mark, Trace, plot, smoothed
from asyncrl_tui.run.folder import Run
from asyncrl_tui.run.series import Axis, Series
from asyncrl_tui.wording import counted, duration, joined, number, one_line, whole

_POLICY_STYLES = ("accent", "second", "good", "warn", "third", "bad")
_POLICY_LETTERS = "ABCDEF"


def training_chart(run: Run, width: int, height: int) -> Picture:
    scalars, title = run.history.scalars, "Training return"
    if policies := scalars.under("return/"):
        return _policies_chart(policies, title, width, height)
    if series := scalars.get("episode_return"):
        return Picture(series_chart(series, width, height), title, f"peak {number(series.high)}")
    if run.setup.num_envs == 0 and (loss := next((name for name in scalars if "loss" in name), None)):
        return Picture(series_chart(scalars[loss], width, height), loss, number(scalars[loss].latest))
    reason = "This run has no training envs." if run.setup.num_envs == 0 else "No episode has finished yet."
    return Picture(notice(reason, width, height), title)


def evaluation_chart(run: Run, width: int, height: int) -> Picture:
    history, title = run.history, "Evaluation return"
    if policies := history.scalars.under("eval/return/"):
        return _policies_chart(policies, title, width, height)
    since, best = history.evaluating_since, history.best
    running = f"evaluating for {duration(run.now - since)}" if since and run.state.is_live else None
    marks = [
        Mark(result.env_steps or 0, result.return_mean, evaluation_mark(result.status))
        for result in history.evaluations
        if result.status != "complete" and result.return_mean is not None
    ]
    traces = []
    if best and best.return_mean is not None and (series := history.scalars.get("eval/return_mean")):
        traces.append(Trace(series.points(), "second"))
        marks.append(Mark(best.env_steps or 0, best.return_mean, ("★", "bold warn")))
    if not marks:
        reason = "No evaluation has a result yet." if history.evaluations else "No evaluation yet."
        return Picture(notice(reason, width, height), title, running or "")
    caption = joined([running, f"★ best {number(best.return_mean)}" if best else None])
    return Picture(plot(traces, width, height, marks=marks), title, caption)


def speed_chart(run: Run, width: int, height: int) -> Picture:
    series, title = run.history.scalars.get("steps_per_s"), "Steps a second"
    if series is None:
        return Picture(notice("No update yet.", width, height), title)
    return Picture(usage_chart(series, width, height), title, f"peak {whole(series.high)}")


def usage_chart(series: Series, width: int, height: int) -> list[Line]:
    """From 0, so that jitter does not look like a swing."""
    return plot([Trace(series.points("time"), "third")], width, height, "time", from_zero=True)


def series_chart(
    series: Series, width: int, height: int, axis: Axis = "steps", smoothing: float = 0
) -> list[Line]:
    axis = axis if series.has_steps else "time"
    points = series.points(axis)
    return plot([Trace(smoothed(points, smoothing) if smoothing else points, "accent")], width, height, axis)


def _policies_chart(policies: dict[str, Series], title: str, width: int, height: int) -> Picture:
    """Each line ends in a letter, so that the legend works without colour."""
    shown = list(zip(islice(policies.items(), 6), _POLICY_STYLES, _POLICY_LETTERS, strict=False))
    keys = (
        [(letter, f"bold {style}"), (f" {one_line(name, 16)} ", "muted"), (number(series.latest), "")]
        for (name, series), style, letter in shown
    )
    legend = flowed(keys, width, gap=2)
    traces = [Trace(series.points(), style, letter) for (_, series), style, letter in shown]
    hidden = len(policies) - len(shown)
    caption = f"{counted(hidden, 'other')} in Metrics" if hidden else "by policy"
    return Picture([*legend, *plot(traces, width, height - len(legend))], title, caption)
