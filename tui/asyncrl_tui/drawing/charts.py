"""The charts of a run: its returns, its speed, and what it takes of the machine."""

from itertools import islice

from asyncrl_tui.drawing.plot import Marker, Trace, plot, smoothed
from asyncrl_tui.drawing.symbols import evaluation_symbol
from asyncrl_tui.drawing.text import Line, Picture, bar, flow, placeholder, sparkline
from asyncrl_tui.formatting import (
    MISSING,
    clock,
    counted,
    duration,
    joined,
    megabytes,
    number,
    one_line,
    percent,
    whole,
)
from asyncrl_tui.run.folder import Run
from asyncrl_tui.run.series import Axis, Series

_POLICY_STYLES = ("accent", "second", "good", "warn", "third", "bad")
_POLICY_LETTERS = "ABCDEF"
_LIST_LINES, _CHART_LINES = 4, 5


def training_chart(run: Run, width: int, height: int) -> Picture:
    scalars, title = run.history.scalars, "Training return"
    if policies := scalars.under("return/"):
        return _policies_chart(policies, title, width, height)
    if series := scalars.get("episode_return"):
        return Picture(series_chart(series, width, height), title, f"peak {number(series.high)}")
    if run.setup.num_envs == 0 and (loss := next((name for name in scalars if "loss" in name), None)):
        return Picture(series_chart(scalars[loss], width, height), loss, number(scalars[loss].latest))
    reason = "This run has no training envs." if run.setup.num_envs == 0 else "No episode has finished yet."
    return Picture(placeholder(reason, width, height), title)


def evaluation_chart(run: Run, width: int, height: int) -> Picture:
    history, title = run.history, "Evaluation return"
    if policies := history.scalars.under("eval/return/"):
        return _policies_chart(policies, title, width, height)
    since, best = history.evaluating_since, history.best
    running = f"evaluating for {duration(run.now - since)}" if since and run.state.is_live else None
    markers = [
        Marker(result.env_steps or 0, result.return_mean, evaluation_symbol(result.status))
        for result in history.evaluations
        if result.status != "complete" and result.return_mean is not None
    ]
    traces = []
    if best and best.return_mean is not None and (series := history.scalars.get("eval/return_mean")):
        traces.append(Trace(series.points(), "second"))
        markers.append(Marker(best.env_steps or 0, best.return_mean, ("★", "bold warn")))
    if not markers:
        reason = "No evaluation has a result yet." if history.evaluations else "No evaluation yet."
        return Picture(placeholder(reason, width, height), title, running or "")
    caption = joined([running, f"★ best {number(best.return_mean)}" if best else None])
    return Picture(plot(traces, width, height, markers=markers), title, caption)


def speed_chart(run: Run, width: int, height: int) -> Picture:
    series = run.history.scalars.get("steps_per_s")
    title = "Steps a second"
    if series is None:
        return Picture(placeholder("No update yet.", width, height), title)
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
    legend = flow(keys, width, gap=2)
    traces = [Trace(series.points(), style, letter) for (_, series), style, letter in shown]
    hidden = len(policies) - len(shown)
    caption = f"{counted(hidden, 'other')} in Metrics" if hidden else "by policy"
    return Picture([*legend, *plot(traces, width, height - len(legend))], title, caption)


def machine(run: Run, width: int, height: int) -> Picture:
    """A resource to a line where there is the height, and else all on one line."""
    system, saved = run.history.progress.system, run.history.checkpoint
    caption = f"checkpoint {clock(saved.time)}, at {whole(saved.env_steps)} steps" if saved else ""
    if system is None:
        return Picture(placeholder("CPU and memory are not in the log.", width, height), "Machine", caption)
    cpu = MISSING if system.cpu_percent is None else percent(system.cpu_percent / 100)
    resources = [("CPU", f"{cpu} of {counted(system.cores, 'core')}" if system.cores else cpu, "cpu_percent")]
    if system.memory_mb is not None:
        resources.append(("memory", megabytes(system.memory_mb), "memory_mb"))
    if system.gpu_percent is not None:
        resources.append(("GPU", percent(system.gpu_percent / 100), "gpu_percent"))
    if system.gpu_memory_mb is not None:
        resources.append(("GPU memory", megabytes(system.gpu_memory_mb), "gpu_memory_mb"))
    if height < _LIST_LINES:
        parts = ([(f"{label} ", "muted"), (value, "bold")] for label, value, _ in resources)
        return Picture(flow(parts, width), "Machine", caption)
    lines: list[Line] = []
    for label, value, name in resources:
        lines.append([(f"{label:<11}", "muted"), (f"{value:<17}", "bold"), *_usage(run, name, width - 28)])
    if height - len(lines) > _CHART_LINES and (series := run.history.scalars.get("system/cpu_percent")):
        lines += [[("CPU %", "muted")], *usage_chart(series, width, height - len(lines) - 1)]
    return Picture(lines, "Machine", caption)


def _usage(run: Run, name: str, width: int) -> Line:
    """A share is a bar, and an amount shows its whole history, so that a leak stands out."""
    if (series := run.history.scalars.get(f"system/{name}")) is None or width < 1:
        return []
    if name.endswith("percent"):
        return bar(series.latest / 100, width, "third")
    highs = [point.high for point in series.points()]
    size = min(width, len(highs))
    peaks = [max(highs[i * len(highs) // size : (i + 1) * len(highs) // size]) for i in range(size)]
    return [(sparkline(peaks, width), "pale third")]
