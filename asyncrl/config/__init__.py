"""Settings: the same frozen Structs in TOML, flags and Python."""

from asyncrl.config.files import dump_config, load_config
from asyncrl.config.schema import PPO, Checkpoint, Config, Evaluation, Faults, Model, Runners, Schedule, Stop

__all__ = [
    "PPO",
    "Checkpoint",
    "Config",
    "Evaluation",
    "Faults",
    "Model",
    "Runners",
    "Schedule",
    "Stop",
    "dump_config",
    "load_config",
]
