import errno
import json
import os
import random
import time
from pathlib import Path

import msgspec
import pytest
import torch

import asyncrl
from asyncrl.actors.thread import WorkerThread
from asyncrl.learner import Learner
from asyncrl.runners.collector import Rollout
from asyncrl.runs.checkpoints.conversion import learner_state_from
from asyncrl.runs.checkpoints.files import Checkpoints
from tests import toys
from tests.conftest import FOREVER, logged, next_event, python, small, start, until, wait_until

pytestmark = pytest.mark.anyio
INLINE = {"env_mode": "inline"}


def checkpoints():
    return sorted(Path("run/checkpoints").glob("0*.ckpt"))


def folder_content():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


async def test_a_run_continues_with_another_env_count_and_new_seeds(ledger):
    settings = {"env_config": {"ledger": ledger}, "evaluation": {"interval_steps": 10_000}}
    first = await asyncrl.train(small(toys.Ledger, **settings))
    second = await asyncrl.train(
        small("tests.toys:Ledger", runners={"num_envs": 2}, stop={"env_steps": 384}, **settings)
    )
    third = await asyncrl.train(small(toys.Ledger, stop={"env_steps": 384}, **settings))
    assert [(s.env_steps, s.updates) for s in (first, second, third)] == [(256, 4), (384, 6), (384, 6)]
    assert first.seconds < second.seconds
    assert third.episode_return == 3
    assert [event["env_steps"] for event in logged("run_start")] == [0, 256, 384]
    seeds = [entry["context"]["seed"] for entry in toys.read_ledger(ledger, "create")]
    assert len(set(seeds)) == len(seeds)
    assert len(checkpoints()) == 3


async def test_steps_that_were_not_trained_on_do_not_use_up_the_budget():
    config = small(toys.Constant, runners=INLINE, algorithm={"epochs": 300}, stop={"env_steps": 128})
    async with asyncrl.open_trainer(config) as trainer:
        await until(lambda: trainer._training.runner_group.rate_limiter.env_steps == 128)
    summary = await asyncrl.train(small(toys.Constant, runners=INLINE, stop={"env_steps": 128}))
    assert (summary.env_steps, summary.updates) == (128, 2)


async def test_a_last_save_that_fails_is_an_error():
    with pytest.raises(asyncrl.AsyncRLError, match="end is not saved"):
        async with asyncrl.open_trainer(small(toys.Constant, runners=INLINE, stop=FOREVER)) as trainer:
            await next_event(trainer, "checkpoint")
            Path("run/checkpoints").rename("elsewhere")
            Path("run/checkpoints").touch()


async def test_the_best_return_survives_a_resume(monkeypatch):
    evaluation = {"interval_steps": 10_000}
    for steps, length in ((64, 9), (128, 4)):
        monkeypatch.setattr(toys.Constant.__init__, "__defaults__", (length, False))
        await asyncrl.train(
            small(toys.Constant, evaluation=evaluation, runners=INLINE, stop={"env_steps": steps})
        )
    assert [event["best"] for event in logged("evaluation")] == [True, False]
    assert asyncrl.load_policy("run", best=True).version == 1


