"""Settings: the same frozen Structs in TOML, flags and Python."""

from asyncrl.config.algorithms import (
    BC as BC,
    DQN as DQN,
    IMPALA as IMPALA,
    PPO as PPO,
    SAC as SAC,
    AlgorithmSettings as AlgorithmSettings,
    ReplaySettings as ReplaySettings,
)
from asyncrl.config.schema import (
    Checkpoint as Checkpoint,
    Config as Config,
    Connectors as Connectors,
    Evaluation as Evaluation,
    Faults as Faults,
    Model as Model,
    MultiAgent as MultiAgent,
    Runners as Runners,
    Stop as Stop,
)
from asyncrl.config.serialization import dump_config as dump_config, load_config as load_config
