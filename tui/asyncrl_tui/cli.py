"""The `asyncrl-monitor` command. Textual is imported only for a terminal, so that `--once` is quick."""

import argparse
import io
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from asyncrl.errors import ConfigError
from asyncrl_tui.formatting import one_line
from asyncrl_tui.process import has_terminal
from asyncrl_tui.run.files import find_runs
from asyncrl_tui.run.folder import Run

_BAD_INPUT, _INTERRUPTED = 2, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message} (see `{self.prog} --help`)")


def main() -> NoReturn:
    try:
        status = _monitor(sys.argv[1:])
    except ConfigError as error:
        print(f"asyncrl-monitor: error: {one_line(str(error), 1000)}", file=sys.stderr)
        status = _BAD_INPUT
    except KeyboardInterrupt:
        status = _INTERRUPTED
    sys.exit(status)


def _monitor(words: Sequence[str]) -> int:
    options = _parser().parse_args(words)
    runs = find_runs(options.run_dir or Path("runs"))
    if options.once or not has_terminal():
        _print_report(runs[0])
        return 0

    from asyncrl_tui.app import Monitor

    paths = runs if options.run_dir else runs[:1]
    app = Monitor(paths, theme=options.theme, parent=options.parent)
    app.run()
    return app.return_code or 0


def _print_report(path: Path) -> None:
    from asyncrl_tui.report import report

    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # as in `asyncrl-monitor | head`
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    print(report(Run(path).load()))


def _parser() -> argparse.ArgumentParser:
    purpose = "Watch a live, finished or killed run. Closing the monitor never touches the run."
    parser = _Parser(prog="asyncrl-monitor", description=purpose, allow_abbrev=False)
    folders = "A run folder, or a folder of runs to pick from. Default: the newest run under ./runs."
    parser.add_argument("run_dir", metavar="RUN_DIR", nargs="?", type=Path, help=folders)
    parser.add_argument(
        "--once", action="store_true", help="Print a plain-text report and exit, as it does in a pipe."
    )
    parser.add_argument("--theme", choices=("dark", "light"), help="Default: by $COLORFGBG, or else dark.")
    parser.add_argument("--parent", type=int, help=argparse.SUPPRESS)  # the trainer, not to be outlived
    return parser
