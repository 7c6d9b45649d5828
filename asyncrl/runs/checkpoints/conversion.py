"""Converting between what a checkpoint holds and live policies."""

import os
import warnings
from functools import partial
from pathlib import Path
from typing import Any

from asyncrl.compute.tensors import copy_out, to_tensors
from asyncrl.config import Config, Connectors, Model
from asyncrl.config.serialization import is_description, name_of, plain, recorded, short_name
from asyncrl.envs.spaces import EnvSpec
from asyncrl.episodes.chunks import Columns
from asyncrl.episodes.codec import PackedArray
from asyncrl.errors import ConfigError
from asyncrl.learner import LearnerState
from asyncrl.policies.policy import Policy
from asyncrl.policies.team import Team, policy_or_team
from asyncrl.policies.weights import Opponent, PolicyKey, PolicySpec, PolicyWeights, Weights
from asyncrl.runs.checkpoints.files import StoredPolicy, StoredPolicySpec, StoredRun, find_checkpoint
from asyncrl.runs.checkpoints.resuming import store_policy_spec


def load_policy(
    path: str | os.PathLike[str],
    *,
    best: bool = False,
    config: Config | None = None,
    allow_imports: bool = False,
) -> Policy | Team:
    """The latest policy in a run folder, or the one that evaluated best. A checkpoint file works too.

    A multi-agent run gives a `Team`. It starts no process, builds no env, and imports nothing that the folder
    names. So for a policy with your own model or connectors, pass the `config` that names them, or else
    `allow_imports=True` if you trust the folder. Raises `ConfigError` if there is no such checkpoint, and
    `FormatError` if it cannot be read.
    """
    stored = find_checkpoint(Path(path).expanduser(), best=best, warn=warnings.warn)
    policies = policies_from(stored, config, allow_imports=allow_imports)
    return policy_or_team(policies, multi_agent=stored.spec.agents is not None)


def policies_from(
    stored: StoredRun, config: Config | None = None, *, allow_imports: bool = False
) -> PolicyWeights:
    """The user's own parts come from `config` where it names the same ones."""
    spec_from = partial(_policy_spec_from, config=config, allow_imports=allow_imports)
    weights = {
        _key_from(name): Weights(policy.spec, spec_from(policy.policy_spec), _unpacked(policy.state))
        for name, policy in stored.policies.items()
    }
    return PolicyWeights(stored.version, weights, spec_from(stored.policy_spec), stored.roles)


def learner_state_from(stored: StoredRun, config: Config) -> LearnerState:
    algorithms = {
        name: to_tensors(_unpacked(p.algorithm)) for name, p in stored.policies.items() if p.algorithm
    }
    return LearnerState(policies_from(stored, config), algorithms, stored.env_steps, stored.updates)


def store(config: Config, spec: EnvSpec, state: LearnerState, **fields: Any) -> StoredRun:
    """Blocks while it copies the algorithms' state."""
    policies = state.policies
    stored = {
        str(key): StoredPolicy(
            spec=w.spec,
            policy_spec=store_policy_spec(w.policy_spec),
            state=_packed(w.state),
            algorithm=_packed(copy_out(state.algorithms.get(str(key), {}))),
        )
        for key, w in policies.weights.items()
    }
    return StoredRun(
        env=name_of(config.env).encode(errors="replace").decode(),
        algorithm=plain(config.algorithm)["name"],
        spec=spec,
        policy_spec=store_policy_spec(policies.policy_spec),
        policies=stored,
        roles=policies.roles,
        version=policies.version,
        updates=state.updates,
        env_steps=state.env_steps,
        **fields,
    )


def _key_from(stored: str) -> PolicyKey:
    name, _, version = stored.partition("@")
    return Opponent(name, int(version)) if version.isdecimal() else stored


def _policy_spec_from(stored: StoredPolicySpec, config: Config | None, allow_imports: bool) -> PolicySpec:
    sections = {"model": dict(stored.model), "connectors": dict(stored.connectors)}
    sections["algorithm"] = {"head": stored.head}
    for section, key, value in stored.own_parts():
        given = getattr(getattr(config, section), key) if config else None
        if given is not None and short_name(recorded(given)) == short_name(value):
            sections[section][key] = given
        elif is_description(value):
            raise ConfigError(
                f"the policy's {section}.{key} was a Python object: "
                "in Python, pass the config that holds it to load_policy; export_policy then exports it"
            )
        elif not allow_imports:
            raise ConfigError(
                f"the policy needs {section}.{key} = {value!r}, and importing that runs its code: "
                "pass a config that names it too, or allow imports (allow_imports=True, or --allow-imports)"
            )
    model, connectors = Model(**sections["model"]), Connectors(**sections["connectors"])
    return PolicySpec(model, connectors, sections["algorithm"]["head"], stored.measures_scales)


def _packed(columns: Columns) -> dict[str, PackedArray]:
    return {name: PackedArray.of(column) for name, column in columns.items()}


def _unpacked(arrays: dict[str, PackedArray]) -> Columns:
    return {name: array.view().copy() for name, array in arrays.items()}
