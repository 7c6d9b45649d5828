"""The files that a host process writes to."""

import os
from contextlib import suppress
from pathlib import Path

LOG_LIMIT_BYTES = 512 * 1024
_TAIL_BYTES = 2_000
_STACK_BYTES = 12_000


class HostLog:
    """A host's stdout and stderr, and the file that it dumps its stack to.

    The host appends to the files itself, so that printing never waits for the runner. The runner
    keeps the size down: it moves the newest `LOG_LIMIT_BYTES` of a full log to `<name>.log.1`.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self.output, self.stack = folder / f"{name}.log", folder / f"{name}.stack"
        self._earlier = folder / f"{name}.log.1"

    def tail(self) -> str:
        newest = _last_bytes(self.output, _TAIL_BYTES) or _last_bytes(self._earlier, _TAIL_BYTES)
        return newest.decode(errors="replace")

    def take_stack(self) -> str:
        stack = _last_bytes(self.stack, _STACK_BYTES).decode(errors="replace")
        self.stack.unlink(missing_ok=True)
        return stack

    def trim(self) -> None:
        with suppress(OSError):  # a full disk or a deleted log must not end the run
            if self.output.stat().st_size > LOG_LIMIT_BYTES:
                newest = _last_bytes(self.output, LOG_LIMIT_BYTES)
                os.truncate(self.output, 0)
                self._earlier.write_bytes(newest)

    def close(self) -> None:
        """Trim the log, or remove it if the host printed nothing."""
        self.trim()
        with suppress(OSError):
            if not self.output.stat().st_size:
                self.output.unlink()


def _last_bytes(path: Path, count: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - count))
            return file.read(count)
    except OSError:
        return b""
