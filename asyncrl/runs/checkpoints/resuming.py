"""What a run continues from, and whether it may."""

from collections.abc import Callable
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from asyncrl.config import Config
from asyncrl.config.serialization import name_of, plain, recorded, short_name
from asyncrl.envs.hosts.messages import EnvTraits
from asyncrl.envs.spaces import EnvSpec
from asyncrl.episodes.episode import EvaluationRank
from asyncrl.errors import ConfigError, FormatError
from asyncrl.policies.weights import PolicySpec
from asyncrl.runs.checkpoints.files import Checkpoints, StoredPolicySpec, StoredRun
from asyncrl.runs.folder import config_path

_ADVICE = "put it back, or use another run_dir"
_MAY_CHANGE = {"initial_std"}


class History(Struct):
    latest: StoredRun | None = None
    best: EvaluationRank | None = None
    settings: bytes = b""
    """The record of the launch that saved `latest`."""

    @property
    def measures_scales(self) -> bool:
        return self.latest is None or self.latest.policy_spec.measures_scales


def read_history(config: Config, run_dir: Path, warn: Callable[[str], None]) -> History:
    """Raises `ConfigError`, naming the key, if `config` cannot continue the run that is stored there."""
    checkpoints = Checkpoints(run_dir)
    if (latest := checkpoints.latest(warn)) is None:
        if checkpoints.best_path.exists():
            raise ConfigError(
                f"{run_dir} has a best checkpoint, and none to continue from: use another run_dir"
            )
        return History()
    ours = store_policy_spec(PolicySpec.of(with_stored_sizes(config, latest)))
    pairs = {
        "env": (short_name(name_of(config.env)), short_name(latest.env)),
        "algorithm.name": (short_name(plain(config.algorithm)["name"]), short_name(latest.algorithm)),
        "algorithm.head": (short_name(ours.head), short_name(latest.policy_spec.head)),
        **{
            f"{section}.{key}": (short_name(given.get(key)), short_name(stored.get(key)))
            for section, given, stored in (
                ("model", ours.model, latest.policy_spec.model),
                ("connectors", ours.connectors, latest.policy_spec.connectors),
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
    rank = best.rank if best else None
    if best and rank is None and best.eval_return is not None:
        rank = EvaluationRank(best.eval_return, best.eval_return, has_crashed=False)
    record = config_path(run_dir)
    return History(latest, rank, latest.settings or (record.read_bytes() if record.exists() else b""))


def store_policy_spec(policy_spec: PolicySpec) -> StoredPolicySpec:
    model, connectors = plain(policy_spec.model), plain(policy_spec.connectors)
    return StoredPolicySpec(model, connectors, recorded(policy_spec.head), policy_spec.measures_scales)


def with_stored_sizes(config: Config, stored: StoredRun | None) -> Config:
    """A resumed run keeps the sizes of its network, where they are not given."""
    unset = [key for key in ("hidden", "activation", "normalization") if getattr(config.model, key) is None]
    sizes = {key: stored.policy_spec.model.get(key) for key in unset} if stored else {}
    return replace(config, model=replace(config.model, **sizes))


def check_spaces(stored: StoredRun, spec: EnvSpec, traits: EnvTraits) -> None:
    if difference := traits.mismatch(spec, stored.spec):
        raise ConfigError(
            f"env and env_config give other spaces than the stored run has ({difference}): {_ADVICE}"
        )
