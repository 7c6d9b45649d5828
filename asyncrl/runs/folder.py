"""The run folder."""

import fcntl
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import BinaryIO

import msgspec

from asyncrl.config import Config, dump_config
from asyncrl.config.records import name_of
from asyncrl.errors import ConfigError
from asyncrl.events import FORMAT_VERSION, Event, Summary

RUNS = Path("runs")
_HEADER = "# asyncrl run folder, format"


class RunFolder:
    """Every method blocks on the disk."""

    def __init__(self, path: Path, is_new: bool) -> None:
        self.path = path
        self.to_be_removed, self._is_new = False, is_new
        self.logs = path / "logs"

    def leave_untouched(self) -> None:
        """The run was refused before it began, so a folder that was made for it goes again."""
        self.to_be_removed = self._is_new

    def begin(self, config: Config) -> None:
        (self.path / "summary.json").unlink(missing_ok=True)
        text = f"{_HEADER} {FORMAT_VERSION}\n{dump_config(config)}"
        write_atomically(config_path(self.path), text.encode(errors="backslashreplace"))

    def write_summary(self, summary: Summary) -> None:
        write_atomically(
            self.path / "summary.json", msgspec.json.format(msgspec.json.encode(summary)) + b"\n"
        )

    def append_events(self, events: Sequence[Event]) -> None:
        with (self.path / "events.jsonl").open("a+b") as log:
            # A killed run or a full disk may have left half a line.
            torn = log.tell() > 0 and os.pread(log.fileno(), 1, log.tell() - 1) != b"\n"
            log.write(b"\n" * torn + msgspec.json.Encoder().encode_lines(events))


@contextmanager
def open_run_folder(config: Config) -> Iterator[RunFolder]:
    """Create the folder if need be, and keep other runs out of it. Raises `ConfigError` if that fails."""
    try:
        path = _new_folder(config) if config.run_dir is None else Path(config.run_dir).expanduser()
        is_new = config.run_dir is None or not path.exists()
        path.mkdir(parents=True, exist_ok=True)
        lock = (path / ".lock").open("ab")
    except OSError as error:
        raise ConfigError(f"run_dir: cannot write to {error.filename}: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"run_dir: another run is using {path}") from None
        folder = RunFolder(path.absolute(), is_new)
        try:
            yield folder
        finally:
            if folder.to_be_removed:
                shutil.rmtree(path, ignore_errors=True)


def config_path(run_dir: Path) -> Path:
    """Where the resolved config is kept. A `config.toml` that the user wrote is never overwritten."""
    usual = run_dir / "config.toml"
    is_users = usual.is_file() and not usual.read_bytes().startswith(_HEADER.encode())
    return run_dir / "resolved.toml" if is_users else usual


def write_atomically(path: Path, content: bytes) -> None:
    with atomically(path) as file:
        file.write(content)


@contextmanager
def atomically(path: Path) -> Iterator[BinaryIO]:
    """After a kill, a power cut or a full disk, `path` is as it was, or else whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _new_folder(config: Config) -> Path:
    env = re.sub(r"[^\w-]+", "", re.split(r"[:/.]", name_of(config.env))[-1])[:40] or "env"
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{env}"
    RUNS.mkdir(exist_ok=True)
    for attempt in count(1):
        path = RUNS / (name if attempt == 1 else f"{name}-{attempt}")
        try:
            path.mkdir()
        except FileExistsError:
            continue
        return path
    raise AssertionError
