"""Events as TensorBoard scalars."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from asyncrl.events import EvaluationResult, Event, Progress, RunEnd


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
