"""The figures that a run reports and stops by."""

import shutil
from pathlib import Path

import pytest

import asyncrl
from tests import quirks, toys
from tests.conftest import cli, logged, messages, small

INLINE = {"env_mode": "inline"}
AT_THE_END = {"interval_steps": 10**9}


@pytest.mark.parametrize("envs", [16, 512])
def test_short_episodes_do_not_meet_a_target_by_finishing_first(envs):
    config = small(
        quirks.Coin,
        runners=INLINE | {"num_envs": envs},
        algorithm={"batch_steps": 4096},
        stop={"env_steps": 16_000 + 220 * envs, "episode_return": 0.99},
        deterministic=True,
    )
    summary = asyncrl.run(config)
    assert summary.stop_reason == "env_steps"
    assert 0.5 < summary.episode_return < 1


@pytest.mark.parametrize("place", ["training", "evaluation"])
def test_another_task_starts_its_figures_afresh_and_keeps_the_old_best(place):
    for steps, length in ((640, 9), (704, 8)):
        own = {"env_config": {"length": length}}
        settings = (
            {"evaluation": AT_THE_END | own} if place == "evaluation" else {"evaluation": AT_THE_END, **own}
        )
        summary = asyncrl.run(small(toys.Constant, runners=INLINE, stop={"env_steps": steps}, **settings))
    assert (summary.episode_return, summary.eval_return) == (8 if place == "training" else 5, 8)
    assert asyncrl.load_policy("run", best=True).version == 11
    assert asyncrl.load_policy("run/checkpoints/best-1.ckpt").version == 10


def test_a_finished_run_says_so_and_keeps_each_launchs_settings():
    asyncrl.run(small(toys.Constant, runners=INLINE, seed=1))
    trained_with = Path("run/config.toml").read_text()
    asyncrl.run(small(toys.Constant, runners=INLINE, seed=2, algorithm={"learning_rate": 0.5}))
    assert "nothing was left to train" in messages("warning")
    assert "algorithm.learning_rate from 0.001 to 0.5; seed from 1 to 2" in messages("note")
    assert Path("run/config.toml").read_text() == trained_with
    assert [asyncrl.load_config(path).seed for path in sorted(Path("run/launches").iterdir())] == [1, 2]


def test_a_copied_runs_config_trains_the_copy():
    asyncrl.run(small(toys.Constant, runners=INLINE))
    shutil.copytree("run", "copy")
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    assert cli("train", "--config", "copy/config.toml", "--stop.env-steps", 512).returncode == 0
    assert {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()} == before
    assert asyncrl.load_policy("copy").version == 8


def test_a_run_that_never_takes_a_step_fails_when_its_time_is_up():
    config = small(quirks.SlowFailure, stop={"seconds": 1})
    with pytest.raises(asyncrl.EnvError):
        asyncrl.run(config)
    assert logged("env_fault")


def test_a_thousand_agents_learn_through_outliers_faults_and_kills():
    faults = [
        {"at_call": 25, "slots": [0], "lives": 1},
        {"kind": "segfault", "at_call": 35, "slots": [1], "lives": 1},
    ]
    config = small(
        quirks.faulty_crowd,
        env_config={"agents": 1000, "spike": 13, "faults": faults},
        runners={"num_envs": 2},
        algorithm={"batch_steps": 8},
        model={"hidden": [16]},
        evaluation=AT_THE_END | {"duration": 1, "env_config": {"spike": None, "faults": []}},
        stop={"env_steps": 160},
    )
    assert asyncrl.run(config).eval_return > 9500
    assert {event["kind"] for event in logged("env_fault")} == {"exception", "crash"}
