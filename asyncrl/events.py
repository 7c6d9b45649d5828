"""Everything that a run reports. Each event is also one line of `events.jsonl`."""

import time
from traceback import format_exception
from typing import Literal, Self

from msgspec import Struct, field

from asyncrl.errors import AsyncRLError

FORMAT_VERSION = 1
"""The version of the run folder: `events.jsonl`, `config.toml` and `summary.json`."""

FaultKind = Literal["exception", "timeout", "crash", "bad_data"]
FaultPhase = Literal["create", "reset", "step", "close"]
StopReason = Literal[
    "env_steps", "seconds", "episode_return", "eval_return", "signal", "cancelled", "stopped", "error"
]


class Event(Struct, tag_field="type", frozen=True, kw_only=True):
    """Base of all events."""

    time: float = field(default_factory=time.time)
    """Unix seconds."""

    @property
    def type(self) -> str:
        """The event's name in `events.jsonl`."""
        return str(self.__struct_config__.tag)


class Summary(Struct, frozen=True, kw_only=True):
    """How a run ended. It is returned by `train` and stored as `summary.json`."""

    stop_reason: StopReason
    env_steps: int
    updates: int
    seconds: float
    episode_return: float | None
    eval_return: float | None
    """The mean return of the last complete evaluation."""
    env_restarts: int
    run_dir: str
    fault_rate: float = 0.0
    """The share of training episodes that a fault interrupted. `episode_return` leaves those out."""
    eval_crash_rate: float | None = None
    """The `crash_rate` of the evaluation that gave `eval_return`."""
    format_version: int = FORMAT_VERSION


class Update(Struct, frozen=True):
    """What `Callbacks.on_update_end` gets. It is not an event, since there may be thousands in a second."""

    env_steps: int
    updates: int
    episodes: int
    episode_return: float | None
    metrics: dict[str, float | None]


class RunStart(Event, tag="run_start", frozen=True, kw_only=True):
    """The first env is built and the learner is ready."""

    env: str
    algorithm: str
    device: str
    parameters: int
    encoders: dict[str, str] = {}
    """How each part of the observation reaches the network."""
    env_steps: int
    """Above 0 if the run is resumed."""
    seconds: float
    run_dir: str
    stop: dict[str, float]
    """The stop rules. `seconds` counts from this event's."""
    num_envs: int
    env_mode: str
    placement: str
    max_policy_lag: int
    host: str
    pid: int
    process_start: float
    """With `host` and `pid`, this tells whether the run's process still lives."""
    format_version: int = FORMAT_VERSION


class SystemUse(Struct, kw_only=True):
    """What the trainer and all of its descendants take of the machine."""

    cores: int
    cpu_percent: float
    """Of all the cores that the run may use."""
    memory_mb: float
    gpu_percent: float | None = None
    gpu_memory_mb: float | None = None


class QueueStatistics(Struct, frozen=True, kw_only=True):
    """The state of the queue between the runners and the learner."""

    fill: float
    """How full it is, from 0 to 1, by steps or by bytes, whichever is fuller."""
    high_water: float
    send_blocked_s: float
    """The total time that runners waited for room."""
    receive_blocked_s: float
    """The total time that the learner waited for steps."""


class Progress(Event, tag="progress", frozen=True, kw_only=True):
    """The run's counters: after the first update, then about once a second, and at the end."""

    env_steps: int
    updates: int
    """Batches for an on-policy algorithm, and gradient steps for one with replay."""
    seconds: float
    steps_per_s: float
    episodes: int
    episode_return: float | None
    """The mean over the last 20 episodes, in the order in which they began. Interrupted ones are left out."""
    episode_length: float | None
    lost_episodes: int
    """Episodes that a fault interrupted."""
    fault_rate: float
    """The share of all ended episodes that a fault interrupted."""
    env_faults: int
    env_timeouts: int
    env_restarts: int
    healthy_envs: int
    healthy_runners: int
    runner_restarts: int
    policy_lag: float
    """Updates between acting and learning: the mean over the last batch."""
    late_steps: int
    """Steps that came back so late that their lag exceeded `max_policy_lag`."""
    paced_s: float
    """The total time for which the rate limiter, which bounds policy lag, held the runners back."""
    acting_s: float
    """The total time that a runner has spent choosing actions and recording steps: the mean over runners."""
    learning_s: float
    """The total time that the learner has spent on updates."""
    queue: QueueStatistics
    system: SystemUse | None
    metrics: dict[str, float | None]
    """The algorithm's figures for the last batch, where None stands for NaN and Inf; and the means over the
    last 20 episodes of `info/<key>`, `custom/<key>` and `return/<policy>`."""
    paused: bool
    final: bool
    """Whether the learning has stopped. A final evaluation may still follow."""


