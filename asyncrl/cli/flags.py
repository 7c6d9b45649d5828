"""A flag for every setting, made from the config Structs."""

import argparse
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import tomli_w

from asyncrl.config import Config, load_config
from asyncrl.config.section import Section, is_section, merge, settings
from asyncrl.config.wording import field_docs
from asyncrl.errors import ConfigError

_TEXT = {"config", "env", "evaluation.env", "run_dir", "device"}
_LISTS = {"model.hidden"}


def document_settings(parser: argparse.ArgumentParser, section: type[Section] = Config) -> None:
    """Add the settings to `--help`. They are read by `config_from`, so that the config checks them all."""
    summary = (section.__doc__ or "").strip() if section.path else None
    group = parser.add_argument_group(section.path or "settings", summary)
    if name := getattr(section, "name", None):
        group.add_argument(
            f"--{section.path}.name", metavar="X", help=f"Which algorithm to use. Default: {name}."
        )
    docs = field_docs(section)
    for field in settings(section):
        if is_section(field.type):
            document_settings(parser, field.type)
            continue
        flag = (
            "--"
            + section.path_of(field.name).replace("_", "-")
            + (".KEY" if field.name == "env_config" else "")
        )
        has_default = field.default not in (None, msgspec.NODEFAULT)
        default = f" Default: {tomli_w.dumps({'x': field.default})[4:].strip()}." if has_default else ""
        group.add_argument(flag, metavar="X", help=(docs[field.name] + default).replace("%", "%%"))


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
        nested = _value(key, values)
        for name in reversed(key.split(".")):
            nested = {name: nested}
        overrides = merge(overrides, nested)
    return overrides


def _group(words: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Pair each flag with its values. A word that belongs to no flag is the env."""
    rest, env = list(words), None
    while rest:
        word = rest.pop(0)
        if not word.startswith("--"):
            if env is not None or word.startswith("-"):
                raise ConfigError(f"unexpected argument {word!r}")
            env = word
            yield "env", [word]
            continue
        flag, equals, value = word[2:].partition("=")
        key, values = flag.replace("-", "_"), [value] if equals else []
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
    kind: Any = Config
    for name in key.split("."):
        kind = (
            next((field.type for field in settings(kind) if field.name == name), None)
            if is_section(kind)
            else None
        )
    return kind


def _is_switch(key: str) -> bool:
    return _setting(key) in (bool, bool | None)
