from pathlib import Path

import numpy as np
import pettingzoo
import pytest
from msgspec.structs import replace

import asyncrl
from asyncrl.learner import with_snapshot
from asyncrl.policies.weights import PolicySpec, PolicyWeights
from asyncrl.runs.checkpoints.files import Checkpoints
from tests import games
from tests.conftest import cli, logged, small
from tests.runners.test_sampling import INLINE, sample

pytestmark = pytest.mark.anyio
MODES = {"process": games.relay, "inline": games.relay, "task": games.async_relay}


def assert_true_to_relay(trajectory):
    who, slot, t = trajectory.observations[:, :3].T
    assert set(who) == {games.Relay.possible_agents.index(trajectory.agent)}
    assert set(slot) == {trajectory.env_index}
    assert (np.diff(t) == 1).all()
    assert trajectory.rewards.tolist() == (trajectory.actions + 10 * t[1:]).tolist()


@pytest.mark.parametrize("mode", MODES)
async def test_an_agent_has_one_trajectory_each_time_that_it_joins(mode):
    episodes = await sample(small(MODES[mode], runners={"env_mode": mode}), num_episodes=7)
    assert [(len(episode), episode.end) for episode in episodes] == [(6, "truncated")] * 7
    for episode in episodes:
        found = sorted((t.agent, t.observations[0, 2], len(t), t.end) for t in episode.trajectories)
        assert [row[:3] for row in found] == [("a", 0, 6), ("b", 0, 2), ("b", 4, 2), ("c", 3, 3)]
        assert [row[3] for row in found] == ["truncated", "terminated", "truncated", "truncated"]
        assert {t.agent: t.policy for t in episode.trajectories} == {"a": "a", "b": "a", "c": "c"}
        assert episode.rewards.sum() == sum(t.rewards.sum() for t in episode.trajectories) + 6 * 0.5
        for trajectory in episode.trajectories:
            assert_true_to_relay(trajectory)


async def test_agents_come_and_go_on_chunk_boundaries_and_leave_no_bookkeeping():
    async with asyncrl.open_runner(small(games.relay, runners={"num_envs": 1, **INLINE})) as runner:
        parts = [part for _ in range(6 * 20) for part in await runner.sample(num_steps=1)]
        collector = runner._runner.collector
        assert not collector._games
        assert all(group.is_empty for group in collector._groups.values())
    lengths = {}
    for trajectory in (trajectory for part in parts for trajectory in part.trajectories):
        assert_true_to_relay(trajectory)
        assert trajectory.start == lengths.get((trajectory.policy, trajectory.id), 0)
        lengths[trajectory.policy, trajectory.id] = trajectory.start + len(trajectory)
    assert sorted(lengths.values()) == sorted([6, 2, 2, 3] * 20)


