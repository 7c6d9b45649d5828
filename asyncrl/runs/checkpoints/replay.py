"""The replay buffers on disk: a header with the policies' names, and then each one's buffer."""

from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from asyncrl.episodes.buffer import EpisodesBuffer
from asyncrl.episodes.framing import Format
from asyncrl.errors import FormatError
from asyncrl.runs.folder import atomically

_FORMAT = Format("replay file", b"asyncrl-replays", 1)


class _Header(Struct):
    policies: list[str]


class ReplayFile:
    """Its methods block on the disk, and nobody may use the buffers meanwhile."""

    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / "checkpoints" / "replay.bin"

    def save(self, buffers: dict[str, EpisodesBuffer]) -> None:
        if filled := {name: buffer for name, buffer in buffers.items() if len(buffer)}:
            with atomically(self._path) as file:
                _FORMAT.write_header(file, _Header(list(filled)))
                for buffer in filled.values():
                    buffer.save(file)

    def load(self, buffers: dict[str, EpisodesBuffer], warn: Callable[[str], None]) -> None:
        if not buffers or not self._path.exists():
            return
        try:
            with self._path.open("rb") as file:
                for name in _FORMAT.read_header(file, _Header).policies:
                    buffers.get(name, EpisodesBuffer(1)).load(file)
        except (FormatError, OSError) as error:
            warn(f"the run goes on without its earlier replay, since {self._path} cannot be read: {error}")
