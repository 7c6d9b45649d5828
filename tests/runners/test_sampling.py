import random

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import asyncrl
from tests import toys
from tests.conftest import small

pytestmark = pytest.mark.anyio
INLINE = {"env_mode": "inline"}
MODES = {"process": toys.Ledger, "inline": toys.Ledger, "task": toys.faulty_async}


async def sample(config, **amount):
    async with asyncrl.open_runner(config) as runner:
        return await runner.sample(**amount)


def assert_consecutive(episode):
    """Its observations spell out one slot, one restart, one episode, and each t in turn."""
    observations = episode.observations
    assert len(observations) == len(episode.actions) + 1 == len(episode.rewards) + 1
    assert (observations[:, :3] == observations[0, :3]).all()
    assert observations[:, 3].tolist() == list(range(episode.start, episode.start + len(observations)))
    assert (episode.rewards == 1).all()


def assert_in_ledger(episodes, ledger):
    truth = {tuple(entry["at"]): entry["action"] for entry in toys.read_ledger(ledger, "step")}
    for episode in episodes:
        assert_consecutive(episode)
        for observation, action in zip(episode.observations, episode.actions, strict=False):
            assert truth.pop(tuple(observation)) == action[0]
    return truth


@pytest.mark.parametrize("mode", MODES)
async def test_episodes_are_what_the_env_did(mode, ledger):
    config = small(MODES[mode], env_config={"ledger": ledger}, runners={"env_mode": mode})
    episodes = await sample(config, num_episodes=21)
    assert [(len(episode), episode.end) for episode in episodes] == [(3, "terminated")] * 21
    assert len({episode.id for episode in episodes}) == len(toys.read_ledger(ledger, "reset")) == 21
    assert not assert_in_ledger(episodes, ledger)


@pytest.mark.parametrize("mode", AutoresetMode)
async def test_no_autoreset_mode_stores_a_filler_step(mode):
    config = small(toys.vector, env_config={"mode": mode}, runners={"num_envs": 6})
    async with asyncrl.open_runner(config) as runner:
        parts = [*await runner.sample(num_steps=50), *await runner.sample(num_steps=101)]
        episodes = await runner.sample(num_episodes=14)
    assert (sum(map(len, parts)), len(episodes)) == (151, 14)
    assert {episode.env_index for episode in parts} == set(range(6))
    for episode in parts + episodes:
        assert_consecutive(episode)
        assert (episode.end == "terminated") == (episode.start + len(episode) == 3 + episode.env_index % 3)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("lag", [0, 1])
async def test_a_vector_env_trains_and_evaluates(mode, lag):
    settings = {"algorithm": {"max_policy_lag": lag}, "evaluation": {"interval_steps": 128, "duration": 6}}
    config = small(toys.vector, env_config={"mode": mode}, runners={"num_envs": 3}, **settings)
    summary = await asyncrl.train(config)
    assert (summary.env_steps, summary.env_restarts, summary.eval_return) == (256, 0, 4)


async def test_open_episodes_go_on_from_call_to_call():
    async with asyncrl.open_runner(small(toys.Ledger, env_config={"length": 7})) as runner:
        calls = [await runner.sample(num_steps=count) for count in (1, 10, 33, 5)]
        whole = await runner.sample(num_episodes=2)
    assert [sum(map(len, parts)) for parts in calls] == [1, 10, 33, 5]
    assert [(episode.start, len(episode)) for episode in whole] == [(0, 7)] * 2
    reached = {}
    for part in (part for parts in calls for part in parts):
        assert_consecutive(part)
        assert part.start == reached.get(part.id, 0)
        reached[part.id] = part.start + len(part)
        assert (part.end is None) == (reached[part.id] < 7)


@pytest.mark.parametrize(("flags", "end"), [("both", "terminated"), ("truncated", "truncated")])
async def test_termination_wins_over_truncation(flags, end):
    config = small(toys.Ledger, env_config={"ends": flags}, runners=INLINE)
    assert [episode.end for episode in await sample(config, num_episodes=1)] == [end]


async def test_every_slot_restart_and_run_seed_has_its_own_streams():
    class RandomStart(toys.Constant):
        observation_space = toys.spaces.Box(0, 1, (3,), np.float64)

        def reset(self, *, seed=None, options=None):
            return np.array([np.random.default_rng(seed).random(), np.random.random(), random.random()]), {}

        def step(self, action):
            raise RuntimeError

    starts = []
    for seed in (0, 1):
        config = small(RandomStart, seed=seed, runners={"envs_per_host": 1})
        starts += [episode.observations[0] for episode in await sample(config, num_episodes=8)]
    assert len(np.unique(starts)) == 2 * 8 * 3


async def test_atari_is_preprocessed_and_its_rewards_are_not_clipped():
    episodes = await sample(small("ALE/SpaceInvaders-v5", runners={"num_envs": 1}), num_steps=300)
    assert (episodes[0].observations.shape[1:], episodes[0].observations.dtype) == ((4, 84, 84), np.uint8)
    assert max(episode.rewards.max() for episode in episodes) >= 5