async def test_in_turns_the_losers_last_move_is_terminal_and_costs_one():
    episodes = await sample(small("classic/tictactoe-v3", runners=INLINE), num_episodes=30)
    outcomes = set()
    for episode in episodes:
        first, second = sorted(episode.trajectories, key=lambda trajectory: trajectory.agent)
        env = pettingzoo.make("aec", "classic/tictactoe-v3")
        env.reset()
        for move in range(len(episode)):
            action = (first, second)[move % 2].actions[move // 2]
            assert env.last()[0]["action_mask"][action]
            env.step(action)
        for trajectory in (first, second):
            assert trajectory.rewards[-1] == env.rewards[trajectory.agent]
            assert not trajectory.rewards[:-1].any()
            assert trajectory.end == "terminated"
        outcomes.add(second.rewards[-1])
    assert outcomes >= {-1, 1}


@pytest.mark.parametrize("env", [games.relay, games.async_relay, games.tictactoe])
async def test_faults_end_only_the_game(env, batches):
    kinds = ["crash", "nan", "segfault"] if env is games.relay else ["crash", "nan"]
    faults = [{"kind": k, "phase": phase, "probability": 0.03} for k in kinds for phase in ("step", "reset")]
    evaluation = {"interval_steps": 10**6, "duration": 3}
    config = small(env, env_config={"faults": faults}, evaluation=evaluation, stop={"env_steps": 384})
    summary = await asyncrl.train(config)
    assert (summary.env_steps, summary.env_restarts > 0, summary.eval_return is None) == (384, True, False)
    assert {"exception", "bad_data"} <= {fault["kind"] for fault in logged("env_fault")}
    assert any(isinstance(action, dict) for fault in logged("env_fault") for action in fault["last_actions"])
    for batch in batches:
        assert np.isfinite(batch.rewards).all()
        if env is not games.tictactoe:
            t = batch.observations["observation"][:, 2]
            assert (t[batch.step_rows + 1] == t[batch.step_rows] + 1).all()


@pytest.mark.parametrize("treatment", ["drop", "terminate"])
async def test_the_other_treatments_of_an_interrupted_game(treatment):
    faults = {"interrupted_episodes": treatment, "penalty": -7}
    env_config = {"faults": [{"at_call": 2, "lives": 1}]}
    config = small(games.relay, runners={"num_envs": 1, **INLINE}, env_config=env_config, faults=faults)
    [episode] = await sample(config, num_episodes=1)
    expected = [([], "crashed")] * 2 if treatment == "drop" else [([-7], "terminated")] * 2
    assert [(t.rewards[1:].tolist(), t.end) for t in episode.trajectories] == expected


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
async def test_separate_and_frozen_policies_train_resume_load_and_export(algorithm):
    def config(**overrides):
        warmup = {"warmup_steps": 0} if algorithm == "dqn" else {}
        settings = {"name": algorithm, "batch_steps": 64, **warmup}
        return asyncrl.Config(
            env=games.relay, algorithm=settings, runners={"num_envs": 4, **INLINE}, device="cpu", **overrides
        )

    await asyncrl.train(config(run_dir="donor", stop={"env_steps": 64}))
    multi_agent = {"policy_mapping": {"a": "lead", "c": "c", "*": "rest"}, "frozen": {"c": "donor"}}
    teams = []
    for steps in (128, 256):
        await asyncrl.train(config(run_dir="run", multi_agent=multi_agent, stop={"env_steps": steps}))
        teams.append({name: policy.snapshot().state for name, policy in asyncrl.load_policy("run").items()})
    key = "network.actor.output.weight"
    unchanged = {name: (teams[0][name][key] == state[key]).all() for name, state in teams[1].items()}
    assert unchanged == {"lead": False, "rest": False, "c": True}
    assert (teams[1]["c"][key] == asyncrl.load_policy("donor")["c"].snapshot().state[key]).all()
    for metrics in (logged("progress")[-1]["metrics"], logged("evaluation")[-1]["metrics"]):
        assert 216 <= metrics["return/lead"] <= 222
    team = asyncrl.load_policy("run")
    assert team.act(np.zeros(4), agent="c") in (1, 2)
    with pytest.raises(ValueError, match="agent"):
        team.act(np.zeros(4))
    if algorithm == "ppo":
        assert "lead, rest, c" in cli("export", "run").stderr
        assert cli("export", "run", "--policy", "lead").stdout == "run/lead.pt2\n"


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        (games.relay, {"multi_agent": {"policy_mapping": {"*": "all"}}}, "differing spaces"),
        (games.relay, {"multi_agent": {"policy_mapping": {"a": "only"}}}, "for the agent 'b'"),
        (games.relay, {"multi_agent": {"policy_mapping": {"A": "one", "*": "rest"}}}, "names 'A'"),
        (games.relay, {"multi_agent": {"frozen": {"nobody": "random"}}}, "nobody"),
        (games.relay, {"evaluation": {"opponent": "nowhere"}}, "evaluation.opponent"),
        ("CartPole-v1", {"multi_agent": {"self_play": True}}, "PettingZoo"),
    ],
)
async def test_settings_that_do_not_fit_the_agents_are_refused(env, settings, words):
    with pytest.raises(asyncrl.ConfigError, match=words):
        await asyncrl.train(small(env, runners=INLINE, **settings))


async def test_a_mapping_function_holds_for_each_episode():
    def mapping(agent, episode_id):
        return agent if agent == "c" else ("even", "odd")[episode_id % 2]

    config = small(games.relay, runners=INLINE, multi_agent={"policy_mapping": mapping})
    for episode in await sample(config, num_episodes=6):
        assert {t.policy for t in episode.trajectories} == {"c", mapping("a", episode.id)}
    await asyncrl.train(config)
    assert sorted(asyncrl.load_policy("run")) == ["c", "even", "odd"]


