"""Deliveries, written to a recording for each policy."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote

from asyncrl.config.records import name_of, short_name
from asyncrl.episodes.codec import decode
from asyncrl.episodes.recording import RecordingWriter
from asyncrl.policies.weights import SOLO
from asyncrl.runners.collector import Delivery


class Recordings(ExitStack):
    """A single agent's episodes go to `path`. Other policies get their names before its suffix.

    Its methods block on the disk.
    """

    def __init__(self, path: Path, env: object) -> None:
        super().__init__()
        self.has_stopped = False
        self._path, self._env = path, short_name(name_of(env)).encode(errors="replace").decode()
        self._writers: dict[str, RecordingWriter] = {}

    def write(self, deliveries: Iterable[Delivery]) -> None:
        if self.has_stopped:
            return
        for name, spec, message in (item for delivery in deliveries for item in delivery.messages):
            if name not in self._writers:
                path = self._path
                if name != SOLO:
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
