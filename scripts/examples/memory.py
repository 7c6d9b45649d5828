"""CartPole without its velocities, which takes memory: an LSTM, or a stack of observations."""

import gymnasium
import numpy as np

import asyncrl


def positions_only():
    space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), lambda x: x[::2], space)


if __name__ == "__main__":
    for memory in ({"model": {"memory": "lstm"}}, {"connectors": {"env_to_policy": ["frame_stack"]}}):
        summary = asyncrl.run(asyncrl.Config(env=positions_only, stop={"episode_return": 350}, **memory))
        print(memory, summary.episode_return, "after", summary.env_steps, "steps")
