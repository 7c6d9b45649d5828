import time
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.utils._pytree import tree_map

import asyncrl
from asyncrl.envs.spaces import describe
from asyncrl.policies.weights import PolicySpec
from asyncrl.runs.checkpoints.files import Checkpoints
from asyncrl.runs.checkpoints.replay_file import ReplayFile
from tests import toys
from tests.conftest import FOREVER, cli, logged, next_event

INLINE = {"env_mode": "inline", "num_envs": 4}


def config(env, algorithm, env_steps, **overrides):
    usual = {
        "run_dir": "run",
        "device": "cpu",
        "runners": INLINE,
        "model": {"hidden": [32]},
        "tensorboard": False,
    }
    usual |= {"evaluation": {"interval_steps": 10**6, "duration": 4}, "stop": {"env_steps": env_steps}}
    return asyncrl.Config(env=env, algorithm=algorithm, **usual | overrides)


class Aim(toys.Constant):
    """Pays for an action near the observation, which is far from 0."""

    observation_space = spaces.Box(1e6 + 3, 1e6 + 7, (1,), np.float64)
    action_space = spaces.Box(2, 8, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        self.target = np.random.default_rng(seed).uniform(3, 7, 1)
        return 1e6 + self.target, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return 1e6 + self.target, -abs(action - self.target).item(), True, False, {}


@pytest.mark.parametrize("settings", [{}, {"priority_exponent": 0.6, "n_step": 1}])
@pytest.mark.parametrize("where", ["observation", "info"])
def test_dqn_learns_and_never_takes_a_masked_action(where, settings):
    algorithm = {
        "name": "dqn",
        "batch_steps": 256,
        "warmup_steps": 256,
        "learning_rate": 0.01,
        "batch_size": 32,
        **settings,
    }
    summary = asyncrl.run(
        config(toys.Masked, algorithm, 2048, env_config={"where": where}, deterministic=True)
    )
    assert (summary.eval_return, summary.env_restarts, summary.updates) == (4, 0, (2048 - 256) / 4)


class Trap(toys.Constant):
    """Action 1 pays 5, and is allowed only at an episode's first step."""

    def reset(self, *, seed=None, options=None):
        return super().reset()[0], {"action_mask": [1, 1]}

    def step(self, action):
        observation, _, terminated, truncated, _ = super().step(action)
        return observation, 5.0 * action, terminated, truncated, {"action_mask": [1, 0]}


@pytest.mark.parametrize(
    ("env", "env_config", "values"),
    [
        (toys.Constant, {}, [2, 2]),
        (toys.Constant, {"length": 1, "terminates": True}, [1, 1]),
        (Trap, {}, [0, 5]),
    ],
)
def test_q_values_bootstrap_through_truncation_and_only_from_allowed_actions(env, env_config, values):
    algorithm = {"name": "dqn", "gamma": 0.5, "warmup_steps": 64, "batch_steps": 64, "learning_rate": 0.02}
    algorithm |= {"target_interval": 16, "epsilon": 1.0, "batch_size": 32}
    asyncrl.run(
        config(
            env, algorithm, 1600, env_config=env_config, model={"hidden": [], "normalize_observations": False}
        )
    )
    q = asyncrl.load_policy("run").network({"observation": torch.ones(1, 1)})
    unit = logged("progress")[-1]["metrics"]["reward_scale"]
    assert (q[0] * unit).tolist() == pytest.approx(values, abs=0.1)


def test_sac_learns():
    algorithm = {"name": "sac", "warmup_steps": 256, "learning_rate": 0.01, "batch_size": 64}
    assert asyncrl.run(config(Aim, algorithm, 832, deterministic=True)).eval_return > -0.3
    assert logged("progress")[-1]["metrics"]["entropy"] < 0


def test_squashed_log_probabilities_agree_with_torchs():
    policy = asyncrl.Policy(
        describe(spaces.Box(0, 1, (1,)), spaces.Box(-1, 1, (3,))), PolicySpec(head="squashed"), 0
    )
    outputs, noise = torch.linspace(-1, 1, 24).reshape(4, 6), torch.linspace(-2, 1, 12).reshape(4, 3)
    samples, log_probs = policy.distribution.rsample(outputs, noise)
    normal = torch.distributions.Normal(outputs[:, :3], outputs[:, 3:].exp())
    reference = torch.distributions.TransformedDistribution(normal, torch.distributions.TanhTransform())
    for ours in (log_probs, policy.distribution.log_prob(outputs, {"action": samples})):
        torch.testing.assert_close(ours, reference.log_prob(samples).sum(1), atol=1e-2, rtol=0)


@pytest.mark.parametrize(
    ("name", "space", "advice"),
    [
        ("dqn", spaces.Box(-1, 1, (2,)), "sac, ppo or impala"),
        ("dqn", spaces.MultiDiscrete([2, 2]), "to ppo or impala"),
        ("sac", spaces.Discrete(2), "dqn, ppo or impala"),
        ("sac", spaces.Box(-np.inf, np.inf, (2,)), "unbounded Box"),
    ],
)
def test_an_unsupported_pairing_is_refused_at_the_start(name, space, advice):
    with pytest.raises(asyncrl.ConfigError, match=advice):
        asyncrl.run(config(lambda: toys.Sampled(spaces.Discrete(2), space), name, 100))
    assert not Path("run").exists()


@pytest.mark.parametrize("name", ["dqn", "sac", "impala"])
def test_each_survives_faults_and_resumes_with_its_replay_and_schedules(name):
    def flaky(context):
        env = toys.Sampled(
            spaces.Box(0, 1, (2,)), spaces.Box(0, 1, (1,)) if name == "sac" else spaces.Discrete(2)
        )
        return asyncrl.inject_faults(
            env, asyncrl.Fault("nan", probability=0.02), asyncrl.Fault(probability=0.02), context=context
        )

    algorithm = {"name": name, "batch_steps": 64, "learning_rate": [[0, 0.01], [1000, 0]]}
    algorithm |= {} if name == "impala" else {"warmup_steps": 100, "updates_per_step": 0.3, "batch_size": 8}
    states = []
    for steps in (192, 192, 320):
        summary = asyncrl.run(config(flaky, algorithm, steps))
        [policy] = Checkpoints(Path("run")).latest(pytest.fail).policies.values()
        states.append({key: bytes(array.data) for key, array in (policy.state | policy.algorithm).items()})
    assert states[0] == states[1] != states[2]
    assert (summary.updates, summary.env_restarts > 0) == (5 if name == "impala" else 66, True)
    metrics = logged("progress")[-1]["metrics"]
    assert metrics["learning_rate"] == pytest.approx(0.01 * (1 - 0.256))
    assert metrics.get("buffer_steps", 320) == 320


def test_a_damaged_replay_file_costs_only_the_replay():
    algorithm = {"name": "dqn", "warmup_steps": 0, "batch_steps": 64}
    asyncrl.run(config(toys.Constant, algorithm, 128))
    Path("run/checkpoints/replay.bin").write_bytes(Path("run/checkpoints/replay.bin").read_bytes()[:-9])
    assert asyncrl.run(config(toys.Constant, algorithm, 192)).updates == 48
    assert "replay" in logged("warning")[0]["message"]
    assert "MB" in logged("note")[0]["message"]


@pytest.mark.anyio
@pytest.mark.parametrize("step_s", [0, 0.002])
async def test_updates_keep_to_their_ratio_whichever_side_is_slower(step_s):
    algorithm = {
        "name": "sac",
        "warmup_steps": 0,
        "batch_steps": 16,
        "updates_per_step": 0.5,
        "batch_size": 8,
    }
    settings = config(toys.Ledger, algorithm, 1, env_config={"step_s": step_s}, stop=FOREVER)
    async with asyncrl.open_trainer(settings) as trainer:
        await next_event(trainer, "progress", lambda event: event.updates > 100)
    assert all(0 <= event["env_steps"] / 2 - event["updates"] <= 16 for event in logged("progress"))


def test_a_buffer_that_cannot_fit_is_refused():
    with pytest.raises(asyncrl.ConfigError, match=r"algorithm\.buffer_steps"):
        asyncrl.run(config(toys.Constant, {"name": "dqn", "buffer_steps": 10**12}, 1000))


class Regression(asyncrl.ReplayAlgorithm):
    class Settings(asyncrl.ReplaySettings, frozen=True, kw_only=True):
        aim: float = 0.0

    def step(self, minibatch):
        loss = (self.policy.network(minibatch) - self.settings.aim).square().mean()
        self.optimizer.minimize(loss)
        return {"loss": loss.detach()}


def test_a_users_algorithm_has_settings_of_its_own():
    algorithm = {
        "name": f"{__name__}:Regression",
        "aim": "0.5",
        "warmup_steps": 0,
        "learning_rate": 0.02,
        "batch_size": 8,
    }
    asyncrl.run(config(toys.Ledger, algorithm | {"anneal": True}, 256))
    assert asyncrl.load_policy("run").act([0, 0, 5, 1]) == pytest.approx(1, abs=0.05)
    assert asyncrl.load_config("run/config.toml").algorithm.aim == 0.5
    with pytest.raises(asyncrl.ConfigError, match=r"did you mean algorithm\.aim"):
        config(toys.Ledger, {"name": Regression, "aims": 1}, 1)


def test_cloning_from_a_recording_builds_no_training_env(ledger):
    def env(context):
        toys.Ledger(context)
        return Aim()

    targets = np.linspace(3, 7, 50)
    episodes = [
        asyncrl.Episode(
            id=i, observations=[[1e6 + t]] * 2, actions=[[t]], rewards=[0], end=asyncrl.End.TERMINATED
        )
        for i, t in enumerate(targets)
    ]
    asyncrl.write_episodes("shown.episodes", episodes)
    algorithm = {
        "name": "bc",
        "recording": "shown.episodes",
        "batch_steps": 70,
        "updates_per_step": 1,
        "learning_rate": 0.01,
        "batch_size": 32,
    }
    assert asyncrl.run(config(env, algorithm, 500, env_config={"ledger": ledger})).eval_return > -0.1
    assert {entry["context"]["in_evaluation"] for entry in toys.read_ledger(ledger)} == {True}

    with pytest.raises(asyncrl.ConfigError, match="does not suit the env"):
        asyncrl.run(config("CartPole-v1", algorithm, 500, run_dir="other"))
    Path("shown.episodes").write_bytes(Path("shown.episodes").read_bytes()[:-5])
    with pytest.raises(asyncrl.FormatError, match="allow_torn"):
        asyncrl.run(config(Aim, algorithm, 500, run_dir="other"))
    assert asyncrl.run(config(Aim, algorithm | {"allow_torn": True}, 70, run_dir="other")).updates == 70


def test_training_and_evaluation_are_recorded_and_can_be_cloned_with_masks_and_history(batches):
    asyncrl.run(
        config("tests.toys:Masked", {"batch_steps": 64}, 128, record=True, env_config={"where": "info"})
    )
    recorded = list(asyncrl.read_episodes("run/training.episodes"))
    assert sorted(np.concatenate([e.observations["noise"][:-1, 0] for e in recorded])) == sorted(
        np.concatenate([b.observations["observation['noise']"][b.step_rows, 0] for b in batches])
    )
    assert cli("eval", "run", "--episodes", 7, "--record", "shown.episodes").returncode == 0
    assert [len(episode) for episode in asyncrl.read_episodes("shown.episodes")] == [4] * 7
    del batches[:]
    algorithm, connectors = (
        {"name": "bc", "recording": "shown.episodes", "batch_steps": 50},
        {"env_to_policy": "previous_action"},
    )
    asyncrl.run(
        config(
            toys.Masked, algorithm, 100, run_dir="clone", connectors=connectors, env_config={"where": "info"}
        )
    )
    [batch, _] = batches
    assert batch.masks[batch.step_rows, batch.samples["action"]].all() > batch.masks.all()
    np.testing.assert_array_equal(
        batch.inputs["previous action"][batch.step_rows + 1], batch.actions["action"] - 2
    )


@pytest.mark.parametrize("name", ["dqn", "sac", "impala"])
def test_every_kind_of_observation_trains_and_exports(name):
    observations = spaces.Dict(
        count=spaces.Box(0, 9, (), np.uint64),
        image=spaces.Box(0, 255, (6, 6, 3), np.uint8),
        pair=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2)]),
    )
    actions = (
        spaces.Dict(a=spaces.Box(0, 3, (2, 2)), b=spaces.Box(0, 5, (), np.int32))
        if name == "sac"
        else spaces.Discrete(3, start=-1)
    )
    algorithm = {"name": name, "batch_steps": 32} | (
        {} if name == "impala" else {"warmup_steps": 32, "batch_size": 8}
    )
    assert asyncrl.run(config(lambda: toys.Sampled(observations, actions), algorithm, 64)).env_restarts == 0
    policy, observation = asyncrl.load_policy("run"), observations.sample()
    Path("policy.pt2").write_bytes(asyncrl.export_policy(policy))
    exported = torch.export.load("policy.pt2").module()(
        tree_map(lambda x: torch.tensor(np.array([x])), observation)
    )
    torch.testing.assert_close(
        exported, tree_map(lambda x: torch.tensor(np.array([x])), policy.act(observation))
    )


