"""What a sub-env is told about itself."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict


class Identity(Struct, frozen=True, kw_only=True):
    """The attributes of an `EnvContext`, in a form that can be sent to a host."""

    worker_index: int = 1
    num_workers: int = 1
    vector_index: int = 0
    env_index: int = 0
    restarts: int = 0
    recreated_worker: bool = False
    seed: int = 0
    in_evaluation: bool = False


class EnvContext(dict[str, Any]):
    """One sub-env's own copy of `env_config`, with attributes that say which sub-env it is.

    A factory or env class receives it if its first parameter is annotated `EnvContext`, or is named
    `config`, `env_config`, `ctx` or `context`.
    """

    worker_index: int
    """The runner that owns this sub-env, from 1."""
    num_workers: int
    vector_index: int
    """The position within the runner, from 0."""
    env_index: int
    """Unique within the run and stable over restarts, from 0: good for choosing a port."""
    remote: bool
    """Whether the sub-env lives in a host process."""
    restarts: int
    """How many instances came before this one in its slot."""
    recreated_worker: bool
    """Whether the runner itself has been restarted."""
    seed: int
    """This instance's own seed. Its first `reset` gets it too."""
    in_evaluation: bool

    def __init__(self, env_config: Mapping[str, Any] | None = None, *, remote: bool = False, **identity: Any):
        super().__init__(_copy_data(dict(env_config or {})))
        vars(self).update(asdict(Identity(**identity)), remote=remote)


def _copy_data(value: Any) -> Any:
    """Copy plain containers all the way down. Other objects, such as a client or a lock, stay shared."""
    if type(value) is dict:
        return {key: _copy_data(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(_copy_data, value))
    return value.copy() if isinstance(value, np.ndarray) else value
