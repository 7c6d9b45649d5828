"""Tic-tac-toe by self-play, and then games against a random player on either side."""

from collections import Counter

import pettingzoo

import asyncrl

GAME = "classic/tictactoe-v3"
OUTCOMES = {1: "won", 0: "drawn", -1: "lost"}


def play(team, side, games=500):
    env, outcomes = pettingzoo.make("aec", GAME), Counter()
    for game in range(games):
        env.reset(seed=game)
        for agent in env.agent_iter():
            observation, reward, terminated, truncated, _ = env.last()
            if terminated or truncated:
                outcomes[OUTCOMES[reward]] += agent == side
                env.step(None)
            elif agent == side:
                env.step(team.act(observation, agent=agent))
            else:
                env.step(env.action_space(agent).sample(observation["action_mask"]))
    return outcomes


if __name__ == "__main__":
    summary = asyncrl.run(asyncrl.Config(env=GAME, multi_agent={"self_play": True}))
    for side in ("player_1", "player_2"):
        print(side, dict(play(asyncrl.load_policy(summary.run_dir), side)))
