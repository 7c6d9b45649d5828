"""`asyncrl export`."""

import argparse
import logging
import warnings
from pathlib import Path
from typing import Any

from asyncrl.cli.console import warn
from asyncrl.errors import ConfigError
from asyncrl.policies.exporting import export_policy
from asyncrl.runs.checkpoints import find_checkpoint
from asyncrl.runs.folder import write_atomically
from asyncrl.runs.saving import policy_from


def export(options: argparse.Namespace) -> int:
    stored = find_checkpoint(options.run_dir, best=options.best, warn=warn)
    kind: Any = options.format or (
        "onnx" if options.output and options.output.suffix.lower() == ".onnx" else "pt2"
    )
    folder = options.run_dir if options.run_dir.is_dir() else options.run_dir.parent
    output: Path = options.output or folder / f"policy.{kind}"
    if not output.parent.is_dir() or output.is_dir():
        raise ConfigError(f"--output {output}: expected a file, in a folder that exists")
    if kind == "pt2" and output.suffix != ".pt2":
        raise ConfigError(f"--output {output}: expected a name that ends in .pt2, or in .onnx")
    # torch's ONNX exporter is talkative about matters of its own.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", FutureWarning)
    write_atomically(output, export_policy(policy_from(stored), kind))
    print(output)
    return 0
