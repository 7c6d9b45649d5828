"""One run folder, and the figures that every view of it shares."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import TypeVar

from msgspec.structs import replace

from asyncrl.events import FORMAT_VERSION
from asyncrl.live import STATUS_FILE
from asyncrl_tui.formatting import joined, one_line, percent
from asyncrl_tui.run.files import LOG_FILE, SUMMARY_FILE, LogReplaced, Tail, WatchedFile, parse_toml
from asyncrl_tui.run.history import History
from asyncrl_tui.run.liveness import State, is_process_alive, state_of
from asyncrl_tui.run.records import End, Progress, Settings, Slot, Start, Status, Summary, convert_leniently
from asyncrl_tui.run.slots import HEALTHY, Slots

T = TypeVar("T")

_CLOCK_SKEW_S = 300.0
_SHORTEST_SPAN_S = 0.5


class Run:
    """Call `read_log` to take in events, and then `refresh`. It only ever reads."""

    def __init__(self, path: Path, last_bytes: int | None = None) -> None:
        """With `last_bytes`, only that much of the log is read."""
        self.path = path
        self.name = one_line(path.absolute().name)
        self.state = State("loading")
        self.rates = Rates()
        self.setup = Start()
        self.now = time.time()
        self._last_bytes = last_bytes
        self._reset()

    def load(self) -> "Run":
        self.read_log()
        while self.is_loading:
            self.read_log()
        self.refresh()
        return self

    def read_log(self) -> bool:
        """Read one piece, and return whether there was anything new."""
        try:
            events = self._tail.read()
        except LogReplaced:
            self._reset()
            events = self._tail.read()
        self.history.add(events)
        if events and self._has_caught_up:
            self._grew_at = time.time()
        self._has_caught_up |= not self.is_loading
        return bool(events)

    def refresh(self) -> None:
        """Look at the process and the small files, and update the state."""
        is_alive = is_process_alive(self.history.start)
        if is_alive is False and self.read_log():  # it may have ended in good order since the last look
            is_alive = is_process_alive(self.history.start)
        self._status.refresh()
        self._summary.refresh()
        for config in self._configs:
            config.refresh()
        self.now = time.time()
        self.setup = self._setup()
        self.rates = _measure_rates(self.history.recent)
        self.state = self._find_state(is_alive)
        if self.status is not None:
            self._slots.update(self.status.slots)
        self.__dict__.pop("slots", None)

    @property
    def is_loading(self) -> bool:
        return self._tail.share_read < 1

    @property
    def problem(self) -> str | None:
        """Why the view may be incomplete."""
        records = self.history.start, self._status.value, self.end and self.end.summary
        version = max((record.format_version for record in records if record), default=0)
        if version > FORMAT_VERSION:
            return f"This run is in format {version}, which needs a newer asyncrl: parts may be missing."
        return self._tail.problem

    @property
    def status(self) -> Status | None:
        """None too if it was left by an earlier launch."""
        status = self._status.value
        return status if status and status.time >= self.setup.time else None

    @property
    def end(self) -> End | None:
        summary = self._summary.value
        if self.history.end or summary is None or self._summary.modified < self.setup.time:
            return self.history.end
        return End(self._summary.modified, summary)

    @property
    def stage(self) -> str:
        if self.status and self.status.stage:
            return self.status.stage
        progress = self.history.progress
        return "paused" if progress.paused else "finishing" if progress.final else ""

    @property
    def description(self) -> str:
        parts = self.setup.env, self.setup.algorithm.upper(), self.setup.device
        return joined(one_line(part, 60) for part in parts)

    @property
    def totals(self) -> Summary:
        """The newest of each figure, from the summary, the log or the status."""
        progress = self.history.progress
        final = self.end.summary if self.end else Summary()
        logged_restarts = self.history.incidents.in_training["restarts"]
        status = self.status if self.status and self.status.time > progress.time else Status()
        return Summary(
            env_steps=_first(final.env_steps, status.env_steps, progress.env_steps),
            updates=_first(final.updates, progress.updates),
            seconds=_first(final.seconds, self.history.seconds),
            episode_return=_first(final.episode_return, progress.episode_return),
            env_restarts=max(final.env_restarts, progress.env_restarts, logged_restarts),
        )

    @property
    def faults(self) -> int:
        return max(self.history.progress.env_faults, self.history.incidents.in_training["faults"])

    @property
    def timeouts(self) -> int:
        return max(self.history.progress.env_timeouts, self.history.incidents.in_training["timeouts"])

    @property
    def steps_per_s(self) -> float | None:
        """The recent speed of a live run, and the mean of any other."""
        if self.state.is_live:
            logged = self.history.scalars.get("steps_per_s")
            recent = _first(self.rates.steps_per_s, logged.latest if logged else None)
            return recent if self.state.name == "live" else 0.0
        return self.mean_steps_per_s

    @property
    def mean_steps_per_s(self) -> float | None:
        steps, seconds = self.totals.env_steps, self.totals.seconds
        return steps / seconds if steps and seconds and seconds > 1e-3 else None

    @property
    def share_done(self) -> float | None:
        """By the stop rule that is nearest to being met."""
        return max((min(1, max(0, done / limit)) for done, limit, _ in self._budgets()), default=None)

    @property
    def seconds_left(self) -> float | None:
        left = (max(0, limit - done) / rate for done, limit, rate in self._budgets() if rate)
        return min(left, default=None) if self.state.is_live else None

    @cached_property
    def slots(self) -> list[Slot]:
        age_s = max(0, self.now - self.status.time) if self.status else 0
        records = self.history.incidents.slots
        return self._slots.join(records, self.setup.num_envs or 0, self.state, self.now, age_s)

    @property
    def training_slots(self) -> list[Slot]:
        return [slot for slot in self.slots if not slot.in_evaluation]

    @property
    def healthy_envs(self) -> tuple[int, int] | None:
        """How many training envs are stepping, or last were, and how many there are."""
        slots, logged = self.training_slots, self.history.progress.healthy_envs
        if self.status and any(slot.state != "closed" for slot in slots):
            return sum(slot.state in HEALTHY for slot in slots), len(slots)
        return None if logged is None else (logged, max(logged, self.setup.num_envs or 0))

    @property
    def step_s(self) -> float | None:
        """The median over the training envs."""
        times = [slot.step_s for slot in self.training_slots if slot.step_s]
        return median(times) if times else None

    def setting(self, name: str) -> object:
        """The value of a setting of `algorithm` or `runners`, if it is known."""
        section, _, key = name.partition(".")
        value = getattr(self._settings, section).get(key, getattr(self.setup, key, None))
        return None if value == "<None>" else value

    def _reset(self) -> None:
        path = self.path
        self.history = History()
        self._slots = Slots()
        self._tail = Tail(path / LOG_FILE, self._last_bytes)
        self._status = WatchedFile(path / STATUS_FILE, Status)
        self._summary = WatchedFile(path / SUMMARY_FILE, Summary)
        names = "resolved.toml", "config.toml"
        self._configs = [WatchedFile(path / name, Settings, parse_toml) for name in names]
        self._has_caught_up = False
        self._grew_at = 0.0

    @property
    def _settings(self) -> Settings:
        return next((config.value for config in self._configs if config.value), Settings())

    def _setup(self) -> Start:
        """The config stands in where the log has no `run_start`."""
        settings = self._settings
        known = {**settings.runners, **settings.algorithm, "algorithm": settings.algorithm.get("name")}
        return self.history.start or replace(
            convert_leniently(known, Start), env=settings.env, stop=settings.stop
        )

    def _find_state(self, is_alive: bool | None) -> State:
        if not self._has_caught_up:
            return State("loading", percent(self._tail.share_read))
        if not self.path.is_dir():
            return State("missing", "its folder is gone")
        stamped = max(self.history.last_time, self.status.time if self.status else 0)
        if not (stamped or self.end or self.history.recent):
            return State("waiting", "no events yet")
        # Files that were copied a moment ago are fresh, but the times in them are not.
        written = max(self._tail.modified, self._status.modified)
        last_activity = max(self._grew_at, stamped if written - stamped > _CLOCK_SKEW_S else written)
        return state_of(self.end, is_alive, self.now - last_activity, self.stage)

    def _budgets(self) -> list[tuple[float, float, float | None]]:
        """For each stop rule that can be foreseen: how much is used, the limit, and the use per second."""
        totals, stop = self.totals, self.setup.stop
        budgets = (
            (totals.env_steps or 0, stop.get("env_steps", 0), self.rates.steps_per_s),
            ((totals.seconds or 0) - self.setup.seconds, stop.get("seconds", 0), 1.0),
        )
        return [budget for budget in budgets if budget[1] > 0]


def _first(*values: T | None) -> T | None:
    return next((value for value in values if value is not None), None)


@dataclass(frozen=True)
class Rates:
    """The recent growth of a run's totals. All but the speed are shares of the time. None is unknown."""

    steps_per_s: float | None = None
    acting: float | None = None
    learning: float | None = None
    rate_limited: float | None = None
    queue_full: float | None = None
    queue_empty: float | None = None


