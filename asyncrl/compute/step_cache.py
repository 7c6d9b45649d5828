"""The user's folder of compiled steps. They are machine code, so none is loaded from anywhere else."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import platformdirs

_MOST_BYTES = 256 << 20


class StepCache:
    """A library is named by its key and by the hash of its content, so a damaged one is never loaded."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder

    @cached_property
    def folder(self) -> Path:
        """Raises `RuntimeError` if the user has no home, as in some containers."""
        return (self._folder or platformdirs.user_cache_path("asyncrl") / "steps").absolute()

    def create(self) -> None:
        """Raises `OSError` if the folder cannot be made, or if others could write to it."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        if not self._is_private():
            raise PermissionError(f"other users can write to {self.folder}: make it yours alone")

    @property
    def is_empty(self) -> bool:
        return not (self._is_private() and any(self.folder.glob("*.so")))

    def find(self, key: str) -> Path | None:
        if not self._is_private():
            return None
        for path in self.folder.glob(f"{key}-*.so"):
            with suppress(OSError):  # as when another run has just evicted it
                if path.name == _name(key, path):
                    with suppress(OSError):  # a container may have it read-only
                        os.utime(path)
                    return path
                path.unlink()
        return None

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Wait until no other process is writing."""
        with (self.folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def add(self, key: str, library: Path) -> None:
        """While `writing`, copy a library in. Those that were used least recently make room."""
        room = _MOST_BYTES - library.stat().st_size
        for path in sorted(self.folder.glob("*.so"), key=lambda path: -path.stat().st_mtime):
            if (room := room - path.stat().st_size) < 0:
                path.unlink()
        part = shutil.copyfile(library, self.folder / "part")
        part.replace(self.folder / _name(key, library))

    def _is_private(self) -> bool:
        try:
            status = self.folder.stat()
        except (OSError, RuntimeError):
            return False
        return status.st_uid == os.getuid() and not status.st_mode & 0o022


def _name(key: str, library: Path) -> str:
    return f"{key}-{hashlib.sha256(library.read_bytes()).hexdigest()[:32]}.so"