def test_replay_of_other_rewards_is_not_mixed_in():
    algorithm = {"name": "dqn", "warmup_steps": 0, "batch_steps": 64}
    asyncrl.run(config(toys.Constant, algorithm, 128))
    asyncrl.run(
        config(
            toys.Constant,
            algorithm,
            192,
            connectors={"to_learner": {"name": "scale_rewards", "factor": 0.01}},
        )
    )
    assert "connectors.to_learner has changed" in logged("warning")[0]["message"]
    assert logged("progress")[-1]["metrics"]["buffer_steps"] == 64


def test_a_slow_replay_save_is_not_repeated_at_every_checkpoint(monkeypatch):
    saves, save = [], ReplayFile.save
    monkeypatch.setattr(ReplayFile, "save", lambda *given: saves.append(time.sleep(0.2)) or save(*given))
    asyncrl.run(config(toys.Constant, "dqn", 1, checkpoint={"interval_s": 0.01}, stop={"seconds": 1}))
    assert len(saves) == 2 < len(logged("checkpoint"))  # the first, and the last


def test_a_finished_run_leaves_its_replay_alone_whatever_has_changed():
    algorithm = {"name": "dqn", "batch_steps": 64, "warmup_steps": 64}
    asyncrl.run(config("CartPole-v1", algorithm, 128))
    replay = Path("run/checkpoints/replay.bin")
    before = replay.read_bytes()
    asyncrl.run(config("CartPole-v1", algorithm | {"clip_rewards": True}, 128))
    assert list(replay.parent.glob("replay*")) == [replay]
    assert replay.read_bytes() == before