async def test_after_a_resume_the_same_batch_gives_the_same_update(batches):
    algorithm = {"epochs": 3, "minibatch_size": 16, "learning_rate": [[0, 0.01], [1000, 0]]}
    settings = {"algorithm": algorithm, "deterministic": True, "runners": INLINE}
    await asyncrl.train(small("Pendulum-v1", run_dir="whole", stop={"env_steps": 192}, **settings))
    third_batch = batches[2]
    await asyncrl.train(small("Pendulum-v1", stop={"env_steps": 128}, **settings))
    stored, config = Checkpoints(Path("run")).latest(pytest.fail), asyncrl.load_config("run/config.toml")
    with WorkerThread("test") as thread:
        arguments = config, learner_state_from(stored, config), thread, pytest.fail
        learner = await thread.run(Learner, *arguments)
        await learner.update([Rollout(64, [("policy", stored.spec, third_batch)], []).encoded()])
    expected = asyncrl.load_policy("whole").snapshot().state
    torch.testing.assert_close(learner.state.policies.weights["policy"].state, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"model": {"hidden": [8]}}, "model.hidden"),
        ({"env": toys.Constant}, "env ="),
        ({"env": type("Masked", (toys.Masked,), {"__module__": "other"})}, "env ="),
        ({"env_config": {"where": "info"}}, "env_config"),
    ],
)
async def test_a_config_that_cannot_continue_is_refused_and_nothing_is_overwritten(change, key):
    await asyncrl.train(small(toys.Masked, runners=INLINE))
    before = folder_content()
    with pytest.raises(asyncrl.ConfigError, match=key):
        await asyncrl.train(small(**{"env": toys.Masked, "runners": INLINE, **change}))
    assert folder_content() == before


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:9000] + b"????" + data[9004:], lambda _: b""]
)
async def test_a_damaged_checkpoint_falls_back_loudly(damage):
    await asyncrl.train(small(toys.Constant, runners=INLINE))
    older, newest = checkpoints()
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(UserWarning, match="damaged"):
        assert asyncrl.load_policy("run").version == 0
    assert (await asyncrl.train(small(toys.Constant, runners=INLINE))).updates == 4
    assert f"falling back to {older.name}" in logged("warning")[0]["message"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"junk", "no checkpoint can be loaded"),
        (
            msgspec.msgpack.encode({"magic": "asyncrl checkpoint", "version": 9, "crc32": 9, "payload": b""}),
            "newer",
        ),
    ],
)
async def test_a_run_that_cannot_be_read_is_not_started_afresh(content, message):
    await asyncrl.train(small(toys.Constant, runners=INLINE))
    for path in checkpoints():
        path.write_bytes(content)
    before = folder_content()
    with pytest.raises(asyncrl.FormatError, match=message):
        await asyncrl.train(small(toys.Constant, runners=INLINE))
    assert folder_content() == before


async def test_a_full_disk_costs_a_checkpoint_and_not_the_run(monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    config = small(toys.Constant, runners=INLINE, checkpoint={"interval_s": 0.02}, stop=FOREVER)
    async with asyncrl.open_trainer(config) as trainer:
        await next_event(trainer, "checkpoint")
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", full)
            assert "No space left" in (await next_event(trainer, "warning")).message
            saved = asyncrl.load_policy("run").version
            await until(lambda: trainer.policy.version > saved + 1)
    assert asyncrl.load_policy("run").version > saved
    assert sorted(Path("run/checkpoints").iterdir()) == checkpoints()


async def test_two_runs_cannot_share_a_folder():
    async with asyncrl.open_trainer(small(toys.Constant, runners=INLINE, stop=FOREVER)):
        with pytest.raises(asyncrl.ConfigError, match="another run"):
            await asyncrl.train(small(toys.Constant))
    assert json.loads(Path("run/summary.json").read_text())["stop_reason"] == "stopped"


def test_a_killed_run_resumes():
    """`scripts/kill_and_resume.py` does this many more times."""
    flags = "--run-dir run --checkpoint.interval-s 0.001 --algorithm.batch-steps 64 --stop.env-steps 1e9"
    rng, versions = random.Random(0), [0]
    for _ in range(3):
        process = start("-m", "asyncrl", "train", "CartPole-v1", *flags.split())
        wait_until(
            lambda: any(event["env_steps"] > 64 * versions[-1] + 500 for event in logged("checkpoint"))
        )
        time.sleep(rng.random() / 10)
        process.kill()
        process.communicate()
        versions.append(asyncrl.load_policy("run").version)
    assert versions == sorted(set(versions))
    assert not logged("warning")


def test_loading_a_policy_imports_nothing_that_the_folder_names():
    asyncrl.run(small(toys.Constant, runners=INLINE))
    script = "import asyncrl, sys, psutil; asyncrl.load_policy('run').act([1.0]); "
    script += "print('tests.toys' in sys.modules, psutil.Process().children())"
    assert python("-c", script).stdout == "False []\n"


async def test_a_best_checkpoint_that_is_left_alone_is_not_overwritten():
    config = small(toys.Constant, runners=INLINE, evaluation={"interval_steps": 10_000})
    await asyncrl.train(config)
    for path in checkpoints():
        path.unlink()
    with pytest.raises(asyncrl.ConfigError, match="none to continue from"):
        await asyncrl.train(config)
