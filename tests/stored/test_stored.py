"""Files that a release wrote. They are never regenerated: every later release must open them as they are."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import asyncrl
from asyncrl.envs.factory import EnvFactory
from tests.conftest import cli, logged, python

V1 = Path(__file__).parent / "v1"


@pytest.fixture(autouse=True)
def a_copy_of_the_run(own_folder_and_no_leftovers):
    shutil.copytree(V1 / "run", "run")


def test_its_policies_act_as_they_did():
    policy = asyncrl.load_policy("run")
    inputs = policy.from_env({"observation": torch.tensor([[0.1, 0, 0, 0]])})
    assert policy.network(inputs)[0].tolist() == pytest.approx([0.172659, 0.066636], abs=1e-5)
    assert asyncrl.load_policy("run", best=True).act([0, 0, 0, 0]) in (0, 1)

    team = asyncrl.load_policy(V1 / "team.ckpt")  # with an LSTM, connectors and a pool of snapshots
    boards = ({"observation": row.reshape(3, 3, 2), "action_mask": np.ones(9)} for row in np.eye(18)[:6])
    assert [team.act(board, agent="player_2") for board in boards] == [8, 2, 4, 4, 4, 8]


def test_its_recording_reads_whole():
    episodes = list(asyncrl.read_episodes("run/training.episodes"))
    assert (len(episodes), sum(map(len, episodes))) == (12, 192)
    assert episodes[0].observations[0] == pytest.approx(
        [0.0386123, -0.0492794, 0.0181016, -0.0107425], abs=1e-6
    )


def test_it_resumes_with_its_counters_replay_and_recording():
    summary = asyncrl.run(asyncrl.load_config("run/config.toml", stop={"env_steps": 256}))
    assert (summary.env_steps, summary.updates, summary.env_restarts >= 3) == (256, 48, True)
    assert (logged("progress")[-1]["metrics"]["buffer_steps"], logged("warning")) == (256, [])
    assert sum(map(len, asyncrl.read_episodes("run/training.episodes"))) == 256


def test_it_is_shown_and_exported():
    report = python("-m", "asyncrl_tui", "run", "--once")
    assert all(word in report.stdout for word in ("192", "InjectedFault", "9.5")), report
    assert cli("export", "run").returncode == 0


SCALES = json.loads((V1 / "scales/expected.json").read_text())
"""Runs whose encoder, normaliser, reward scale, action bounds or batch would be chosen otherwise today."""


def outputs_and_actions(policy, config):
    env = EnvFactory(config.env, config.env_config).build({}, remote=False)
    seen = [env.reset(seed=seed)[0] for seed in range(4)]
    columns = {"observation": torch.from_numpy(np.stack(seen))}
    outputs = policy.network(columns | policy.from_env(columns))
    return outputs.flatten().tolist(), np.ravel([policy.act(observation) for observation in seen]).tolist()


@pytest.mark.parametrize("name", SCALES)
def test_a_run_with_other_scales_acts_as_it_did_and_resumes(name):
    shutil.copytree(V1 / "scales" / name, name)
    config = asyncrl.load_config(f"{name}/config.toml")
    outputs, actions = outputs_and_actions(asyncrl.load_policy(name), config)
    assert outputs == pytest.approx(SCALES[name]["outputs"], abs=1e-6)
    assert actions == pytest.approx(SCALES[name]["actions"], abs=1e-6)

    before = asyncrl.load_policy(name).version
    steps = (before + 1) * config.algorithm.batch_steps
    still = {"learning_rate": 0.0}
    summary = asyncrl.run(
        asyncrl.load_config(f"{name}/config.toml", stop={"env_steps": steps}, algorithm=still)
    )
    resumed = asyncrl.load_policy(name)
    assert (summary.env_steps, resumed.version, summary.eval_return is None) == (steps, before + 1, False)
    if name in ("prices", "dim"):  # nothing in them is learned without gradients, and that must stay so
        assert outputs_and_actions(resumed, config)[0] == pytest.approx(outputs, abs=1e-6)


def test_a_resumed_run_keeps_the_batch_that_was_its_default():
    shutil.copytree(V1 / "scales/wide", "wide")
    stored = asyncrl.load_config("wide/config.toml")
    same = {key: getattr(stored, key) for key in ("env", "run_dir", "model", "runners", "evaluation")}
    summary = asyncrl.run(asyncrl.Config(**same, stop={"env_steps": 4096}))
    assert (summary.env_steps, summary.updates) == (4096, 2)


def test_a_resumed_run_keeps_the_settings_that_were_its_defaults():
    stored = asyncrl.load_config("run/config.toml")
    same = {key: getattr(stored, key) for key in ("env", "env_config", "run_dir", "runners", "evaluation")}
    algorithm = {"name": "dqn", "priority_exponent": 0.5}
    asyncrl.run(asyncrl.Config(**same, algorithm=algorithm, stop={"env_steps": 256}))
    resumed = asyncrl.load_config("run/config.toml")
    assert (resumed.model.normalization, resumed.algorithm.noise_steps) == ("none", 1)
    assert replace(resumed.algorithm, noise_steps=None) == stored.algorithm
    assert "algorithm." not in "".join(note["message"] for note in logged("note"))
