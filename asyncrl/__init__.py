"""An asyncio actor framework for reinforcement learning.

Names are imported on first use, so that `--help` is quick and env hosts never load torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncrl.algorithms.algorithm import Algorithm, Setup
    from asyncrl.algorithms.batch import Batch
    from asyncrl.algorithms.registry import Target
    from asyncrl.algorithms.replay import ReplayAlgorithm
    from asyncrl.callbacks import Callbacks
    from asyncrl.config import (
        BC,
        DQN,
        IMPALA,
        PPO,
        SAC,
        AlgorithmSettings,
        Checkpoint,
        Config,
        Connectors,
        Evaluation,
        Faults,
        Model,
        MultiAgent,
        ReplaySettings,
        Runners,
        Stop,
        load_config,
    )
    from asyncrl.envs.async_env import AsyncEnv
    from asyncrl.envs.context import EnvContext
    from asyncrl.envs.fault_injection import Fault, InjectedFault, inject_faults
    from asyncrl.episodes.buffer import EpisodesBuffer
    from asyncrl.episodes.episode import End, Episode
    from asyncrl.episodes.recording import read_episodes, write_episodes
    from asyncrl.errors import AsyncRLError, ConfigError, EnvError, FormatError, RunnerLost, TrainingError
    from asyncrl.events import EvaluationResult, Summary
    from asyncrl.policies.connectors import Connector
    from asyncrl.policies.export import export_policy
    from asyncrl.policies.policy import Policy
    from asyncrl.policies.team import Team
    from asyncrl.runners.runner import Runner
    from asyncrl.runs.checkpoints.saving import load_policy
    from asyncrl.trainer import Trainer, evaluate, open_runner, open_trainer, run, train

_HOMES = {
    "algorithms.algorithm": "Algorithm Setup",
    "algorithms.batch": "Batch",
    "algorithms.registry": "Target",
    "algorithms.replay": "ReplayAlgorithm",
    "callbacks": "Callbacks",
    "config": "BC DQN IMPALA PPO SAC AlgorithmSettings Checkpoint Config Connectors Evaluation "
    "Faults Model MultiAgent ReplaySettings Runners Stop load_config",
    "envs.context": "EnvContext",
    "envs.fault_injection": "Fault InjectedFault inject_faults",
    "envs.async_env": "AsyncEnv",
    "episodes.buffer": "EpisodesBuffer",
    "episodes.episode": "End Episode",
    "episodes.recording": "read_episodes write_episodes",
    "errors": "AsyncRLError ConfigError EnvError FormatError RunnerLost TrainingError",
    "events": "EvaluationResult Summary",
    "policies.connectors": "Connector",
    "policies.export": "export_policy",
    "policies.policy": "Policy",
    "policies.team": "Team",
    "runners.runner": "Runner",
    "runs.checkpoints.saving": "load_policy",
    "trainer": "Trainer evaluate open_runner open_trainer run train",
}

__all__ = [
    "BC",
    "DQN",
    "IMPALA",
    "PPO",
    "SAC",
    "Algorithm",
    "AlgorithmSettings",
    "AsyncEnv",
    "AsyncRLError",
    "Batch",
    "Callbacks",
    "Checkpoint",
    "Config",
    "ConfigError",
    "Connector",
    "Connectors",
    "End",
    "EnvContext",
    "EnvError",
    "Episode",
    "EpisodesBuffer",
    "Evaluation",
    "EvaluationResult",
    "Fault",
    "Faults",
    "FormatError",
    "InjectedFault",
    "Model",
    "MultiAgent",
    "Policy",
    "ReplayAlgorithm",
    "ReplaySettings",
    "Runner",
    "RunnerLost",
    "Runners",
    "Setup",
    "Stop",
    "Summary",
    "Target",
    "Team",
    "Trainer",
    "TrainingError",
    "evaluate",
    "export_policy",
    "inject_faults",
    "load_config",
    "load_policy",
    "open_runner",
    "open_trainer",
    "read_episodes",
    "run",
    "train",
    "write_episodes",
]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"asyncrl.{module}"), name)
    raise AttributeError(f"module 'asyncrl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
