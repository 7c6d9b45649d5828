"""An asyncio actor framework for reinforcement learning.

Names are imported on first use, so that `--help` is quick and env hosts never load torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncrl.config import PPO, Config, Faults, Model, Runners, Stop, load_config
    from asyncrl.envs.context import EnvContext
    from asyncrl.envs.protocol import AsyncEnv
    from asyncrl.episodes.episode import End, Episode
    from asyncrl.errors import AsyncRLError, ConfigError, EnvError, FormatError, TrainingError
    from asyncrl.events import Summary
    from asyncrl.policies.policy import Policy
    from asyncrl.trainer import Trainer, open_runner, open_trainer, run, train

_HOMES = {
    "config": "PPO Config Faults Model Runners Stop load_config",
    "envs.context": "EnvContext",
    "envs.protocol": "AsyncEnv",
    "episodes.episode": "End Episode",
    "errors": "AsyncRLError ConfigError EnvError FormatError TrainingError",
    "events": "Summary",
    "policies.policy": "Policy",
    "trainer": "Trainer open_runner open_trainer run train",
}

__all__ = [
    "PPO",
    "AsyncEnv",
    "AsyncRLError",
    "Config",
    "ConfigError",
    "End",
    "EnvContext",
    "EnvError",
    "Episode",
    "Faults",
    "FormatError",
    "Model",
    "Policy",
    "Runners",
    "Stop",
    "Summary",
    "Trainer",
    "TrainingError",
    "load_config",
    "open_runner",
    "open_trainer",
    "run",
    "train",
]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"asyncrl.{module}"), name)
    raise AttributeError(f"module 'asyncrl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
