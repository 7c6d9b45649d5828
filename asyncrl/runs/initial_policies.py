"""The policies that a run starts with: its own, and those that it takes from other runs."""

import warnings
from pathlib import Path

from msgspec.structs import replace

from asyncrl.config import Config
from asyncrl.envs.spaces import EnvSpec
from asyncrl.errors import ConfigError
from asyncrl.policies.mapping import RANDOM, PolicyMapper, only_matching, policy_seed
from asyncrl.policies.policy import Policy
from asyncrl.policies.weights import SINGLE_POLICY, Opponent, PolicyKey, PolicySpec, PolicyWeights, Weights
from asyncrl.runners.factory import check_single_agent
from asyncrl.runs.checkpoints.conversion import policies_from
from asyncrl.runs.checkpoints.files import find_checkpoint


def initial_policies(config: Config, spec: EnvSpec, resumed: PolicyWeights | None = None) -> PolicyWeights:
    """Blocks on the disk. Raises `ConfigError` if the settings do not fit the env."""
    policy_spec = PolicySpec.of(config)
    frozen = config.multi_agent.frozen
    policies = resumed or PolicyWeights(0, {}, policy_spec)
    if spec.agents is None:
        check_single_agent(config)
        roles, specs = {}, {SINGLE_POLICY: spec}
    else:
        roles = PolicyMapper(config, spec).roles()
        specs = {name: spec.agents[agent] for agent, name in roles.items()}
        _check_roles(config, spec, roles, specs, resumed)
    weights = policies.weights.copy()
    for name in dict.fromkeys([*specs, *frozen]):
        if name in weights or frozen.get(name) == RANDOM:
            continue
        if name in frozen:
            weights[name] = _frozen_policy(config, name, specs.get(name))
        else:
            weights[name] = Policy(specs[name], policy_spec, policy_seed(config.seed, name)).snapshot()
    return replace(policies, weights=weights, roles=roles)


def evaluation_opponents(config: Config) -> dict[PolicyKey, Weights]:
    """Blocks on the disk."""
    source = config.evaluation.opponent
    if source is None or source == RANDOM or source in config.multi_agent.frozen:
        return {}
    loaded = _load(config, "evaluation.opponent", source)
    return {Opponent(name, "opponent"): weights for name, weights in loaded.items()}


def _check_roles(
    config: Config,
    spec: EnvSpec,
    roles: dict[str, str],
    specs: dict[str, EnvSpec],
    resumed: PolicyWeights | None,
) -> None:
    for agent, name in roles.items():
        if difference := specs[name].difference((spec.agents or {})[agent]):
            raise ConfigError(
                f"multi_agent.policy_mapping gives {name!r} to agents with differing spaces: {difference}"
            )
    if resumed and resumed.roles != roles:
        raise ConfigError(
            f"multi_agent.policy_mapping gives {roles}, and the stored run has {resumed.roles}: "
            "put it back, or use another run_dir"
        )
    mapping = config.multi_agent.policy_mapping
    if roles and not callable(mapping) and ":" not in mapping:
        if unknown := config.multi_agent.frozen.keys() - {*specs, config.evaluation.opponent}:
            raise ConfigError(
                f"multi_agent.frozen names {min(unknown)!r}, and the policies are {list(specs)}"
            )
        if specs.keys() <= config.multi_agent.frozen.keys():
            raise ConfigError("multi_agent.frozen names every policy, so there is nothing to train")


def _frozen_policy(config: Config, name: str, spec: EnvSpec | None) -> Weights:
    setting = f"multi_agent.frozen.{name}"
    loaded = _load(config, setting, config.multi_agent.frozen[name])
    if name in loaded or len(loaded) == 1:
        return loaded.get(name) or next(iter(loaded.values()))
    if spec is None:
        raise ConfigError(f"{setting} has the policies {list(loaded)}: give yours the name of one")
    return only_matching(loaded.values(), spec, setting)


def _load(config: Config, setting: str, path: str) -> dict[str, Weights]:
    try:
        stored = find_checkpoint(Path(path).expanduser(), best=False, warn=warnings.warn)
        weights = policies_from(stored, config).own
    except ConfigError as error:
        hint = "" if Path(path).expanduser().exists() else f'; for a random player, write "{RANDOM}"'
        raise ConfigError(f"{setting}: {error}{hint}") from None
    return {name: replace(w, spec=w.spec.of_one_env) for name, w in weights.items()}
