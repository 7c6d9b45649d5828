"""The replay buffers on disk: a header with the policies' names, and then each one's buffer."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec import Struct

from asyncrl.config import Config
from asyncrl.config.serialization import plain, short_name
from asyncrl.episodes.buffer import EpisodesBuffer
from asyncrl.episodes.framing import Format
from asyncrl.errors import FormatError
from asyncrl.runs.folder import atomically, set_aside

_FORMAT = Format("replay file", b"asyncrl-replays", 1)


class _Header(Struct):
    policies: list[str]
    sources: dict[str, Any]
    """The settings that decide what a stored step means."""


class ReplayFile:
    """Its methods block on the disk, and nobody may use the buffers meanwhile."""

    def __init__(self, run_dir: Path, config: Config) -> None:
        algorithm = plain(config.algorithm)
        self._sources = {
            "connectors.to_learner": short_name(plain(config.connectors)["to_learner"]),
            **{f"algorithm.{key}": algorithm.get(key) for key in ("clip_rewards", "recording")},
        }
        self._path = run_dir / "checkpoints" / "replay.bin"

    def save(self, buffers: dict[str, EpisodesBuffer]) -> None:
        if filled := {name: buffer for name, buffer in buffers.items() if len(buffer)}:
            with atomically(self._path) as file:
                _FORMAT.write_header(file, _Header(list(filled), self._sources))
                for buffer in filled.values():
                    buffer.save(file)

    def load(
        self, buffers: dict[str, EpisodesBuffer], warn: Callable[[str], None], *, same_env: bool
    ) -> None:
        """Steps that no longer hold are not loaded. Their file is kept under another name."""
        try:
            with self._path.open("rb") as file:
                header = _FORMAT.read_header(file, _Header)
                changed = [key for key, value in self._sources.items() if header.sources.get(key) != value]
                if same_env and not changed:
                    for name in header.policies:
                        buffers.get(name, EpisodesBuffer(1)).load(file)
                    return
            setting = changed[0] if changed else "env_config"
            reason = f"{setting} has changed. It is kept as {set_aside(self._path)}"
        except (FormatError, OSError) as error:
            reason = f"{self._path} cannot be read: {error}"
        warn(f"the run goes on without its earlier replay, since {reason}")
