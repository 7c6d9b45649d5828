"""The checkpoint format, and a run folder's set of them.

A file is MessagePack: a version, a checksum, and a payload of plain data and raw arrays. Reading one
unpickles nothing and imports nothing.
"""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from asyncrl.envs.spaces import EnvSpec
from asyncrl.episodes.codec import PackedArray
from asyncrl.episodes.episode import EvaluationRank
from asyncrl.errors import ConfigError, FormatError
from asyncrl.runs.episode_stats import Counts
from asyncrl.runs.folder import set_aside, write_atomically

CHECKPOINT_VERSION = 2
_MAGIC = "asyncrl checkpoint"


class StoredPolicySpec(msgspec.Struct):
    """`[model]` and `[connectors]`, as they are written in TOML."""

    model: dict[str, Any]
    connectors: dict[str, Any]
    head: Any
    measures_scales: bool = False
    """Format 1 lacks it."""

    def __post_init__(self) -> None:
        self.model.setdefault("normalization", "none")

    def own_parts(self) -> list[tuple[str, str, Any]]:
        """The section, key and value of each setting that names the user's code."""
        found = [("connectors", key, parts) for key, parts in self.connectors.items()]
        found += [("model", key, self.model[key]) for key in ("encoder", "network") if key in self.model]
        found.append(("algorithm", "head", self.head))
        return [(section, key, value) for section, key, value in found if _names_code(value)]


class StoredPolicy(msgspec.Struct, kw_only=True):
    spec: EnvSpec
    policy_spec: StoredPolicySpec = msgspec.field(name="design")
    state: dict[str, PackedArray]
    algorithm: dict[str, PackedArray]
    """Optimisers, target networks and the like. Empty for a policy that does not learn."""


class StoredRun(msgspec.Struct, kw_only=True):
    """What a checkpoint holds. The best one has only the policies, and cannot be resumed from."""

    env: str
    algorithm: str
    spec: EnvSpec
    policy_spec: StoredPolicySpec = msgspec.field(name="design")
    policies: dict[str, StoredPolicy]
    roles: dict[str, str]
    version: int
    updates: int
    env_steps: int
    """The steps that the policies were trained on."""
    eval_return: float | None = None
    """Set in the best checkpoint, as is the next, but for format 1."""
    rank: EvaluationRank | None = msgspec.field(default=None, name="standing")
    settings: bytes = b""
    """The config, as TOML, that the weights were last trained with. Format 1 has only the folder's."""
    reported_steps: int = 0
    """With those that were recorded, but not yet trained on, when the run stopped."""
    seconds: float = 0.0
    resumes: int = 0
    counts: Counts = msgspec.field(default_factory=Counts)
    env_values: dict[str, Any] = {}
    """What `set_env_value` has set, as far as it is plain data."""


class _Envelope(msgspec.Struct):
    magic: str
    version: int
    crc32: int
    payload: memoryview


class DamagedCheckpoint(FormatError):
    """Unlike one in a newer format, it may be passed over."""


class Checkpoints:
    """Every method blocks on the disk. Only one thread may write at a time."""

    def __init__(self, run_dir: Path) -> None:
        self._folder = run_dir / "checkpoints"
        self.best_path = self._folder / "best.ckpt"

    def save(self, stored: StoredRun, keep: int) -> Path:
        """Older ones are removed only once the new one is whole on the disk."""
        older = self._numbered()
        path = self._folder / f"{int(older[0].stem) + 1 if older else 1:06}.ckpt"
        self._write(path, stored)
        for stale in older[keep - 1 :]:
            stale.unlink()
        return path

    def save_best(self, stored: StoredRun) -> Path:
        self._write(self.best_path, stored)
        return self.best_path

    def retire_best(self) -> Path | None:
        """Keep it under another name, and return that."""
        return set_aside(self.best_path) if self.best_path.exists() else None

    def latest(self, warn: Callable[[str], None]) -> StoredRun | None:
        """The newest that is whole, or None if there are none. Raises `FormatError` if all are damaged."""
        problems = []
        for path in self._numbered():
            try:
                stored = read_checkpoint(path)
            except DamagedCheckpoint as error:
                problems.append(str(error))
            else:
                for problem in problems:
                    warn(f"{problem}; falling back to {path.name}")
                return stored
        if problems:
            raise FormatError(f"no checkpoint can be loaded: {problems[0]}")
        return None

    def best(self) -> StoredRun | None:
        return read_checkpoint(self.best_path) if self.best_path.exists() else None

    def _numbered(self) -> list[Path]:
        """Newest first."""
        paths = (path for path in self._folder.glob("*.ckpt") if path.stem.isdecimal())
        return sorted(paths, key=lambda path: int(path.stem), reverse=True)

    def _write(self, path: Path, stored: StoredRun) -> None:
        payload = msgspec.msgpack.encode(stored)
        checksum = zlib.crc32(payload, CHECKPOINT_VERSION)
        envelope = _Envelope(_MAGIC, CHECKPOINT_VERSION, checksum, memoryview(payload))
        self._folder.mkdir(exist_ok=True)
        write_atomically(path, msgspec.msgpack.encode(envelope))


def read_checkpoint(path: Path) -> StoredRun:
    try:
        envelope = msgspec.msgpack.decode(path.read_bytes(), type=_Envelope)
        # The checksum starts from the version, so that damage is never taken for a newer format.
        if envelope.magic != _MAGIC or zlib.crc32(envelope.payload, envelope.version) != envelope.crc32:
            raise DamagedCheckpoint(f"{path} is damaged: its checksum is wrong")
        if envelope.version > CHECKPOINT_VERSION:
            raise FormatError(f"{path} is in format {envelope.version}, which needs a newer asyncrl")
        return msgspec.msgpack.decode(envelope.payload, type=StoredRun)
    except (msgspec.DecodeError, UnicodeDecodeError, OSError) as error:
        raise DamagedCheckpoint(f"{path} is damaged, or not a checkpoint: {error}") from None


def find_checkpoint(path: Path, *, best: bool, warn: Callable[[str], None]) -> StoredRun:
    """From a run folder, or a checkpoint's own file. Raises `ConfigError` if there is none."""
    if path.is_file():
        return read_checkpoint(path)
    if not path.is_dir():
        raise ConfigError(f"there is no run folder at {path}")
    stored = Checkpoints(path).best() if best else Checkpoints(path).latest(warn)
    if stored is None:
        reason = "no best checkpoint: no evaluation has been completed" if best else "no checkpoint"
        raise ConfigError(f"{path} holds {reason}")
    return stored


def _names_code(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_names_code, value))
    name = value.get("name") if isinstance(value, dict) else value
    return not (isinstance(name, str) and name.isidentifier())  # which can only be a built-in
