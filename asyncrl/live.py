"""What passes between a live run and its monitor, besides the log: `status.json` out, and commands in.

The status is replaced and never appended to, so detail for each sub-env costs no disk space over time.
"""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, get_args

import msgspec

from asyncrl.events import FORMAT_VERSION, FaultPhase

STATUS_FILE = "status.json"
_COMMANDS_FOLDER = ".control"

Stage = Literal["starting", "training", "paused", "finishing"]
"""A run is starting until its first update, and finishing from when a rule stops it."""
SlotState = Literal["ok", "stuck", "blocked", "building", "down", "retired"]
"""Stuck is in a call that has taken far longer than usual. Blocked shares a host with one that is stuck."""
Command = Literal["pause", "resume", "checkpoint", "stop"]


class SlotStatus(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One sub-env. The counts are those of this launch."""

    env_index: int
    worker_index: int
    in_evaluation: bool = False
    state: SlotState
    phase: FaultPhase | None = None
    """The call that it is in, if any."""
    busy_s: float = 0.0
    """How long that call has taken so far."""
    deadline_s: float | None = None
    """How long that call may take."""
    step_s: float | None = None
    """How long its steps take."""
    steps: int = 0
    episode_steps: int = 0
    """Of its open episode."""
    episodes: int = 0
    episode_return: float | None = None
    """Of its last finished episode."""
    restarts: int = 0
    timeouts: int = 0
    last_error: str | None = None


class Status(msgspec.Struct, kw_only=True):
    time: float = msgspec.field(default_factory=time.time)
    stage: Stage
    env_steps: int
    slots: list[SlotStatus]
    format_version: int = FORMAT_VERSION


def send_command(run_dir: Path, command: Command) -> None:
    """Leave a command, which the run carries out within a second.

    Raises `PermissionError` for anyone but the run's owner, and `FileNotFoundError` once it has ended.
    """
    (run_dir / _COMMANDS_FOLDER / f"{time.time_ns()}.{command}").touch()


class CommandInbox:
    """The run's end of `send_command`: a folder that only its owner can enter. Its methods block."""

    def __init__(self, run_dir: Path) -> None:
        self._folder = run_dir / _COMMANDS_FOLDER

    def open(self) -> None:
        """Commands that were left for an earlier launch are not for this one."""
        self.close()
        self._folder.mkdir(mode=0o700, exist_ok=True)

    def take(self) -> list[Command]:
        commands = []
        for command, path in self._waiting():
            if path.lstat().st_uid in (os.getuid(), 0):
                commands.append(command)
            path.unlink()
        return commands

    def close(self) -> None:
        with suppress(OSError):
            self.take()
            self._folder.rmdir()

    def _waiting(self) -> list[tuple[Command, Path]]:
        found = ((c, path) for c in get_args(Command) for path in self._folder.glob(f"[0-9]*.{c}"))
        return sorted(found, key=lambda pair: pair[1].name)
