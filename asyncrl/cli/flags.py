"""A flag for every setting, made from the config Structs."""

import argparse
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from asyncrl.config import Config, load_config
from asyncrl.config.algorithms import ALGORITHMS
from asyncrl.config.help import SECTIONS, reference
from asyncrl.config.section import Section, check_depth, merge, settings, too_deep
from asyncrl.errors import ConfigError

_TEXT = {"config", "env", "evaluation.env", "run_dir", "device", "algorithm.recording", "evaluation.opponent"}
_LISTS = {"model.hidden"}


def document_settings(parser: argparse.ArgumentParser) -> None:
    """Add the settings to `--help`. They are read by `config_from`, so that the config checks them all."""
    for section, described in reference():
        description = section.__doc__ if section.path else None
        group = parser.add_argument_group(section.path or "settings", description)
        for setting in described:
            flag = section.path_of(setting.name).replace("_", "-")
            if setting.accepts == "a table":
                flag += ".KEY"
            default = f" Default: {setting.default}." if setting.default else ""
            group.add_argument(f"--{flag}", metavar="X", help=(setting.meaning + default).replace("%", "%%"))


def config_from(words: Sequence[str]) -> Config:
    """Read `[ENV] [--config FILE] [--key value ...]`. Flags override the file."""
    overrides = overrides_from(words)
    if "config" in overrides:
        return load_config(overrides.pop("config"), **overrides)
    if "env" not in overrides:
        raise ConfigError("name an env, such as CartPole-v1, or give --config FILE")
    return Config(**overrides)


def overrides_from(words: Sequence[str]) -> dict[str, Any]:
    """Flags as nested tables. They are checked when a Config is made of them."""
    overrides: dict[str, Any] = {}
    for key, values in _group(words):
        try:
            nested = _value(key, values)
        except RecursionError:
            raise too_deep(f"--{key}") from None
        for name in reversed(key.split(".")):
            nested = {name: nested}
        check_depth(f"--{key:.60}", nested)
        overrides = merge(overrides, nested)
    return overrides


def _group(words: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Pair each flag with its values. A word that belongs to no flag is the env."""
    rest = list(words)
    env = None
    while rest:
        word = rest.pop(0)
        if not word.startswith("--"):
            if env is not None or word.startswith("-"):
                raise ConfigError(f"unexpected argument {word!r}")
            env = word
            yield "env", [word]
            continue
        flag, equals, value = word[2:].partition("=")
        key = flag.replace("-", "_")
        values = [value] if equals else []
        if _is_switch(negated := key.replace("no_", "", 1)) and negated != key:
            key, values = negated, ["false"]
        while rest and not rest[0].startswith("--") and _takes(key, values, rest[0]):
            values.append(rest.pop(0))
        if not values and not _is_switch(key) and key not in _LISTS and (key in _TEXT or _setting(key)):
            raise ConfigError(f"--{flag} needs a value")
        yield key, values


def _takes(key: str, values: list[str], word: str) -> bool:
    if key in _LISTS and (word[:1].isdigit() or word.startswith("-")):
        return True
    return not values and (not _is_switch(key) or word.lower() in ("true", "false", "0", "1"))


def _value(key: str, values: list[str]) -> Any:
    """A value is read as TOML where it can be, and is otherwise text."""
    text = ",".join(value.strip(",") for value in values) if key in _LISTS else "".join(values)
    if key in _LISTS:
        text = f"[{text.strip('[]()')}]"
    elif key in _TEXT:
        return text
    elif not values or text.lower() in ("true", "false"):
        return text.lower() != "false"
    elif text in ("None", "null"):
        return None
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(f"value = {text}")["value"]
    with suppress(ValueError):
        return float(text) if "." in text else text  # TOML has no ".5"
    return text


def _setting(key: str) -> Any:
    """The type of the setting at a dotted path, or None if there is none."""
    section, _, name = key.rpartition(".")
    known: list[type[Section]] = [Config, *SECTIONS, *ALGORITHMS.values()]
    tables = [table for table in known if table.path == section]
    return next((field.type for table in tables for field in settings(table) if field.name == name), None)


def _is_switch(key: str) -> bool:
    return _setting(key) in (bool, bool | None)
