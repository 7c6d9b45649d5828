"""Writing a run's events to TensorBoard, and its episodes to recordings."""

import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.parse import quote

from msgspec.structs import asdict

from asyncrl.config.serialization import name_of, short_name
from asyncrl.episodes.codec import decode
from asyncrl.episodes.recording import RecordingWriter
from asyncrl.events import EvaluationResult, Event, Progress, RunEnd
from asyncrl.policies.weights import SINGLE_POLICY
from asyncrl.runners.collector import EncodedRollout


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
    """A single agent's episodes go to `path`. Other policies get their names before its suffix.

    Its methods block on the disk.
    """

    def __init__(self, path: Path, env: object) -> None:
        super().__init__()
        self.has_stopped = False
        self._path, self._env = path, short_name(name_of(env)).encode(errors="replace").decode()
        self._writers: dict[str, RecordingWriter] = {}

    def write(self, deliveries: Iterable[EncodedRollout]) -> None:
        if self.has_stopped:
            return
        for name, spec, message in (item for delivery in deliveries for item in delivery.messages):
            if name not in self._writers:
                path = self._path
                if name != SINGLE_POLICY:
                    path = path.with_stem(f"{path.stem}-{quote(name, safe='')}")
                nestings = spec.observation.nesting, spec.action.nesting
                writer = RecordingWriter(path, *nestings, like=decode(message), env=self._env)
                self._writers[name] = self.enter_context(writer)
            self._writers[name].write(message)

    def give_way(self, size: int) -> bool:
        """Stop, and free `size` bytes by taking back the newest episodes. False if none were left to take."""
        self.has_stopped = True
        freed = 0
        for writer in self._writers.values():
            freed += writer.take_back(size // len(self._writers))
        return freed > 0
