"""All that `events.jsonl` has said so far, in bounded memory."""

from collections import deque
from collections.abc import Sequence

from asyncrl_tui.run.incidents import EVENT_TYPES, Incidents
from asyncrl_tui.run.records import (
    Checkpoint,
    End,
    Evaluation,
    Fields,
    IncidentEvent,
    Progress,
    Start,
    convert_leniently,
)
from asyncrl_tui.run.series import Scalars, all_numbers, is_number

RECENT_PROGRESS = 11
MAX_EVALUATIONS = 2000


class History:
    def __init__(self) -> None:
        self.start: Start | None = None
        self.end: End | None = None
        """Those of the latest launch."""
        self.launches = 0
        self.progress = Progress()
        self.recent: deque[Progress] = deque(maxlen=RECENT_PROGRESS)
        """The last few of the latest launch, whose running totals can be compared."""
        self.scalars = Scalars()
        self.incidents = Incidents()
        self.evaluations: deque[Evaluation] = deque(maxlen=MAX_EVALUATIONS)
        self.evaluation_count = 0
        self.best: Evaluation | None = None
        self.evaluating_since: float | None = None
        self.checkpoint: Checkpoint | None = None
        self.first_time = self.last_time = 0.0
        self._progress_rows: list[Fields] = []
        self._evaluation_rows: list[Fields] = []

    @property
    def seconds(self) -> float:
        """How long the run has trained."""
        logged = self.progress.seconds
        return max(0, self.progress.time - self.first_time) if logged is None else logged

    def add(self, events: Sequence[Fields]) -> None:
        for event in events:
            if is_number(moment := event.get("time")):
                self.first_time, self.last_time = self.first_time or event["time"], event["time"]
            match event.get("type"):
                case "progress":
                    self._progress_rows.append(event)
                    self.end = None
                case str(name) if name in EVENT_TYPES:
                    self.incidents.add(convert_leniently(event, IncidentEvent))
                case "evaluation":
                    self._add_evaluation(event)
                case "evaluation_start":
                    self.evaluating_since = self.last_time if moment else None
                case "checkpoint":
                    self.checkpoint = convert_leniently(event, Checkpoint)
                case "run_start":
                    self._launch(convert_leniently(event, Start))
                case "run_end":
                    self._finish(convert_leniently(event, End))
        self._flush_progress()
        self._flush_evaluations()

    def _launch(self, start: Start) -> None:
        self._flush_progress()
        self.start, self.end, self.evaluating_since = start, None, None
        self.launches += 1
        self.recent.clear()
        self.progress.paused = self.progress.final = False
        self.progress.env_steps, self.progress.seconds = start.env_steps, start.seconds
        self.incidents.relaunch()

    def _finish(self, end: End) -> None:
        self.end, self.evaluating_since = end, None
        if end.error:
            headline, _, details = end.error.strip().partition("\n")
            if headline.startswith("Traceback"):
                headline, details = details.rpartition("\n")[2], end.error
            fatal = IncidentEvent("fatal", end.time, message=headline, traceback=details.strip("\n"))
            self.incidents.add(fatal)

    def _add_evaluation(self, event: Fields) -> None:
        result = convert_leniently(event, Evaluation)
        self.evaluations.append(result)
        self.evaluation_count += 1
        self.evaluating_since = None
        if result.status != "complete" or result.return_mean is None:
            return
        self._evaluation_rows.append(event)
        best_return = self.best.return_mean if self.best else None
        if result.best or best_return is None or result.return_mean > best_return:
            self.best = result

    def _flush_evaluations(self) -> None:
        rows, self._evaluation_rows = self._evaluation_rows, []
        if rows:
            steps = _filled(rows, "env_steps", self.progress.env_steps or 0)
            seconds = [moment - self.first_time for moment in _filled(rows, "time", self.last_time)]
            self.scalars.record(rows, steps, seconds, prefix="eval/")

    def _flush_progress(self) -> None:
        rows, self._progress_rows = self._progress_rows, []
        if not rows:
            return
        steps = _filled(rows, "env_steps", self.progress.env_steps or 0)
        times = _filled(rows, "time", self.progress.time or self.first_time)
        if "steps_per_s" not in rows[-1]:
            self._add_speeds(rows, steps, times)
        self.scalars.record(rows, steps, [moment - self.first_time for moment in times])
        self.recent.extend(convert_leniently(row, Progress) for row in rows[-RECENT_PROGRESS:])
        self.progress = self.recent[-1]
        self.progress.env_steps, self.progress.time = max(0, int(steps[-1])), times[-1]

    def _add_speeds(self, rows: list[Fields], steps: list[float], times: list[float]) -> None:
        steps_then, then = self.progress.env_steps or steps[0], self.progress.time or times[0]
        for row, steps_now, now in zip(rows, steps, times, strict=True):
            if now > then and steps_now >= steps_then:
                row["steps_per_s"] = (steps_now - steps_then) / (now - then)
            steps_then, then = steps_now, now


def _filled(rows: Sequence[Fields], key: str, previous: float) -> list[float]:
    """A column in which each unusable value repeats the one before it."""
    values = [row.get(key, "") for row in rows]
    if all_numbers(values):
        return values
    return [previous := value if is_number(value) else previous for value in values]
