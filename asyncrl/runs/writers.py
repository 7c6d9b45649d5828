"""Writing a run's events to TensorBoard, and its episodes to recordings."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from msgspec.structs import asdict

from asyncrl.config import Config
from asyncrl.config.serialization import name_of, short_name
from asyncrl.episodes.codec import decode
from asyncrl.episodes.recording import RecordingWriter
from asyncrl.events import EvaluationResult, Event, Progress, RunEnd, RunWarning
from asyncrl.policies.weights import SINGLE_POLICY
from asyncrl.runs.folder import is_disk_full

if TYPE_CHECKING:  # these import torch, which is done off the loop
    from asyncrl.learner import Learner
    from asyncrl.runners.collector import EncodedRollout

_ROOM_FOR_LOGS_BYTES = 1 << 20


class TensorBoardLog:
    """Writes records straight to the file: tensorboardX's own writer starts a thread and a process queue."""

    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / "tensorboard" / f"events.out.tfevents.{time.time():.6f}.asyncrl"
        self._writer: Any = None

    def write(self, events: Sequence[Event]) -> None:
        """Blocks on the disk."""
        for event in events:
            if isinstance(event, Progress | EvaluationResult):
                values = [{"tag": tag, "simple_value": value} for tag, value in _scalars(event).items()]
                self._record(wall_time=event.time, step=event.env_steps, summary={"value": values})
            elif isinstance(event, RunEnd) and self._writer is not None:
                self._writer.close()

    def _record(self, **fields: Any) -> None:
        from tensorboardX import RecordWriter  # here, in the log's thread, since it takes a while
        from tensorboardX.proto.event_pb2 import Event as Record

        if self._writer is None:
            self._path.parent.mkdir(exist_ok=True)
            self._writer = RecordWriter(str(self._path))
            self._record(wall_time=time.time(), file_version="brain.Event:2")
        self._writer.write(Record(**fields).SerializeToString())
        self._writer.flush()


def _scalars(event: Progress | EvaluationResult) -> dict[str, float]:
    if isinstance(event, EvaluationResult):
        # A partial result's return would pass for a whole one's on a chart.
        groups = {"evaluation": asdict(event) | event.metrics} if event.status == "complete" else {}
    else:
        groups = {"train": asdict(event) | event.metrics, "queue": asdict(event.queue)}
    return {
        f"{group}/{name}": float(value)
        for group, fields in groups.items()
        for name, value in fields.items()
        if type(value) in (int, float) and name not in ("time", "env_steps")
    }


class Recordings(ExitStack):
    """A single agent's episodes go to `path`. Other policies get their names before its suffix."""

    def __init__(self, path: Path, env: object) -> None:
        super().__init__()
        self._path = path
        self._env = short_name(name_of(env)).encode(errors="replace").decode()
        self._writers: dict[str, RecordingWriter] = {}

    def write(self, rollouts: "Iterable[EncodedRollout]") -> None:
        """Blocks on the disk."""
        for name, spec, message in (item for rollout in rollouts for item in rollout.messages):
            if name not in self._writers:
                path = self._path
                if name != SINGLE_POLICY:
                    path = path.with_stem(f"{path.stem}-{quote(name, safe='')}")
                nestings = spec.observation.nesting, spec.action.nesting
                writer = RecordingWriter(path, *nestings, like=decode(message), env=self._env)
                self._writers[name] = self.enter_context(closing(writer))
            self._writers[name].write(message)


class TrainingRecordings(Recordings):
    """A run's `training.episodes`, written in the learner's thread. An error stops it, and not the run."""

    def __init__(self, run_dir: Path, config: Config, learner: "Learner", emit: Callable[[Event], None]):
        super().__init__(run_dir / "training.episodes", config.env)
        self._config = config
        self._learner = learner
        self._emit = emit
        self._has_stopped = False

    async def add(self, batch: "list[EncodedRollout]") -> None:
        try:
            await self._learner.thread.run(self._write_unless_stopped, batch)
        except OSError as error:
            if is_disk_full(error):
                await self.make_room(str(error))
            else:
                self._has_stopped = True
                self._emit(RunWarning(message=f"the recording has stopped: {error}"))

    async def make_room(self, cause: str) -> bool:
        """Stop, and drop the newest episodes so that the checkpoints fit. False if none were left."""
        if not self._config.record:
            return False
        if not self._has_stopped:
            self._emit(
                RunWarning(message=f"the recording has stopped, and lost its newest episodes: {cause}")
            )
        size = _ROOM_FOR_LOGS_BYTES + (self._config.checkpoint.keep + 2) * self._learner.state.nbytes
        return await self._learner.thread.run(self._truncate, size)

    def _write_unless_stopped(self, batch: "list[EncodedRollout]") -> None:
        if not self._has_stopped:
            self.write(batch)

    def _truncate(self, size: int) -> bool:
        self._has_stopped = True
        return sum(writer.truncate(size // len(self._writers)) for writer in self._writers.values()) > 0
