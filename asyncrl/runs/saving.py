"""Between checkpoints and live tensors."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import asdict

from asyncrl.config import Config, Model
from asyncrl.config.files import name_of
from asyncrl.envs.spaces import EnvSpec
from asyncrl.episodes.packing import PackedArray
from asyncrl.learner import LearnerState
from asyncrl.policies.encoders import Tensors
from asyncrl.policies.policy import Policy, Weights
from asyncrl.runs.checkpoints import Stored, find_checkpoint


def load_policy(path: str | os.PathLike[str], *, best: bool = False) -> Policy:
    """The latest policy in a run folder, or the one that evaluated best. A checkpoint file works too.

    It starts no process, builds no env, and imports nothing that the folder names. Raises `ConfigError`
    if there is no such checkpoint, and `FormatError` if it cannot be read.
    """
    return policy_from(find_checkpoint(Path(path).expanduser(), best=best, warn=warnings.warn))


def policy_from(stored: Stored) -> Policy:
    return Policy(stored.spec, Model(**stored.model), Weights(stored.updates, _tensors(stored.policy)))


def learner_state_from(stored: Stored) -> LearnerState:
    weights = Weights(stored.updates, _tensors(stored.policy))
    return LearnerState(weights, _tensors(stored.optimizer), stored.env_steps)


def store_policy(config: Config, spec: EnvSpec, weights: Weights, **fields: Any) -> Stored:
    return Stored(
        env=name_of(config.env).encode(errors="replace").decode(),
        algorithm=config.algorithm.name,
        model=asdict(config.model),
        spec=spec,
        policy=_packed(weights.state),
        updates=weights.version,
        **fields,
    )


def store_learner(config: Config, spec: EnvSpec, state: LearnerState, **fields: Any) -> Stored:
    optimizer = _packed(state.algorithm)
    return store_policy(config, spec, state.weights, optimizer=optimizer, env_steps=state.env_steps, **fields)


def _packed(tensors: Tensors) -> dict[str, PackedArray]:
    return {name: PackedArray.of(tensor.numpy()) for name, tensor in tensors.items()}


def _tensors(arrays: dict[str, PackedArray]) -> Tensors:
    return {name: torch.from_numpy(array.view().copy()) for name, array in arrays.items()}