async def test_self_play_learns_from_one_side_against_a_bounded_pool_that_survives_resume(batches):
    settings = {"multi_agent": {"self_play": True, "pool_size": 3, "snapshot_batches": 1}, "runners": INLINE}
    settings["evaluation"] = {"interval_steps": 10**6}
    pools = []
    for steps in (320, 384):
        await asyncrl.train(small("classic/tictactoe-v3", stop={"env_steps": steps}, **settings))
        stored = Checkpoints(Path("run")).latest(pytest.fail).policies
        pools.append({name: bytes(p.state["network.actor.output.weight"].data) for name, p in stored.items()})
    assert [len(pool) for pool in pools] == [4, 4]
    assert {"player@0", "player@6"} < pools[1].keys()
    assert all(pools[0][name] == pools[1][name] for name in pools[0].keys() & pools[1].keys() - {"player"})
    assert 0.35 < sum(batch.steps for batch in batches) / 384 < 0.65
    result = logged("evaluation")[-1]
    won, lost = result["metrics"]["games/won"], result["metrics"]["games/lost"]
    assert result["return_mean"] == pytest.approx(won - lost)

    config = small("classic/tictactoe-v3", runners=INLINE, evaluation={"opponent": "run"})
    mirror = await asyncrl.evaluate(config, asyncrl.load_policy("run"))
    assert (mirror.status, "games/opponents_return" in mirror.metrics) == ("complete", True)


def test_the_pool_stays_spread_over_the_run():
    policies = PolicyWeights(0, {"p": object()}, PolicySpec())
    for version in range(100):
        policies = with_snapshot(replace(policies, version=version), ["p"], 5)
    versions = policies.snapshots
    assert (len(versions), versions[0], versions[-1], max(np.diff(versions)) < 50) == (5, 0, 99, True)


@pytest.mark.parametrize(
    "name",
    [
        "env_v0:env",
        "parallel_v0:parallel_env",
        "env_cust_agentid_v0:env",
        "env_action_mask_info_v0:env",
        "env_action_mask_obs_v0:env",
    ],
)
async def test_pettingzoos_generated_agents_train(name):
    env = f"pettingzoo.test.example_envs.generated_agents_{name}"
    config = small(env, runners={"num_envs": 2, **INLINE}, stop={"env_steps": 192})
    assert (await asyncrl.train(config)).updates == 3
    # The one that puts masks in its observations samples them at random, and so some allow nothing.
    assert all("mask_obs" in name and "is empty" in fault["message"] for fault in logged("env_fault"))
    assert not logged("runner_restart")
    assert len(asyncrl.load_policy("run")) > 1


def test_check_plays_a_multi_agent_env():
    result = cli("check", "classic/tictactoe-v3")
    assert (result.returncode, "player_2" in result.stdout, "masked" in result.stdout) == (0, True, True)


async def test_agents_that_vanish_in_turns_keep_their_rewards_whatever_their_names():
    settings = {"multi_agent": {"policy_mapping": str}, "evaluation": {"opponent": "random"}}
    config = small(games.Abrupt, runners=INLINE, model={"memory": "lstm"}, **settings)
    [episode] = await sample(config, num_episodes=1)
    found = [(t.policy, t.rewards.tolist(), t.end) for t in episode.trajectories]
    assert found == [("player", [-1], "terminated"), ("opponent", [5], "terminated")]
    await asyncrl.train(config)
    result = await asyncrl.evaluate(config, asyncrl.load_policy("run"))
    won, lost = result.metrics["games/won"], result.metrics["games/lost"]
    assert (won * lost > 0, won + lost, result.return_mean) == (True, 1, pytest.approx(5 * won - lost))


async def test_a_random_agent_is_not_given_anothers_policy():
    multi_agent = {"policy_mapping": "per_agent", "frozen": {"opponent": "random"}}
    await asyncrl.train(small(games.Abrupt, runners=INLINE, multi_agent=multi_agent))
    with pytest.raises(ValueError, match="no policy"):
        asyncrl.load_policy("run").act(np.zeros(3), agent="opponent")
