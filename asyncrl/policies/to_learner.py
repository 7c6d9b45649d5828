"""The connectors from episodes to learner, which change the rewards that are trained on."""

import math
from typing import Any

from msgspec.structs import replace
from torch import nn

from asyncrl.compute.tensors import Tensors, to_tensors
from asyncrl.config import Config
from asyncrl.config.imports import build
from asyncrl.episodes.chunks import Chunks, take
from asyncrl.errors import ConfigError
from asyncrl.policies.connectors import REWARD, Connector


class ClipRewards(Connector):
    def __init__(self, limit: float = 1.0) -> None:
        super().__init__()
        self._limit = _positive("clip_rewards has limit", limit)

    def forward(self, columns: Tensors) -> Tensors:
        return {REWARD: columns[REWARD].clamp(-self._limit, self._limit)}


class ScaleRewards(Connector):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self._factor = _positive("scale_rewards has factor", factor)

    def forward(self, columns: Tensors) -> Tensors:
        return {REWARD: columns[REWARD] * self._factor}


BUILT_IN = {"clip_rewards": ClipRewards, "scale_rewards": ScaleRewards}


class ToLearner(nn.ModuleList):
    """Its columns have a row for each step: the reward, the action, and the observations before and after."""

    def __init__(self, config: Config) -> None:
        parts = [*config.connectors.to_learner, *["clip_rewards"] * bool(config.algorithm.clip_rewards)]
        super().__init__(
            build("connectors.to_learner", part, Connector, BUILT_IN).own_copy() for part in parts
        )

    def transform(self, chunks: Chunks) -> Chunks:
        connectors: list[Any] = list(self)
        if not connectors:
            return chunks
        columns = {REWARD: chunks.rewards, "terminated": chunks.is_terminal, **chunks.actions}
        if any(
            type(connector) not in BUILT_IN.values() for connector in connectors
        ):  # pixels are expensive to copy
            rows = chunks.step_rows
            columns |= take(chunks.observations, rows)
            columns |= {
                f"next {name}": column for name, column in take(chunks.observations, rows + 1).items()
            }
        tensors = to_tensors(columns)
        for connector in connectors:
            connector.learn(tensors)
            tensors |= connector(tensors)
            if (shape := tuple(tensors[REWARD].shape)) != (chunks.steps,):
                name = type(connector).__name__
                raise ConfigError(
                    f"connectors.to_learner: {name} gave {chunks.steps} steps a reward of shape {shape}"
                )
        return replace(chunks, rewards=tensors[REWARD].detach().double().numpy())


def _positive(what: str, value: float) -> float:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ConfigError(f"{what} = {value!r}: expected a number above 0")
    return value
