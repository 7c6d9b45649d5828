"""Two agents, each with a pole and a policy of its own. The episode goes on until both have ended."""

import gymnasium
from pettingzoo import ParallelEnv

import asyncrl


class TwoCartPoles(ParallelEnv):
    def __init__(self):
        self.possible_agents = ["left", "right"]
        self.poles = {agent: gymnasium.make("CartPole-v1") for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.poles[agent].observation_space

    def action_space(self, agent):
        return self.poles[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents.copy()
        starts = [self.poles[agent].reset(seed=seed and seed + i) for i, agent in enumerate(self.agents)]
        return tuple(dict(zip(self.agents, column, strict=True)) for column in zip(*starts, strict=True))

    def step(self, actions):
        steps = [self.poles[agent].step(action) for agent, action in actions.items()]
        results = [dict(zip(actions, column, strict=True)) for column in zip(*steps, strict=True)]
        self.agents = [agent for agent in actions if not (results[2][agent] or results[3][agent])]
        return tuple(results)


def flaky(context):
    faults = asyncrl.Fault(probability=0.0025), asyncrl.Fault(phase="reset", probability=0.01)
    return asyncrl.inject_faults(TwoCartPoles(), *faults, context=context)


if __name__ == "__main__":
    config = asyncrl.Config(
        env=TwoCartPoles, multi_agent={"policy_mapping": "per_agent"}, stop={"episode_return": 900}
    )
    summary = asyncrl.run(config)
    print(
        summary.episode_return,
        "after",
        summary.env_steps,
        "steps, by",
        list(asyncrl.load_policy(summary.run_dir)),
    )
