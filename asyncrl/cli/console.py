"""A run's events for a person: a progress bar on a terminal, and plain lines anywhere else."""

import math
import sys
from collections import Counter, defaultdict
from textwrap import shorten
from typing import Self

from rich import progress as bars
from rich.console import Console

from asyncrl import events
from asyncrl.config import Stop
from asyncrl_tui.formatting import printable

_PLAIN_INTERVAL_S = 5.0
_FAULTS_SHOWN = 3
_POLICIES_SHOWN = 3
_LEAVES_WIDTH = 200
_STOP_HEADINGS = {
    "signal": "Stopped by a signal",
    "error": "Failed",
    "stopped": "Stopped",
    "cancelled": "Cancelled",
}


def warn(message: str) -> None:
    print(f"asyncrl: warning: {printable(message)}", file=sys.stderr)


class ConsoleView:
    """Use it as a context manager. Its methods block on the terminal."""

    def __init__(self, stop: Stop) -> None:
        self._stop = stop.resolved()
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = bars.Progress(
            bars.BarColumn(bar_width=20),
            bars.TaskProgressColumn(),
            bars.TextColumn("{task.description}", markup=False),
            bars.TimeRemainingColumn(compact=True),
            console=self._console,
            auto_refresh=False,
            transient=True,
            disable=not self._console.is_interactive,
        )
        self._task = self._bar.add_task("waiting for the first update", total=None)
        self._next_line_s = self._earlier_s = 0.0
        self._training = self._nothing_to_train = False
        self._eval_return: float | None = None
        self._faults: Counter[tuple[str, str]] = Counter()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, event: events.Event) -> None:
        match event:
            case events.RunStart():
                self._training = True
                self._nothing_to_train = event.env_steps >= event.stop.get("env_steps", math.inf)
                algorithm = event.algorithm.upper()
                self._print(f"Training {algorithm} on {event.env} ({event.device}) in {event.run_dir}")
                self._print(_encoders_text(event))
                self._earlier_s = event.seconds
                if event.env_steps:
                    self._print(f"Resuming after {event.env_steps:,} steps")
            case events.Progress():
                self._training = not event.final
                self._show_progress(event)
            case events.EvaluationResult():
                self.show_evaluation(event)
            case events.EvaluationStart() if not self._training:
                self._print(f"Evaluating, for at most {event.timeout_s:g} s")
            case events.EnvFault():
                self._show_fault(event)
            case events.EnvRetired():
                self._print(f"env {event.env_index} keeps failing, so the run goes on without it", "red")
            case events.RunnerRestart():
                self._print(f"runner {event.worker_index} failed and is restarting\n{event.traceback}", "red")
            case events.Note():
                self._print(event.message)
            case events.RunWarning():
                self._print(f"warning: {event.message}", "yellow")
            case events.RunEnd():
                self._print(_summary_text(event.summary, nothing_to_train=self._nothing_to_train))

    def show_evaluation(self, result: events.EvaluationResult, *, in_full: bool = False) -> None:
        if result.status == "complete":
            self._eval_return = result.return_mean
        if in_full:
            finished = result.episodes - result.scored_crashes
            rows = {
                "episodes": f"{finished} finished, {result.scored_crashes} crashed",
                "crash rate": f"{result.crash_rate:.1%} at the first attempt",
                "steps": f"{result.steps:,}",
                "return": f"{_number(result.return_mean)} +/- {_number(result.return_std)}",
                "length": _number(result.length_mean),
                "reward a step": _number(result.reward_per_step),
                **{name: _number(value) for name, value in result.metrics.items()},
            }
            self._print(_table(f"Evaluation after {result.env_steps:,} steps: {result.status}", rows))

    def _show_progress(self, event: events.Progress) -> None:
        text = f"{event.env_steps:,} steps  {event.steps_per_s:,.0f}/s"
        text += f"  return {_number(event.episode_return)}"
        returns = {key: mean for key, mean in event.metrics.items() if key.startswith("return/")}
        by_policy = [(key.removeprefix("return/"), mean) for key, mean in returns.items()]
        if 0 < len(by_policy) <= _POLICIES_SHOWN:
            text += f" ({', '.join(f'{name} {_number(mean)}' for name, mean in by_policy)})"
        if self._eval_return is not None:
            text += f"  eval {_number(self._eval_return)}"
        if event.env_faults:
            text += f" ({event.fault_rate:.1%} of episodes lost, {event.env_restarts:,} restarts)"
        if not self._bar.disable:
            seconds = event.seconds - self._earlier_s
            rules = (event.env_steps, self._stop.env_steps), (seconds, self._stop.seconds)
            shares = [done / limit for done, limit in rules if limit]
            total = 1.0 if shares else None
            done = max(shares, default=0)
            self._bar.update(self._task, description=text, total=total, completed=done, refresh=True)
        elif event.seconds >= self._next_line_s or event.final:
            self._next_line_s = event.seconds + _PLAIN_INTERVAL_S
            self._print(f"{event.seconds:6.0f} s  {text}")

    def _show_fault(self, fault: events.EnvFault) -> None:
        """The first of each kind with its traceback, a few more in brief, and the rest only in the log."""
        self._faults[fault.kind, fault.phase] += 1
        seen = self._faults[fault.kind, fault.phase]
        if seen <= _FAULTS_SHOWN:
            self._print(f"env {fault.env_index}: {fault.kind} in {fault.phase}: {fault.message}", "yellow")
        if seen == 1 and fault.traceback:
            self._print(fault.traceback.rstrip())
        if seen == _FAULTS_SHOWN:
            self._print("More faults like these are shown only in events.jsonl.")

    def _print(self, text: str, style: str | None = None) -> None:
        self._console.print(printable(text), style=style)


def _encoders_text(start: events.RunStart) -> str:
    """Leaves that are treated alike share a line."""
    leaves = defaultdict(list)
    for leaf, encoder in start.encoders.items():
        leaves[encoder].append(leaf)
    lines = (
        f"  {shorten(', '.join(names), _LEAVES_WIDTH, placeholder=f' ... ({len(names)} in all)')}: {encoder}"
        for encoder, names in leaves.items()
    )
    return "\n".join([f"{start.parameters:,} parameters", *lines])


def _crashes(share: float | None) -> str:
    return f" ({share:.1%} of episodes crashed)" if share else ""


def _summary_text(summary: events.Summary, *, nothing_to_train: bool) -> str:
    speed = summary.env_steps / summary.seconds if summary.seconds else 0
    rows = {
        "env steps": f"{summary.env_steps:,} in {summary.seconds:.1f} s ({speed:,.0f}/s)",
        "updates": f"{summary.updates:,}",
        "episode return": _number(summary.episode_return) + _crashes(summary.fault_rate),
        "eval return": _number(summary.eval_return) + _crashes(summary.eval_crash_rate),
        "env restarts": f"{summary.env_restarts:,}",
        "run folder": summary.run_dir,
    }
    heading = _STOP_HEADINGS.get(summary.stop_reason, f"Finished: reached stop.{summary.stop_reason}")
    if nothing_to_train and summary.stop_reason == "env_steps":
        heading = "Nothing was left to train. This is the stored run"
    return _table(heading, rows)


def _table(heading: str, rows: dict[str, str]) -> str:
    return "\n".join([heading, *(f"  {label:<15} {value}" for label, value in rows.items())])


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"
