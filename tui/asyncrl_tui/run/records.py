"""What the monitor reads of `asyncrl.events`, `asyncrl.live` and the config, and how it decodes them.

Unlike the writer's Structs, these have a default for every field, so that any log shows all that it can:
a bad field costs that field, and a bad line that line.
"""

import json
import math
from contextlib import suppress
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct, field, inspect

LARGEST = 1e100
"""Anything beyond this is taken as infinite, so that no sum or square overflows."""

Number = Annotated[float, Meta(ge=-LARGEST, le=LARGEST)]
Count = Annotated[int, Meta(ge=0, le=2**62)]
S = TypeVar("S", bound=Struct)
Fields = dict[str, Any]

_decode = msgspec.json.Decoder().decode


class Start(Struct):
    time: Number = 0.0
    env: str = ""
    algorithm: str = ""
    device: str = ""
    env_steps: Count = 0
    seconds: Number = 0.0
    stop: dict[str, Number] = {}
    num_envs: Count | None = None
    placement: str = ""
    max_policy_lag: Count | None = None
    host: str = ""
    pid: Count | None = None
    process_start: Number | None = None
    format_version: Count = 0


class Queue(Struct):
    fill: Number | None = None
    send_blocked_s: Number | None = None
    receive_blocked_s: Number | None = None


class System(Struct):
    cores: Count | None = None
    cpu_percent: Number | None = None
    memory_mb: Number | None = None
    gpu_percent: Number | None = None
    gpu_memory_mb: Number | None = None


class Progress(Struct):
    time: Number = 0.0
    env_steps: Count | None = None
    updates: Count | None = None
    seconds: Number | None = None
    episodes: Count | None = None
    episode_return: Number | None = None
    fault_rate: Number | None = None
    env_faults: Count = 0
    env_timeouts: Count = 0
    env_restarts: Count = 0
    healthy_envs: Count | None = None
    healthy_runners: Count | None = None
    policy_lag: Number | None = None
    paced_s: Number | None = None
    acting_s: Number | None = None
    learning_s: Number | None = None
    queue: Queue = field(default_factory=Queue)
    system: System | None = None
    paused: bool = False
    final: bool = False


class IncidentEvent(Struct):
    """Any event with a `message`, or about a sub-env."""

    type: str = ""
    time: Number = 0.0
    kind: str = ""
    phase: str = ""
    message: str = ""
    traceback: str = ""
    output: str = ""
    worker_index: Count | None = None
    env_index: Count | None = None
    in_evaluation: bool = False
    count: Count = 1
    counts_by_env: dict[str, Count] | None = None
    exit_code: Number | None = None
    episode_seed: Count | None = None
    episode_step: Count | None = None
    last_actions: list[Any] = []


class Evaluation(Struct):
    time: Number = 0.0
    env_steps: Count | None = None
    status: str = "complete"
    episodes: Count | None = None
    unfinished_episodes: Count | None = None
    crashed_episodes: Count | None = None
    return_mean: Number | None = None
    return_std: Number | None = None
    length_mean: Number | None = None
    metrics: dict[str, Number] = {}
    seconds: Number | None = None
    healthy_runners: Count | None = None
    healthy_envs: Count | None = None
    env_restarts: Count | None = None
    problem: str | None = None
    best: bool = False


class Checkpoint(Struct):
    time: Number = 0.0
    env_steps: Count | None = None
    best: bool = False


class Summary(Struct):
    stop_reason: str = ""
    env_steps: Count | None = None
    updates: Count | None = None
    seconds: Number | None = None
    episode_return: Number | None = None
    env_restarts: Count = 0
    format_version: Count = 0


class End(Struct):
    time: Number = 0.0
    summary: Summary = field(default_factory=Summary)
    error: str | None = None


class Slot(Struct):
    env_index: Count = 0
    worker_index: Count | None = None
    in_evaluation: bool = False
    state: str = "ok"
    phase: str | None = None
    busy_s: Number = 0.0
    deadline_s: Number | None = None
    step_s: Number | None = None
    episodes: Count | None = 0
    episode_return: Number | None = None
    restarts: Count = 0
    timeouts: Count = 0
    last_error: str | None = None


class Status(Struct):
    time: Number = 0.0
    stage: str = ""
    env_steps: Count | None = None
    slots: list[Slot] = []
    format_version: Count = 0


class Settings(Struct):
    env: str = ""
    device: str = ""
    algorithm: dict[str, Any] = {}
    runners: dict[str, Any] = {}
    stop: dict[str, Number] = {}


def parse(text: bytes) -> Fields | None:
    """The JSON object in `text`, if it is one. NaN and the infinities become None."""
    try:
        value = _decode(text)
    except (ValueError, RecursionError):
        try:  # slower, but it takes bare NaN, broken UTF-8 and lone surrogates
            value = _tolerant.decode(text.decode(errors="replace"))
        except (ValueError, RecursionError):
            return None
    return value if isinstance(value, dict) else None


def convert_leniently(fields: Fields, kind: type[S]) -> S:
    """A `kind` in which each unusable field has its default. All of its fields need one."""
    with suppress(ValueError, OverflowError):
        return msgspec.convert(fields, kind)
    result: S = _usable_part(fields, _describe(kind))
    return result


def _finite(text: str) -> float | None:
    return value if math.isfinite(value := float(text)) else None


_tolerant = json.JSONDecoder(parse_constant=_finite, parse_float=_finite, strict=False)
_descriptions: dict[type, inspect.Type] = {}


def _describe(kind: type) -> inspect.Type:
    if kind not in _descriptions:
        _descriptions[kind] = inspect.type_info(kind)
    return _descriptions[kind]


def _usable_part(value: Any, kind: inspect.Type) -> Any:
    """The usable part of `value`, or None."""
    match kind, value:
        case inspect.UnionType(types=[first, *_]), _:
            return _usable_part(value, first)
        case inspect.StructType(), dict():
            found = ((f.name, _usable_part(value.get(f.name), f.type)) for f in kind.fields)
            return kind.cls(**{name: part for name, part in found if part is not None})
        case inspect.DictType(), dict():
            found = ((key, _usable_part(part, kind.value_type)) for key, part in value.items())
            return {key: part for key, part in found if part is not None}
        case inspect.ListType(), list():
            return [part for item in value if (part := _usable_part(item, kind.item_type)) is not None]
        case (inspect.StrType(), str()) | (inspect.BoolType(), bool()) | (inspect.AnyType(), _):
            return value
        case inspect.IntType() | inspect.FloatType(), int() | float() if not isinstance(value, bool):
            if (kind.ge or 0) <= value <= (kind.le or 0):
                return int(value) if isinstance(kind, inspect.IntType) else float(value)
    return None
