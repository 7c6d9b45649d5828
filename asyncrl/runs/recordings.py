"""Deliveries, written to a recording for each policy."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote

from asyncrl.episodes.recording import RecordingWriter
from asyncrl.policies.weights import SOLO
from asyncrl.runners.collector import Delivery


class Recordings(ExitStack):
    """A single agent's episodes go to `path`. Other policies get their names before its suffix."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._writers: dict[str, RecordingWriter] = {}

    def write(self, deliveries: Iterable[Delivery]) -> None:
        """Blocks on the disk."""
        for name, spec, message in (item for delivery in deliveries for item in delivery.messages):
            if name not in self._writers:
                path = (
                    self._path
                    if name == SOLO
                    else self._path.with_stem(f"{self._path.stem}-{quote(name, safe='')}")
                )
                writer = RecordingWriter(path, spec.observation.nesting, spec.action.nesting)
                self._writers[name] = self.enter_context(writer)
            self._writers[name].write(message)
