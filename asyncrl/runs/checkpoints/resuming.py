"""What a run continues from, and whether it may."""

from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from asyncrl.config import Config
from asyncrl.config.records import name_of, plain, short_name
from asyncrl.envs.messages import Traits
from asyncrl.envs.spaces import EnvSpec
from asyncrl.episodes.score import Standing
from asyncrl.errors import ConfigError, FormatError
from asyncrl.policies.weights import Design
from asyncrl.runs.checkpoints.files import Checkpoints, Stored, StoredDesign
from asyncrl.runs.folder import config_path

_ADVICE = "put it back, or use another run_dir"
_MAY_CHANGE = {"initial_std"}


class History(Struct):
    latest: Stored | None = None
    best: Standing | None = None
    settings: bytes = b""
    """The record of the launch that saved `latest`."""

    @property
    def measures_scales(self) -> bool:
        return self.latest is None or self.latest.design.measures_scales


def read_history(config: Config, run_dir: Path, warn: Callable[[str], None]) -> History:
    """Raises `ConfigError`, naming the key, if `config` cannot continue the run that is stored there."""
    checkpoints = Checkpoints(run_dir)
    if (latest := checkpoints.latest(warn)) is None:
        if checkpoints.best_path.exists():
            raise ConfigError(
                f"{run_dir} has a best checkpoint, and none to continue from: use another run_dir"
            )
        return History()
    design = Design.of(config, measures_scales=latest.design.measures_scales)
    ours = store_design(design.resolved(latest.spec) if latest.spec.agents is None else design)
    pairs = {
        "env": (short_name(name_of(config.env)), short_name(latest.env)),
        "algorithm.name": (short_name(plain(config.algorithm)["name"]), short_name(latest.algorithm)),
        **{
            f"{section}.{key}": (short_name(given.get(key)), short_name(stored.get(key)))
            for section, given, stored in (
                ("model", ours.model, latest.design.model),
                ("connectors", ours.connectors, latest.design.connectors),
            )
            for key in sorted((given.keys() | stored.keys()) - _MAY_CHANGE)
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
    standing = best.standing if best else None
    if best and standing is None and best.eval_return is not None:
        standing = Standing(best.eval_return, best.eval_return, has_crashed=False)
    record = config_path(run_dir)
    return History(latest, standing, latest.settings or (record.read_bytes() if record.exists() else b""))


def store_design(design: Design) -> StoredDesign:
    return StoredDesign(plain(design.model), plain(design.connectors), design.head, design.measures_scales)


def check_spaces(stored: Stored, spec: EnvSpec, traits: Traits) -> None:
    if difference := traits.mismatch(spec, stored.spec):
        raise ConfigError(
            f"env and env_config give other spaces than the stored run has ({difference}): {_ADVICE}"
        )
