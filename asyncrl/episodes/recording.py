"""Episodes in a file: a header, and then one checksummed frame for each message of the wire format."""

import fcntl
import io
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from asyncrl.episodes import codec
from asyncrl.episodes.chunks import MASKS, Chunks, Columns, join_columns, take
from asyncrl.episodes.episode import Episode
from asyncrl.episodes.framing import Format, TornError, read_frame, write_frame
from asyncrl.episodes.schema import Schema, nest, to_chunks
from asyncrl.errors import ConfigError, FormatError

_PART_BYTES = 256 << 20
_FORMAT = Format("recording", b"asyncrl-episodes", 1)
_ARRAY_OVERHEAD_BYTES = 256


class _Header(Struct, omit_defaults=True):
    observation_nesting: Any
    action_nesting: Any
    env: str | None = None
    """Its name, where a run wrote it."""


class RecordingWriter:
    """Appends to the recording at `path`, which it creates if need be.

    A torn end is cut off first. Any other file is left as it is: one that is foreign or damaged raises
    `FormatError`, and one of another env, or with another writer, raises `ConfigError`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        observation_nesting: Any,
        action_nesting: Any,
        *,
        like: Chunks | None = None,
        env: str | None = None,
    ) -> None:
        """`like` is an example of what will be written, whose shapes the file's episodes must have."""
        self._path = Path(path)
        self._starts: list[int] = []
        """Where each message that this writer has added begins."""
        with ExitStack() as stack, _errors_naming(path, ". It was left as it is: record to another path"):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = stack.enter_context(self._path.open("a+b", buffering=0))
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError("another writer is recording to it") from None
            self._prepare(_Header(observation_nesting, action_nesting, env), like)
            stack.pop_all()

    def write(self, message: bytes) -> None:
        """Append one message of `codec.encode`. If that fails, as on a full disk, none of it stays."""
        size = self._file.seek(0, os.SEEK_END)
        try:
            write_frame(self._file, message)
        except BaseException:
            self._file.truncate(size)
            raise
        self._starts.append(size)

    def truncate(self, size: int) -> int:
        """Remove this writer's newest messages, to free `size` bytes if it can. Return the bytes freed."""
        end = kept = self._file.seek(0, os.SEEK_END)
        while self._starts and end - kept < size:
            kept = self._starts.pop()
        self._file.truncate(kept)
        return end - kept

    def close(self) -> None:
        self._file.close()

    def _prepare(self, header: _Header, like: Chunks | None) -> None:
        file = self._file
        opening = io.BytesIO()
        _FORMAT.write_header(opening, header)
        file.seek(0)
        found = file.read(opening.tell() + 1)
        if opening.getvalue().startswith(found):  # new, or torn within this same header
            file.write(opening.getvalue()[len(found) :])
            return
        file.seek(0)
        theirs = _FORMAT.read_header(file, _Header)
        if theirs.env and header.env and theirs.env != header.env:
            raise ConfigError(f"it holds episodes of {theirs.env}, not of {header.env}")
        if replace(theirs, env=header.env) != header:
            raise ConfigError(
                f"it holds {theirs.observation_nesting} and {theirs.action_nesting}, "
                f"not {header.observation_nesting} and {header.action_nesting}"
            )
        whole = file.tell()
        with suppress(TornError):
            for number, message in enumerate(_messages(file)):
                if number == 0 and like is not None:
                    _check_alike(codec.decode(message), like)
                whole = file.tell()
        file.truncate(whole)


def write_episodes(path: str | os.PathLike[str], episodes: Episode | Iterable[Episode]) -> None:
    """Append episodes, or parts of them, to the recording at `path`, which is created if need be.

    A malformed episode raises `ValueError`. Those before it stay written.
    """
    with ExitStack() as stack:
        schema, writer = None, None
        for episode in [episodes] if isinstance(episodes, Episode) else episodes:
            chunks, nestings = to_chunks(episode)
            if schema is None and not chunks.steps:
                continue
            schema = schema or Schema.of(chunks, nestings)
            message = codec.encode(schema.conform(chunks))
            writer = writer or stack.enter_context(closing(RecordingWriter(path, *nestings, like=chunks)))
            writer.write(message)
    if writer is None:
        raise ValueError(f"nothing was written to {path}: give at least one episode with a step")


