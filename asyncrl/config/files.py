"""Configs to and from TOML."""

import os
import tomllib
from pathlib import Path
from typing import Any

import tomli_w
from msgspec.structs import replace

from asyncrl.config.records import plain, with_nones
from asyncrl.config.schema import Config
from asyncrl.config.section import check_depth, merge, too_deep
from asyncrl.errors import ConfigError
from asyncrl.events import FORMAT_VERSION

RECORD_HEADER = "# asyncrl run folder, format"
RECORD_NAMES = "config.toml", "resolved.toml"
_THIS_FOLDER = "<this folder>"


def load_config(path: str | os.PathLike[str], /, **overrides: Any) -> Config:
    """Read a TOML file. `overrides` are merged over it, table by table.

    A run's own config stands for the folder that it is in, so a copy never touches the original.
    Raises `ConfigError` if the file cannot be read or holds a bad setting.
    """
    file = Path(path).expanduser()
    try:
        text = file.read_text(encoding="utf-8-sig")
        values = tomllib.loads(text)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
    except RecursionError:
        raise too_deep(str(path)) from None
    check_depth(str(path), values)
    if _means_its_own_folder(file, text, values.get("run_dir")):
        values["run_dir"] = str(file.parent) if _is_a_runs_record(file) else None
    return Config(**merge(with_nones(values), overrides))


def dump_config(config: Config) -> str:
    """The config as TOML. An object that TOML cannot hold is written as a description, in angle brackets."""
    return tomli_w.dumps(plain(config))


def record_of(config: Config) -> bytes:
    """The config as a run's folder keeps it."""
    header = f"{RECORD_HEADER} {FORMAT_VERSION}. Each launch's settings are in launches/.\n"
    text = header + dump_config(replace(config, run_dir=config.run_dir and _THIS_FOLDER))
    return text.encode(errors="backslashreplace")


def _means_its_own_folder(file: Path, text: str, run_dir: object) -> bool:
    if run_dir == _THIS_FOLDER:
        return True
    # Version 0.1.0 wrote the folder's path, under a header with nothing after the format.
    if not (
        text.startswith(f"{RECORD_HEADER} 1\n") and file.name in RECORD_NAMES and isinstance(run_dir, str)
    ):
        return False
    return _is_a_runs_record(file) or Path(run_dir, "checkpoints").expanduser().is_dir()


def _is_a_runs_record(file: Path) -> bool:
    return file.name in RECORD_NAMES and (file.parent / "checkpoints").is_dir()
