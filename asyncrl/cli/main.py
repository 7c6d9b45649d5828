"""Arguments and exit statuses."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from asyncrl.cli.flags import config_from, document_settings
from asyncrl.errors import AsyncRLError, ConfigError

_FAILED, _BAD_INPUT, _INTERRUPTED = 1, 2, 130
_COMMANDS = {
    "train": "Train a policy. Flags override the config file, and a value is written as in TOML.",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message} (see `{self.prog} --help`)")


def main() -> NoReturn:
    try:
        status = _dispatch(sys.argv[1:])
    except AsyncRLError as error:
        from asyncrl.cli.console import printable

        print(f"asyncrl: error: {printable(str(error))}", file=sys.stderr)
        status = _BAD_INPUT if isinstance(error, ConfigError) else _FAILED
    except KeyboardInterrupt:
        status = _INTERRUPTED
    sys.exit(status)


def _dispatch(words: Sequence[str]) -> int:
    if not words or words[0] not in _COMMANDS or {"-h", "--help"} & set(words):
        _parser().parse_args([*words[:1], "--help"] if words[1:] and words[0] in _COMMANDS else words)
    config = config_from(words[1:])
    sys.path.insert(
        0, str(Path.cwd())
    )  # so that "module:factory" finds the user's module, as with `python -m`

    from asyncrl.cli.train import train

    return train(config)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="asyncrl", description="Reinforcement learning on asyncio actors.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, purpose in _COMMANDS.items():
        usage = f"asyncrl {name} [ENV] [--config FILE] [--SETTING VALUE ...]"
        command = commands.add_parser(name, help=purpose, description=purpose, usage=usage)
        command.add_argument("--config", metavar="FILE", help="A TOML file of settings.")
        document_settings(command)
    return parser
