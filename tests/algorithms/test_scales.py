"""What is learned does not depend on an env's units, and one outlier does not spoil it."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings, strategies as st

import asyncrl
from asyncrl.algorithms.sac import SAC
from tests import quirks
from tests.conftest import learned, logged, messages

_REPLAY = {"warmup_steps": 256, "batch_steps": 64, "batch_size": 64, "learning_rate": 0.003}
ALGORITHMS = {
    "ppo": {"batch_steps": 256},
    "impala": {"batch_steps": 64, "learning_rate": 0.003},
    "dqn": _REPLAY,
    "sac": _REPLAY,
}


def train(name, env, env_steps, algorithm=(), run_dir="run", **env_config):
    config = asyncrl.Config(
        env=env,
        env_config=env_config,
        run_dir=run_dir,
        device="cpu",
        tensorboard=False,
        deterministic=True,
        algorithm={"name": name, **ALGORITHMS[name], **dict(algorithm)},
        model={"hidden": [32]},
        runners={"num_envs": 4, "env_mode": "inline"},
        evaluation={"interval_steps": 10**9},
        stop={"env_steps": env_steps},
    )
    return asyncrl.run(config)


def outputs_after_training(name, factor=1.0, shift=0.0, pay=1.0):
    """The network's outputs for the two cues."""
    with tempfile.TemporaryDirectory() as folder:
        env = quirks.RescaledThrottle if name == "sac" else quirks.Rescaled
        train(name, env, 512, run_dir=folder, factor=factor, shift=shift, pay=pay)
        policy = asyncrl.load_policy(folder)
    seen = torch.tensor([[-1.0, 0], [1, 0]], dtype=torch.float64) * factor + shift
    return policy.network(policy.from_env.forward({"observation": seen}))


sizes = st.floats(-6, 6).map(lambda exponent: 10**exponent)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_scaling_or_shifting_observations_or_scaling_rewards_changes_nothing(name):
    expected = outputs_after_training(name)
    contrast = (expected[0] - expected[1]).abs().max().item()
    assert contrast > 0.05

    @settings(max_examples=3)
    @given(sizes, sizes | sizes.map(np.negative), sizes)
    @example(1e-6, 1e3, 1e6)
    @example(1e6, -1e6, 1e-6)
    def check(factor, shift, pay):
        outputs = outputs_after_training(name, factor, shift, pay)
        torch.testing.assert_close(outputs, expected, rtol=0, atol=0.05 * contrast)

    check()


@pytest.mark.parametrize("name", ["ppo", "impala", "dqn"])
@pytest.mark.parametrize(
    "spike", [{"observation": 1e6}, {"observation": 1e30}, {"reward": -1e6}, {"reward": 1e30}]
)
def test_one_huge_value_is_reported_and_does_no_harm(name, spike):
    assert train(name, quirks.Spike, 2048, **spike).eval_return == 10
    assert f"{next(iter(spike.values())):g}" in messages("warning")


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_a_rare_large_reward_that_is_real_is_learned(name):
    train(name, quirks.Lottery, 8192, {"ppo": {"batch_steps": 2048}, "dqn": {"epsilon": 1.0}}[name])
    assert [asyncrl.load_policy("run").act([cue, 0]) for cue in (-1, 1)] == [1, 1]


@pytest.mark.parametrize("move", [{"factor": 1e-3}, {"shift": 1000.0}, {"factor": 1000.0, "shift": 1e6}])
def test_a_range_that_moves_for_good_is_followed(move):
    train("ppo", quirks.Rescaled, 10_000, after=500, **move)
    policy = asyncrl.load_policy("run")
    seen = np.array([[-1, 0], [1, 0]]) * move.get("factor", 1) + move.get("shift", 0)
    assert [policy.act(row) for row in seen] == [0, 1]
    assert "moved to another range" in messages("note")


def test_a_tiny_feature_counts_like_any_other():
    assert learned(quirks.TinyFeature).eval_return == 10


@pytest.mark.parametrize(
    ("env", "env_config"),
    [(quirks.PriceWindow, {}), (quirks.DimImage, {}), (quirks.DimImage, {"dtype": "uint8"})],
)
def test_what_looks_like_an_image_is_scaled_by_its_values_and_not_its_bounds(env, env_config):
    assert learned(env, 3072, env_config=env_config, evaluation={"duration": 50}).eval_return == 1
    [encoder] = logged("run_start")[0]["encoders"].values()
    assert ("conv" in encoder.lower() or "CNN" in encoder) == (env is quirks.DimImage)


def test_a_replay_of_another_task_is_set_aside_and_not_learned_from():
    train("dqn", quirks.Target, 2048, good=0, scale=1000.0)
    replay = Path("run/checkpoints/replay.bin").read_bytes()
    assert train("dqn", quirks.Target, 4096, good=1).eval_return == 10
    assert Path("run/checkpoints/replay-1.bin").read_bytes() == replay


def test_sac_learns_from_huge_rewards():
    assert train("sac", quirks.RescaledThrottle, 1024, pay=1e30).eval_return > -2e30


def test_critics_that_skip_every_step_end_the_run(monkeypatch):
    loss = SAC.critic_loss

    def spoilt(self, minibatch):
        return loss(self, minibatch | {"weights": minibatch["weights"] * torch.inf})

    monkeypatch.setattr(SAC, "critic_loss", spoilt)
    with pytest.raises(asyncrl.AsyncRLError, match="not finite"):
        train("sac", quirks.Throttle, 2048)


def test_the_default_batch_grows_with_the_envs(batches):
    runners, settings = {"num_envs": 2048, "env_mode": "inline"}, {"epochs": 1}
    asyncrl.run(asyncrl.Config(env=quirks.Cue, runners=runners, algorithm=settings, stop={"env_steps": 1}))
    assert np.median(np.concatenate([chunks.lengths for chunks in batches])) == quirks.Cue.steps
