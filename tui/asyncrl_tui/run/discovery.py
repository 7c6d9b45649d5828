"""Finding the runs that a path means."""

from contextlib import suppress
from pathlib import Path

from asyncrl.errors import ConfigError
from asyncrl.live import STATUS_FILE
from asyncrl_tui.run.files import LOG_FILE, SUMMARY_FILE

_MARKS = (LOG_FILE, STATUS_FILE, SUMMARY_FILE)
_EARLY_MARKS = ("config.toml", "logs")


def find_runs(path: Path) -> list[Path]:
    """The run at `path`, or else those inside it, newest first. Raises `ConfigError` if there is none."""
    try:
        if path.name in _MARKS and path.is_file():
            return [path.parent]
        names = {entry.name for entry in path.iterdir()}
    except FileNotFoundError:
        raise ConfigError(f"{path} does not exist: name a run folder, or start a run") from None
    except OSError as error:
        raise ConfigError(f"cannot read {path} as a run folder: {error.strerror}") from None
    if not names.isdisjoint(_MARKS):
        return [path]
    if runs := runs_inside(path) or runs_inside(path, "*/*"):
        return runs
    if not names.isdisjoint(_EARLY_MARKS):
        return [path]
    raise ConfigError(f"{path} holds no run: expected {LOG_FILE} in it, or in a folder inside it")


def runs_inside(folder: Path, pattern: str = "*") -> list[Path]:
    """The most recently written first."""
    written: dict[Path, float] = {}
    for path in folder.glob(pattern):
        for name in _MARKS:
            with suppress(OSError):
                written[path] = max(written.get(path, 0), (path / name).stat().st_mtime)
    return sorted(written, key=lambda path: (written[path], path), reverse=True)
