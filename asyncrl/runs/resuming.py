"""What a run continues from, and whether it may."""

import re
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct
from msgspec.structs import asdict, replace

from asyncrl.config import Config, Model
from asyncrl.config.files import name_of
from asyncrl.envs.spaces import EnvSpec
from asyncrl.errors import ConfigError, FormatError
from asyncrl.runs.checkpoints import Checkpoints, Stored

_ADVICE = "put it back, or use another run_dir"


class History(Struct):
    latest: Stored | None = None
    best_return: float | None = None


def read_history(config: Config, run_dir: Path, warn: Callable[[str], None]) -> History:
    """Raises `ConfigError`, naming the key, if `config` cannot continue the run that is stored there."""
    checkpoints = Checkpoints(run_dir)
    if (latest := checkpoints.latest(warn)) is None:
        return History()
    model = config.model.resolved(only_images=latest.spec.observation.only_images)
    stored_model = asdict(Model(**latest.model))
    pairs = {
        "env": (_short_name(name_of(config.env)), _short_name(latest.env)),
        "algorithm.name": (config.algorithm.name, latest.algorithm),
        **{
            f"model.{key}": (value, stored_model[key])
            for key, value in asdict(model).items()
            if key != "initial_std"
        },
    }
    for key, (given, stored) in pairs.items():
        if given != stored:
            raise ConfigError(
                f"{key} = {given!r} cannot continue the run in {run_dir}, which has {stored!r}: {_ADVICE}"
            )
    try:
        best = checkpoints.best()
    except FormatError as error:
        warn(f"{error}; the next complete evaluation replaces it")
        best = None
    return History(latest, best.eval_return if best else None)


def _short_name(env: str) -> str:
    """The same env may be reached from another folder, as a file or a module, or as an id with no module."""
    location, _, item = env.rpartition(":")
    if not location or re.search(r"-v\d+$", item):
        return item
    return f"{re.split(r'[./]', location.removesuffix('.py'))[-1]}:{item}"


def check_spaces(stored: Stored, spec: EnvSpec) -> None:
    if difference := replace(stored.spec, width=spec.width).difference(spec):
        raise ConfigError(
            f"env and env_config give other spaces than the stored run has ({difference}): {_ADVICE}"
        )
