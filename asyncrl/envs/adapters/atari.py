"""Atari games with the standard preprocessing, through ALE's vector env."""

from typing import Any

import numpy as np
from ale_py.vector_env import AtariVectorEnv

from asyncrl.errors import ConfigError

# One game in each env keeps faults and seeds apart. Rewards are clipped for the learner alone, so that
# returns are the game's own score.
STANDARD: dict[str, Any] = {"num_envs": 1, "num_threads": 1, "reward_clipping": False, "frameskip": 4}


class Atari(AtariVectorEnv):
    """ALE's vector env cannot render, so `render` shows the newest frame that the policy sees."""

    def __init__(self, render_mode: str | None = None, **options: Any) -> None:
        if render_mode not in (None, "rgb_array"):
            raise ConfigError("an Atari game cannot be shown in a window: record it with --video")
        super().__init__(**options)
        stack_shape: Any = self.single_observation_space.shape
        self._frames = np.zeros((self.num_envs, *stack_shape), np.uint8)

    def step(self, actions: Any) -> Any:
        result = super().step(actions)
        self._frames = result[0]
        return result

    def render(self) -> Any:
        return tuple(stack[-1] for stack in self._frames)
