"""Arguments and exit statuses. Each command is imported only when it is used, so that `--help` is quick."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from asyncrl.cli.flags import config_from, document_settings, overrides_from
from asyncrl.errors import AsyncRLError, ConfigError
from asyncrl.machine import explained_file_limit
from asyncrl.stdio import ignore_lost_output

_FAILED, _BAD_INPUT, _INTERRUPTED = 1, 2, 130
_SETTINGS = "[ENV] [--config FILE] [--SETTING VALUE ...]"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message} (see `{self.prog} --help`)")


def main() -> NoReturn:
    ignore_lost_output()
    try:
        with explained_file_limit():
            status = _dispatch(sys.argv[1:])
    except (AsyncRLError, OSError) as error:
        from asyncrl_tui.formatting import printable

        print(f"asyncrl: error: {printable(str(error))}", file=sys.stderr)
        status = _BAD_INPUT if isinstance(error, ConfigError) else _FAILED
    except KeyboardInterrupt:
        status = _INTERRUPTED
    sys.exit(status)


def _dispatch(words: Sequence[str]) -> Any:
    # So that "module:factory" finds the user's module, as with `python -m`.
    sys.path.insert(0, str(Path.cwd()))
    command, rest = words[0] if words else "", words[1:]
    if command in ("train", "check"):
        if {"-h", "--help"} & set(rest):
            _parser().parse_args([command, "--help"])
        parser = _add_options(command, _Parser(prog=f"asyncrl {command}", allow_abbrev=False))
        options, flags = parser.parse_known_args(rest)
        config = config_from(flags)
        module = import_module(f"asyncrl.cli.{command}")
        if command == "train":
            return module.train(config, monitor=options.monitor)
        if options.leaks or options.leak_steps:
            return module.check_leaks(config, options.leak_steps)
        return module.check(config)
    if command == "eval":
        options, flags = _parser().parse_known_args(words)
        return import_module("asyncrl.cli.evaluate").evaluate(options, overrides_from(flags))
    options = _parser().parse_args(words)
    return import_module("asyncrl.cli.export").export(options)


def _add_options(command: str, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add those that are not settings."""
    if command == "train":
        parser.add_argument("--monitor", action="store_true", help="Watch it live, in a view you can close.")
    else:
        parser.add_argument("--leaks", action="store_true", help="Look for growing memory instead.")
        parser.add_argument("--leak-steps", metavar="N", type=_count, help="Default: 8000, or for a minute.")
    return parser


def _count(text: str) -> int:
    if not 16 <= float(text) <= 1e12:
        raise argparse.ArgumentTypeError(f"expected 16 steps or more, not {text}")
    return int(float(text))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="asyncrl", description="Reinforcement learning on asyncio actors.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, purpose: str, usage: str | None = None, more: str = "") -> argparse.ArgumentParser:
        usage = usage and f"asyncrl {name} {usage}"
        description = f"{purpose} {more}"
        return commands.add_parser(
            name, help=purpose, description=description, usage=usage, allow_abbrev=False
        )

    train = add("train", "Train a policy, or continue a run.", _SETTINGS, "Flags override the config file.")
    train.add_argument("--config", metavar="FILE", help="A TOML file of settings.")
    document_settings(_add_options("train", train))
    purpose = "Try an env for a few seconds, and suggest settings."
    check = add("check", purpose, _SETTINGS, "It takes the settings of train.")
    _add_options("check", check)

    more = "Settings of train, such as --evaluation.timeout-s, work too."
    evaluate = add("eval", "Evaluate a run's policy.", more=more)
    export = add("export", "Write a run's policy as a file that needs no asyncrl.")
    for command in (evaluate, export):
        command.add_argument("run_dir", metavar="RUN_DIR", type=Path, help="A run folder, or one checkpoint.")
        command.add_argument("--best", action="store_true", help="Use the best policy, not the latest.")
    evaluate.add_argument("--episodes", metavar="N", help="Default: evaluation.duration, or 1 when watching.")
    evaluate.add_argument("--record", metavar="FILE", type=Path, help="Add the episodes to a recording.")
    watch = evaluate.add_mutually_exclusive_group()
    watch.add_argument("--render", action="store_true", help="Show the env in its own window.")
    watch.add_argument("--video", metavar="FILE", type=Path, help="Record an .mp4 or .gif.")
    export.add_argument("--format", choices=("pt2", "onnx"), help="Default: by --output, or else pt2.")
    export.add_argument("--policy", metavar="NAME", help="Which policy, where a run has several.")
    export.add_argument("--allow-imports", action="store_true", help="Import the code that the run names.")
    export.add_argument("--output", "-o", metavar="FILE", type=Path, help="Default: RUN_DIR/policy.FORMAT.")
    return parser
