"""Finding run folders, and following the files that a run is writing. Only what has changed is read."""

import os
import tomllib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Generic

from asyncrl.errors import ConfigError
from asyncrl.live import STATUS_FILE
from asyncrl_tui.run.records import Fields, S, convert_leniently, parse

LOG_FILE, SUMMARY_FILE = "events.jsonl", "summary.json"

_PIECE_BYTES = 1 << 20
_LONGEST_LINE_BYTES = 32 << 20
_RUN_FILES = (LOG_FILE, STATUS_FILE, SUMMARY_FILE)
_EARLY_RUN_FILES = ("config.toml", "logs")


class LogReplaced(Exception):
    """The log is not the one that was being read."""


class Tail:
    """The events of a growing log, a piece at a time."""

    def __init__(self, path: Path, last_bytes: int | None = None) -> None:
        """With `last_bytes`, all that comes before them is skipped."""
        self.size, self.modified = 0, 0.0
        self.problem: str | None = None
        self._path, self._last_bytes = path, last_bytes
        self._offset, self._first_bytes, self._rest = 0, b"", b""

    @property
    def share_read(self) -> float:
        return min(1, self._offset / self.size) if self.size and not self.problem else 1.0

    def read(self) -> list[Fields]:
        """The next events. Raises `LogReplaced`, after which this is of no more use."""
        *lines, self._rest = (self._rest + self._next_piece()).split(b"\n")
        events = [event for line in lines if (event := parse(line))]
        if len(self._rest) > _LONGEST_LINE_BYTES:
            self._rest = b""
        elif self._rest.endswith(b"}") and self.share_read == 1 and (last := parse(self._rest)):
            events.append(last)
            self._rest = b""
        return events

    def _next_piece(self) -> bytes:
        self.problem = None
        try:
            with self._path.open("rb", buffering=0) as log:
                info, first_bytes = os.fstat(log.fileno()), log.read(256)
                # By content, since a new file often gets the inode of the one that was just removed.
                if info.st_size < self._offset or not first_bytes.startswith(self._first_bytes):
                    raise LogReplaced
                self.size, self.modified, self._first_bytes = info.st_size, info.st_mtime, first_bytes
                if self._last_bytes is not None:
                    self._offset = max(self._offset, self.size - self._last_bytes)
                piece = os.pread(log.fileno(), _PIECE_BYTES, self._offset)
        except OSError as error:
            self.size = 0
            if not isinstance(error, FileNotFoundError):
                self.problem = f"cannot read {self._path.name}: {error.strerror}"
            return b""
        self._offset += len(piece)
        return piece


class WatchedFile(Generic[S]):
    """A small file that is replaced as a whole."""

    def __init__(self, path: Path, kind: type[S], decode: Callable[[bytes], Fields | None] = parse) -> None:
        self.value: S | None = None
        self.modified = 0.0
        self._path, self._kind, self._decode = path, kind, decode
        self._version: tuple[int, ...] = ()

    def refresh(self) -> None:
        """Content that cannot be decoded leaves the last value in place."""
        try:
            info = self._path.stat()
            if (version := (info.st_ino, info.st_mtime_ns, info.st_size)) == self._version:
                return
            fields = self._decode(self._path.read_bytes())
        except OSError:
            self.value, self._version = None, ()
            return
        self.modified, self._version = info.st_mtime, version
        if fields is not None:
            self.value = convert_leniently(fields, self._kind)


def parse_toml(text: bytes) -> Fields | None:
    with suppress(ValueError, RecursionError):
        return tomllib.loads(text.decode("utf-8-sig"))
    return None


def find_runs(path: Path) -> list[Path]:
    """The run at `path`, or else those inside it, newest first. Raises `ConfigError` if there is none."""
    try:
        if path.name in _RUN_FILES and path.is_file():
            return [path.parent]
        names = {entry.name for entry in path.iterdir()}
    except FileNotFoundError:
        raise ConfigError(f"{path} does not exist: name a run folder, or start a run") from None
    except OSError as error:
        raise ConfigError(f"cannot read {path} as a run folder: {error.strerror}") from None
    if not names.isdisjoint(_RUN_FILES):
        return [path]
    if runs := runs_inside(path) or runs_inside(path, "*/*"):
        return runs
    if not names.isdisjoint(_EARLY_RUN_FILES):
        return [path]
    raise ConfigError(f"{path} holds no run: expected {LOG_FILE} in it, or in a folder inside it")


def runs_inside(folder: Path, pattern: str = "*") -> list[Path]:
    """The most recently written first."""
    written: dict[Path, float] = {}
    for path in folder.glob(pattern):
        for name in _RUN_FILES:
            with suppress(OSError):
                written[path] = max(written.get(path, 0), (path / name).stat().st_mtime)
    return sorted(written, key=lambda path: (written[path], path), reverse=True)
