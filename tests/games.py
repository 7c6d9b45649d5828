"""Multi-agent envs with known answers. Hosts import this module, so it stays free of torch."""

import asyncio

import numpy as np
from gymnasium import spaces

import asyncrl


class Relay:
    """A parallel env. `a` plays all 6 steps, `b` leaves after 2 and returns for the last 2, `c` joins at 3.

    `ghost` is paid and never acts. Each observes (agent, slot, t), and is paid its action plus 10 times t.
    """

    possible_agents = ("a", "b", "c", "ghost")

    def __init__(self, context):
        self.slot = context.env_index

    def observation_space(self, agent):
        return WIDE if agent == "c" else NARROW

    def action_space(self, agent):
        return CHOICE

    def present(self):
        return ["a", *["b"] * (not 2 <= self.t < 4), *["c"] * (self.t >= 3)]

    def observe(self, agents):
        rows = {agent: [self.possible_agents.index(agent), self.slot, self.t, 0] for agent in agents}
        return {agent: np.float32(row[: 3 + (agent == "c")]) for agent, row in rows.items()}

    def reset(self, seed=None, options=None):
        self.t = 0
        self.agents = self.present()
        return self.observe(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert sorted(actions) == self.agents
        self.t += 1
        seen = sorted({*self.agents, *self.present()})
        terminated = {agent: agent not in self.present() for agent in seen}
        truncated = dict.fromkeys(seen, self.t == 6)
        rewards = {agent: int(action) + 10 * self.t for agent, action in actions.items()} | {"ghost": 0.5}
        self.agents = [agent for agent in seen if not (terminated[agent] or truncated[agent])]
        return self.observe(seen), rewards, terminated, truncated, {agent: {} for agent in seen}

    def close(self):
        pass


NARROW, WIDE = (spaces.Box(0, np.inf, (size,), np.float32) for size in (3, 4))
CHOICE = spaces.Discrete(2, start=1)


class AsyncRelay(Relay):
    async def reset(self, seed=None, options=None):
        return super().reset()

    async def step(self, actions):
        await asyncio.sleep(0)
        return super().step(actions)

    async def close(self):
        pass


def relay(context):
    faults = (asyncrl.Fault(**fault) for fault in context.get("faults", ()))
    return asyncrl.inject_faults(Relay(context), *faults, context=context)


def async_relay(context):
    faults = (asyncrl.Fault(**fault) for fault in context.get("faults", ()))
    return asyncrl.inject_faults(AsyncRelay(context), *faults, context=context)


def tictactoe(context):
    import pettingzoo

    faults = (asyncrl.Fault(**fault) for fault in context.get("faults", ()))
    return asyncrl.inject_faults(pettingzoo.make("aec", "classic/tictactoe-v3"), *faults, context=context)


class Abrupt:
    """In turns. After a move each, `opponent` has won, and both are gone with no turn to hear of it."""

    possible_agents = np.array(["player", "opponent"])

    def observation_space(self, agent):
        return NARROW

    def action_space(self, agent):
        return CHOICE

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = ["player", "opponent"], "player"

    def last(self):
        return np.zeros(3), 0, False, False, {}

    def step(self, action):
        if self.agent_selection == "opponent":
            self._cumulative_rewards = {"player": -1, "opponent": 5}
            self.terminations, self.agents = dict.fromkeys(self.agents, True), []
        self.agent_selection = "opponent"
