"""An asyncio actor framework for reinforcement learning.

Names are imported on first use, so that `--help` is quick and env hosts never load torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncrl.algorithms.algorithm import Algorithm as Algorithm, Setup as Setup
    from asyncrl.algorithms.batch import Batch as Batch
    from asyncrl.algorithms.registry import Target as Target
    from asyncrl.algorithms.replay import ReplayAlgorithm as ReplayAlgorithm
    from asyncrl.callbacks import Callbacks as Callbacks
    from asyncrl.config import (
        BC as BC,
        DQN as DQN,
        IMPALA as IMPALA,
        PPO as PPO,
        SAC as SAC,
        AlgorithmSettings as AlgorithmSettings,
        Checkpoint as Checkpoint,
        Config as Config,
        Connectors as Connectors,
        Evaluation as Evaluation,
        Faults as Faults,
        Model as Model,
        MultiAgent as MultiAgent,
        ReplaySettings as ReplaySettings,
        Runners as Runners,
        Stop as Stop,
        load_config as load_config,
    )
    from asyncrl.envs.async_env import AsyncEnv as AsyncEnv
    from asyncrl.envs.context import EnvContext as EnvContext
    from asyncrl.envs.fault_injection import (
        Fault as Fault,
        InjectedFault as InjectedFault,
        inject_faults as inject_faults,
    )
    from asyncrl.episodes.buffer import EpisodesBuffer as EpisodesBuffer
    from asyncrl.episodes.episode import End as End, Episode as Episode
    from asyncrl.episodes.recording import read_episodes as read_episodes, write_episodes as write_episodes
    from asyncrl.errors import (
        AsyncRLError as AsyncRLError,
        ConfigError as ConfigError,
        EnvError as EnvError,
        FormatError as FormatError,
        RunnerLost as RunnerLost,
        TrainingError as TrainingError,
    )
    from asyncrl.events import EvaluationResult as EvaluationResult, Summary as Summary
    from asyncrl.policies.connectors import Connector as Connector
    from asyncrl.policies.export import export_policy as export_policy
    from asyncrl.policies.policy import Policy as Policy
    from asyncrl.policies.team import Team as Team
    from asyncrl.runners.runner import Runner as Runner
    from asyncrl.runs.checkpoints.conversion import load_policy as load_policy
    from asyncrl.trainer import (
        Trainer as Trainer,
        evaluate as evaluate,
        open_runner as open_runner,
        open_trainer as open_trainer,
        run as run,
        train as train,
    )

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
    "runs.checkpoints.conversion": "load_policy",
    "trainer": "Trainer evaluate open_runner open_trainer run train",
}
__all__ = [name for names in _HOMES.values() for name in names.split()]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"asyncrl.{module}"), name)
    raise AttributeError(f"module 'asyncrl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