class EnvEvent(Event, frozen=True, kw_only=True):
    """Base of the events about one sub-env. Repeats within a second are merged into one event."""

    worker_index: int
    vector_index: int
    env_index: int
    in_evaluation: bool
    count: int = 1
    """How many times it happened."""
    counts_by_env: dict[int, int] | None = None
    """Set where a flood from many sub-envs was merged: `count`, by `env_index`."""


class EnvFault(EnvEvent, tag="env_fault", frozen=True, kw_only=True):
    """A sub-env raised, hung, died or returned unusable data."""

    kind: FaultKind
    phase: FaultPhase
    message: str
    traceback: str
    """For a hang or a crash, the stack of the call in progress."""
    exit_code: int | None = None
    """Set if the host process died. A negative code is a signal."""
    output: str = ""
    """The end of what the host wrote to stdout and stderr."""
    episode_seed: int | None = None
    episode_step: int = 0
    last_actions: tuple[object, ...] = ()
    """The episode's last actions, oldest first."""


class EnvRestart(EnvEvent, tag="env_restart", frozen=True, kw_only=True):
    """A sub-env has been rebuilt after a fault: its own, or one that took its host down."""

    restarts: int
    """The new instance's `EnvContext.restarts`."""


class EnvRetired(EnvEvent, tag="env_retired", frozen=True, kw_only=True):
    """A sub-env failed so often that the run goes on without it."""


class EvaluationStart(Event, tag="evaluation_start", frozen=True, kw_only=True):
    env_steps: int
    timeout_s: float


class EvaluationResult(Event, tag="evaluation", frozen=True, kw_only=True):
    """One evaluation. Only a complete one can be the best, or meet `stop.eval_return`."""

    env_steps: int
    """Of the snapshot that was evaluated."""
    status: Literal["complete", "timeout", "failed"]
    episodes: int
    """The episodes that have a result, and that the figures are made of."""
    unfinished_episodes: int
    crashed_episodes: int
    """Attempts that a fault interrupted, replays included."""
    crash_rate: float = 0.0
    """The share of `episodes` whose first attempt a fault interrupted."""
    scored_crashes: int = 0
    """The `episodes` whose result is that first attempt, and not a clean replay."""
    steps: int
    return_mean: float | None
    return_std: float | None
    length_mean: float | None
    reward_per_step: float | None
    """Over all steps, those of unfinished episodes too."""
    metrics: dict[str, float]
    """The mean of each number in the episodes' final `info`."""
    seconds: float
    healthy_runners: int
    runner_restarts: int
    healthy_envs: int
    env_restarts: int
    problem: str | None = None
    """Why it is not complete, and what to try."""
    best: bool = False


class CheckpointSaved(Event, tag="checkpoint", frozen=True, kw_only=True):
    path: str
    env_steps: int
    best: bool = False


class RunnerRestart(Event, tag="runner_restart", frozen=True, kw_only=True):
    """A runner failed and is being started again."""

    worker_index: int
    in_evaluation: bool = False
    message: str
    traceback: str

    @classmethod
    def after(cls, error: Exception, *, worker_index: int, in_evaluation: bool = False) -> Self:
        is_outside_cause = isinstance(error, AsyncRLError | OSError)  # our own frames would only hide it
        details = str(error) if is_outside_cause else "".join(format_exception(error))
        details = details.encode(errors="backslashreplace").decode()
        message = repr(error)
        return cls(worker_index=worker_index, in_evaluation=in_evaluation, message=message, traceback=details)


class RunWarning(Event, tag="warning", frozen=True, kw_only=True):
    """Something that the user should know, while the run goes on."""

    message: str


class Note(Event, tag="note", frozen=True, kw_only=True):
    """Something that is good to know, and no trouble."""

    message: str


class Missed(Event, tag="missed", frozen=True, kw_only=True):
    """This subscriber fell behind, and `count` events were skipped. It never appears in the log."""

    count: int


class RunEnd(Event, tag="run_end", frozen=True, kw_only=True):
    """The last event."""

    summary: Summary
    error: str | None = None
