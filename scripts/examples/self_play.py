"""Tic-tac-toe by self-play, and then games against a random player from either seat."""

from collections import Counter

import pettingzoo

import asyncrl

GAME = "classic/tictactoe-v3"
OUTCOMES = {1: "won", 0: "drawn", -1: "lost"}


def play(team, seat, games=500):
    env, outcomes = pettingzoo.make("aec", GAME), Counter()
    for game in range(games):
        env.reset(seed=game)
        for agent in env.agent_iter():
            observation, reward, terminated, truncated, _ = env.last()
            if terminated or truncated:
                outcomes[OUTCOMES[reward]] += agent == seat
                env.step(None)
            elif agent == seat:
                env.step(team.act(observation, agent=agent))
            else:
                env.step(env.action_space(agent).sample(observation["action_mask"]))
    return outcomes


if __name__ == "__main__":
    summary = asyncrl.run(asyncrl.Config(env=GAME, multi_agent={"self_play": True}))
    for seat in ("player_1", "player_2"):
        print(seat, dict(play(asyncrl.load_policy(summary.run_dir), seat)))
