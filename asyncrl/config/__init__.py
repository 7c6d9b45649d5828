"""Settings: the same frozen Structs in TOML, flags and Python."""

from asyncrl.config.algorithms import BC, DQN, IMPALA, PPO, SAC, AlgorithmSettings, ReplaySettings
from asyncrl.config.schema import (
    Checkpoint,
    Config,
    Connectors,
    Evaluation,
    Faults,
    Model,
    MultiAgent,
    Runners,
    Stop,
)
from asyncrl.config.serialization import dump_config, load_config

__all__ = [
    "BC",
    "DQN",
    "IMPALA",
    "PPO",
    "SAC",
    "AlgorithmSettings",
    "Checkpoint",
    "Config",
    "Connectors",
    "Evaluation",
    "Faults",
    "Model",
    "MultiAgent",
    "ReplaySettings",
    "Runners",
    "Stop",
    "dump_config",
    "load_config",
]
