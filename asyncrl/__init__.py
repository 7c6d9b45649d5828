"""An asyncio actor framework for reinforcement learning.

Names are imported on first use, so that `--help` is quick and env hosts never load torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncrl.config import PPO, Checkpoint, Config, Evaluation, Faults, Model, Runners, Stop, load_config
    from asyncrl.envs.context import EnvContext
    from asyncrl.envs.drills import Fault, InjectedFault, inject_faults
    from asyncrl.envs.protocol import AsyncEnv
    from asyncrl.episodes.episode import End, Episode
    from asyncrl.errors import AsyncRLError, ConfigError, EnvError, FormatError, TrainingError
    from asyncrl.events import EvaluationResult, Summary
    from asyncrl.policies.policy import Policy
    from asyncrl.runs.saving import load_policy
    from asyncrl.trainer import Trainer, evaluate, open_runner, open_trainer, run, train

_HOMES = {
    "config": "PPO Checkpoint Config Evaluation Faults Model Runners Stop load_config",
    "envs.context": "EnvContext",
    "envs.drills": "Fault InjectedFault inject_faults",
    "envs.protocol": "AsyncEnv",
    "episodes.episode": "End Episode",
    "errors": "AsyncRLError ConfigError EnvError FormatError TrainingError",
    "events": "EvaluationResult Summary",
    "policies.policy": "Policy",
    "runs.saving": "load_policy",
    "trainer": "Trainer evaluate open_runner open_trainer run train",
}

__all__ = [
    "PPO",
    "AsyncEnv",
    "AsyncRLError",
    "Checkpoint",
    "Config",
    "ConfigError",
    "End",
    "EnvContext",
    "EnvError",
    "Episode",
    "Evaluation",
    "EvaluationResult",
    "Fault",
    "Faults",
    "FormatError",
    "InjectedFault",
    "Model",
    "Policy",
    "Runners",
    "Stop",
    "Summary",
    "Trainer",
    "TrainingError",
    "evaluate",
    "inject_faults",
    "load_config",
    "load_policy",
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
