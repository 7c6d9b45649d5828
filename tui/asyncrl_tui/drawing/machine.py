"""What a run takes of the machine."""

from asyncrl_tui.drawing.charts import usage_chart
from asyncrl_tui.drawing.ink import Line, Picture, bar, flowed, notice, sparkline
from asyncrl_tui.run.folder import Run
from asyncrl_tui.wording import MISSING, clock, counted, megabytes, percent, whole

_GAUGE_LINES, _CHART_LINES = 4, 5


def machine(run: Run, width: int, height: int) -> Picture:
    """A gauge a line where there is the height, and else all on one line."""
    system, saved = run.history.progress.system, run.history.checkpoint
    caption = f"checkpoint {clock(saved.time)}, at {whole(saved.env_steps)} steps" if saved else ""
    if system is None:
        return Picture(notice("CPU and memory are not in the log.", width, height), "Machine", caption)
    cpu = MISSING if system.cpu_percent is None else percent(system.cpu_percent / 100)
    gauges = [("CPU", f"{cpu} of {counted(system.cores, 'core')}" if system.cores else cpu, "cpu_percent")]
    if system.memory_mb is not None:
        gauges.append(("memory", megabytes(system.memory_mb), "memory_mb"))
    if system.gpu_percent is not None:
        gauges.append(("GPU", percent(system.gpu_percent / 100), "gpu_percent"))
    if system.gpu_memory_mb is not None:
        gauges.append(("GPU memory", megabytes(system.gpu_memory_mb), "gpu_memory_mb"))
    if height < _GAUGE_LINES:
        parts = ([(f"{label} ", "muted"), (value, "bold")] for label, value, _ in gauges)
        return Picture(flowed(parts, width), "Machine", caption)
    lines: list[Line] = []
    for label, value, name in gauges:
        lines.append([(f"{label:<11}", "muted"), (f"{value:<17}", "bold"), *_gauge(run, name, width - 28)])
    if height - len(lines) > _CHART_LINES and (series := run.history.scalars.get("system/cpu_percent")):
        lines += [[("CPU %", "muted")], *usage_chart(series, width, height - len(lines) - 1)]
    return Picture(lines, "Machine", caption)


def _gauge(run: Run, name: str, width: int) -> Line:
    """A share is a bar, and an amount shows its whole history, so that a leak stands out."""
    if (series := run.history.scalars.get(f"system/{name}")) is None or width < 1:
        return []
    if name.endswith("percent"):
        return bar(series.latest / 100, width, "third")
    highs = [point.high for point in series.points()]
    size = min(width, len(highs))
    peaks = [max(highs[i * len(highs) // size : (i + 1) * len(highs) // size]) for i in range(size)]
    return [(sparkline(peaks, width), "pale third")]