def read_episodes(
    path: str | os.PathLike[str], *, allow_torn: bool = False, part_bytes: int = _PART_BYTES
) -> Iterator[Episode]:
    """Iterate over a recording's episodes, in the order in which they ended.

    Those that never ended come last, with `end=None`. One that outgrows `part_bytes` comes in parts.
    A path that cannot be read raises `ConfigError`, and a file that is no recording `FormatError`, at once.
    Damage raises `FormatError` when it is reached. So does a torn end, unless `allow_torn`.
    """
    with _errors_naming(path), Path(path).open("rb") as file:
        header = _FORMAT.read_header(file, _Header)
    return (
        replace(
            episode,
            observations=nest(header.observation_nesting, episode.observations),
            actions=nest(header.action_nesting, episode.actions),
        )
        for episode in read_columns(path, allow_torn=allow_torn, part_bytes=part_bytes)
    )


def read_columns(
    path: str | os.PathLike[str], *, allow_torn: bool = False, part_bytes: int = _PART_BYTES
) -> Iterator[Episode]:
    """As `read_episodes`, but with flat columns, and with the action masks as one more observation."""
    with _errors_naming(path), Path(path).open("rb") as file:
        _FORMAT.read_header(file, _Header)
        messages = map(codec.decode, _messages(file, allow_torn))
        with_masks = (replace(c, observations=c.observations | {MASKS: c.masks}) for c in messages)
        yield from _join_parts(with_masks, part_bytes)


def _check_alike(held: Chunks, new: Chunks) -> None:
    columns = held.observations | held.actions
    for name, column in (new.observations | new.actions).items():
        if name in columns and columns[name].shape[1:] != column.shape[1:]:
            raise ConfigError(f"it holds {name} of shape {columns[name].shape[1:]}, not {column.shape[1:]}")
    sizes = held.masks.shape[1], new.masks.shape[1]
    if all(sizes) and sizes[0] != sizes[1]:
        raise ConfigError(f"it holds actions with {sizes[0]} values, not {sizes[1]}")


def _messages(file: BinaryIO, allow_torn: bool = False) -> Iterator[bytes]:
    size = os.fstat(file.fileno()).st_size
    try:
        while file.tell() < size:
            yield read_frame(file)
    except TornError as error:
        if not allow_torn:
            raise TornError(f"{error}. Set allow_torn to read what comes before") from None


@contextmanager
def _errors_naming(path: str | os.PathLike[str], advice: str = "") -> Iterator[None]:
    """Say which file an error is about."""
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot use the recording {path}: {error.strerror}") from error
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}{advice}") from None
    except FormatError as error:
        raise FormatError(f"{path}: {error}{advice}") from None


class _OpenEpisode:
    """The parts of one episode so far."""

    def __init__(self, first: Episode) -> None:
        self.parts = [_copy(first, first.observations)]
        self.nbytes = _size(first)

    def is_continued_by(self, part: Episode) -> bool:
        last = self.parts[-1]
        return part.start == last.start + len(last) and all(
            np.array_equal(column[-1], part.observations[name][0])
            for name, column in last.observations.items()
        )

    def add(self, part: Episode) -> None:
        self.parts.append(_copy(part, take(part.observations, slice(1, None))))
        self.nbytes += _size(part)

    def join(self) -> Episode:
        return replace(
            self.parts[0],
            observations=join_columns([part.observations for part in self.parts]),
            actions=join_columns([part.actions for part in self.parts]),
            rewards=np.concatenate([part.rewards for part in self.parts]),
        )


def _join_parts(messages: Iterable[Chunks], part_bytes: int) -> Iterator[Episode]:
    """Episodes of plain columns, each when it ends or outgrows `part_bytes`, and then the open ones."""
    pending: dict[int, _OpenEpisode] = {}
    for chunks in messages:
        for part in chunks.episodes(dict, dict):
            held = pending.get(part.id)
            if held and (not held.is_continued_by(part) or (len(part) and held.nbytes >= part_bytes)):
                yield pending.pop(part.id).join()
            if len(part) and part.id in pending:
                pending[part.id].add(part)
            elif len(part):
                pending[part.id] = _OpenEpisode(part)
            if part.end and part.id in pending:
                yield replace(pending.pop(part.id).join(), end=part.end)
    for episode_id in list(pending):
        yield pending.pop(episode_id).join()


def _copy(part: Episode, observations: Columns) -> Episode:
    """A view would keep its whole message alive, with the steps of every other episode in it."""
    observations, actions = join_columns([observations]), join_columns([part.actions])
    return replace(part, observations=observations, actions=actions, rewards=part.rewards.copy())


def _size(part: Episode) -> int:
    arrays = (*part.observations.values(), *part.actions.values(), part.rewards)
    return sum(array.nbytes + _ARRAY_OVERHEAD_BYTES for array in arrays)
