"""Configs to and from TOML."""

import os
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from asyncrl.config.records import plain, with_nones
from asyncrl.config.schema import Config
from asyncrl.config.section import merge
from asyncrl.errors import ConfigError


def load_config(path: str | os.PathLike[str], /, **overrides: Any) -> Config:
    """Read a TOML file. `overrides` are merged over it, table by table.

    Raises `ConfigError` if the file cannot be read or holds a bad setting.
    """
    try:
        values = tomllib.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
    return Config(**merge(with_nones(values), overrides))


def dump_config(config: Config) -> str:
    """The config as TOML. An object that TOML cannot hold is written as a description, in angle brackets."""
    return tomli_w.dumps(plain(config))