def _measure_rates(recent: Sequence[Progress]) -> Rates:
    spans = [(a, b, _elapsed_s(a, b)) for a, b in pairwise(recent) if not (a.paused or b.paused)]

    def rate(total: Callable[[Progress], float | None]) -> float | None:
        grown = elapsed_s = 0.0
        for earlier, later, span_s in spans:
            before, after = total(earlier), total(later)
            if before is not None and after is not None and after >= before and span_s > 0:
                grown += after - before
                elapsed_s += span_s
        return grown / elapsed_s if elapsed_s >= _SHORTEST_SPAN_S else None

    def share(total: Callable[[Progress], float | None]) -> float | None:
        return None if (found := rate(total)) is None else min(1, found)

    return Rates(
        steps_per_s=rate(lambda progress: progress.env_steps),
        acting=share(lambda progress: progress.acting_s),
        learning=share(lambda progress: progress.learning_s),
        rate_limited=share(lambda progress: progress.paced_s),
        queue_full=share(lambda progress: progress.queue.send_blocked_s),
        queue_empty=share(lambda progress: progress.queue.receive_blocked_s),
    )


def _elapsed_s(earlier: Progress, later: Progress) -> float:
    if earlier.seconds is None or later.seconds is None:
        return later.time - earlier.time
    return later.seconds - earlier.seconds
