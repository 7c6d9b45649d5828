"""The run folder."""

import errno
import fcntl
import os
import re
import shutil
import time
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

import msgspec

from asyncrl.config import Config
from asyncrl.config.serialization import RECORD_HEADER, name_of
from asyncrl.errors import ConfigError
from asyncrl.events import Event, Summary

RUNS = Path("runs")
_START_BYTES = 100
_SIGNATURES = {
    "summary.json": rb'\{\s*"stop_reason": "\w+",\s*"env_steps"',
    "status.json": rb'\{"time":[\d.e+]+,"stage":',
    "events.jsonl": rb'\{"type":"\w+","time":',
    "resolved.toml": RECORD_HEADER.encode(),
}
"""What each file of ours has near its start."""


class RunFolder:
    """Every method blocks on the disk."""

    def __init__(self, path: Path, is_new: bool) -> None:
        self.path = path
        self.logs = path / "logs"
        self.to_be_removed = False
        self._is_new = is_new

    def discard_if_new(self) -> None:
        """The run was refused before it began, so a folder that was made for it goes again."""
        self.to_be_removed = self._is_new

    def begin(self, record: bytes, *, trains: bool) -> None:
        """Keep this launch's settings. Those in `config.toml` stay the last that were trained with."""
        (self.path / "summary.json").unlink(missing_ok=True)
        launches = self.path / "launches"
        current = config_path(self.path)
        records = [current.read_bytes()] if current.exists() and not launches.exists() else []
        launches.mkdir(exist_ok=True)
        for content in (*records, record):
            write_atomically(_first_free(launches / f"{number:04}.toml" for number in count(1)), content)
        if trains:
            write_atomically(current, record)

    def write_summary(self, summary: Summary) -> None:
        text = msgspec.json.format(msgspec.json.encode(summary))
        write_atomically(self.path / "summary.json", text + b"\n")

    def append_events(self, events: Sequence[Event]) -> None:
        with (self.path / "events.jsonl").open("a+b") as log:
            # A killed run or a full disk may have left half a line.
            if log.tell() > 0 and os.pread(log.fileno(), 1, log.tell() - 1) != b"\n":
                log.write(b"\n")
            log.write(msgspec.json.Encoder().encode_lines(events))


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
        _refuse_to_overwrite(path)
        folder = RunFolder(path.absolute(), is_new)
        try:
            yield folder
        finally:
            if folder.to_be_removed:
                shutil.rmtree(path, ignore_errors=True)


def config_path(run_dir: Path) -> Path:
    """Where the resolved config is kept. A `config.toml` that the user wrote is never overwritten."""
    usual = run_dir / "config.toml"
    if usual.is_file() and not usual.read_bytes().removeprefix(BOM_UTF8).startswith(RECORD_HEADER.encode()):
        return run_dir / "resolved.toml"
    return usual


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


def _refuse_to_overwrite(run_dir: Path) -> None:
    for name, signature in _SIGNATURES.items():
        path = run_dir / name
        if path.is_file() and (name != "resolved.toml" or path == config_path(run_dir)):
            with path.open("rb") as file:
                start = file.read(_START_BYTES).strip(b"\0")  # a power cut may have left nothing, or zeros
            if start and not re.search(signature, start):
                raise ConfigError(f"run_dir: {path} is not asyncrl's: move it, or use another run_dir")


def _new_folder(config: Config) -> Path:
    env = re.sub(r"[^\w-]+", "", re.split(r"[:/.]", name_of(config.env))[-1])[:40] or "env"
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{env}"
    RUNS.mkdir(exist_ok=True)
    numbered = (RUNS / f"{name}-{number}" for number in count(2))
    path = RUNS / name
    while True:
        with suppress(FileExistsError):
            path.mkdir()
            return path
        path = next(numbered)


def set_aside(path: Path) -> Path:
    """Add the first free number to the file's name, and return its new path."""
    return path.rename(_first_free(path.with_stem(f"{path.stem}-{number}") for number in count(1)))


def _first_free(paths: Iterator[Path]) -> Path:
    return next(path for path in paths if not path.exists())


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)
