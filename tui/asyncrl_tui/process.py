"""The monitor as the trainer's child, for `asyncrl train --monitor`."""

import os
import subprocess
import sys
import tempfile
import termios
from contextlib import ExitStack, suppress
from typing import Self

_GRACE_S = 3.0
_CAPTURED_BYTES_SHOWN = 1 << 16
# Ends mouse, focus and paste reports, the keyboard protocol and the alternate screen; shows the cursor.
_RESET = b"\x1b[?1000;1003;1006;1015;1004;2004;2048l\x1b[<u\x1b[?7h\x1b[?1049l\x1b[?25h\x1b[0m"


def has_terminal() -> bool:
    """Textual reads stdin and draws on stderr."""
    return all(map(os.isatty, range(3))) and os.environ.get("TERM") != "dumb"


class MonitorProcess:
    """Runs a monitor on this terminal. What this process prints meanwhile is shown afterwards."""

    def __init__(self, run_dir: str) -> None:
        # -P, so that no file in the user's folder can stand in for a module.
        self._command = [sys.executable, "-P", "-m", "asyncrl_tui", "--parent", str(os.getpid()), run_dir]
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            self._modes = termios.tcgetattr(0)
            self._terminal = os.dup(1)
            undo.callback(os.close, self._terminal)
            self._captured = undo.enter_context(tempfile.TemporaryFile(buffering=0))
            undo.callback(self._print_captured)
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
                original = os.dup(stream.fileno())
                undo.callback(os.close, original)
                undo.callback(os.dup2, original, stream.fileno())
                undo.callback(stream.flush)
                os.dup2(self._captured.fileno(), stream.fileno())
            self._process = subprocess.Popen(self._command, stdout=self._terminal, stderr=self._terminal)
            undo.callback(self._restore_terminal)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_open(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        """Blocks until the terminal is as it was. It may be called again."""
        self._undo.close()

    def _restore_terminal(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(_GRACE_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
        with suppress(OSError, termios.error):  # the terminal may have gone
            if self._process.wait() < 0:
                os.write(self._terminal, _RESET)
            termios.tcsetattr(0, termios.TCSAFLUSH, self._modes)

    def _print_captured(self) -> None:
        self._captured.seek(max(0, self._captured.tell() - _CAPTURED_BYTES_SHOWN))
        with suppress(OSError):
            os.write(self._terminal, self._captured.read())
