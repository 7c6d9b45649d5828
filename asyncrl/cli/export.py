"""`asyncrl export`."""

import argparse
import logging
import warnings
from pathlib import Path
from typing import Any
from urllib.parse import quote

from asyncrl.cli.console import warn
from asyncrl.errors import ConfigError
from asyncrl.policies.export import export_policy, is_export
from asyncrl.policies.team import Team
from asyncrl.runs.checkpoints.conversion import policies_from
from asyncrl.runs.checkpoints.files import find_checkpoint
from asyncrl.runs.folder import write_atomically


def export(options: argparse.Namespace) -> int:
    stored = find_checkpoint(options.run_dir, best=options.best, warn=warn)
    team = Team(policies_from(stored, allow_imports=options.allow_imports))
    name = options.policy or (next(iter(team)) if len(team) == 1 else None)
    if name is None or name not in list(team):
        raise ConfigError(f"--policy: expected one of {', '.join(team)}")
    is_onnx = options.output and options.output.suffix.lower() == ".onnx"
    kind: Any = options.format or ("onnx" if is_onnx else "pt2")
    folder = options.run_dir if options.run_dir.is_dir() else options.run_dir.parent
    output: Path = options.output or folder / f"{quote(name, safe='') if options.policy else 'policy'}.{kind}"
    if not output.parent.is_dir() or output.is_dir():
        raise ConfigError(f"--output {output}: expected a file, in a folder that exists")
    if kind == "pt2" and output.suffix != ".pt2":
        raise ConfigError(f"--output {output}: expected a name that ends in .pt2, or in .onnx")
    if not options.output and output.exists() and not is_export(output):
        raise ConfigError(f"{output} is not an export of asyncrl's: move it, or give --output")
    # torch's ONNX exporter is talkative about matters of its own.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", FutureWarning)
    write_atomically(output, export_policy(team[name], kind))
    print(output)
    return 0
