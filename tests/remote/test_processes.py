import os
import signal

import numpy as np
import psutil
import pytest

import asyncrl
from tests import games, toys
from tests.conftest import FOREVER, is_running, logged, next_event, small, start, until, wait_until
from tests.runners.test_sampling import assert_in_ledger

pytestmark = pytest.mark.anyio


def runner_of(entry):
    """A host's parent is the fork server, and that one's is the runner."""
    return psutil.Process(entry["pid"]).parent().parent()


async def test_runners_in_processes_feed_whole_batches_and_one_that_is_killed_restarts(ledger, batches):
    class Logs(asyncrl.Callbacks):
        def on_episode_end(self, episode):
            self.log("pid", os.getpid())

    runners = {"placement": "process", "num_env_runners": 2, "num_envs": 5}
    env_config = {"ledger": ledger, "length": 11, "faults": [{"at_call": 30, "slots": [0], "lives": 1}]}
    config = small(toys.faulty, env_config=env_config, runners=runners, callbacks=Logs, stop=FOREVER)
    async with asyncrl.open_trainer(config) as trainer:
        progress = await next_event(trainer, "progress", lambda e: e.healthy_envs == 5 and e.env_restarts)
        assert (progress.episode_return, progress.metrics["custom/pid"] != os.getpid()) == (11, True)
        await trainer.set_env_value("level", 7)
        assert sorted(await trainer.call_envs("raise_level", 1)) == [(slot, 8) for slot in range(5)]

        await trainer.pause()
        steps = len(toys.read_ledger(ledger, "step"))
        await next_event(trainer, "progress", lambda event: event.paused)
        assert len(toys.read_ledger(ledger, "step")) == steps
        await trainer.resume()

        runner_of([e for e in toys.read_ledger(ledger, "create") if e["at"][0] == 0][-1]).kill()
        assert (await next_event(trainer, "runner_restart")).worker_index == 1
        await until(
            lambda: any((b.observations["observation"][:, :2] == [0, 2]).all(1).any() for b in batches[-5:])
        )
    assert {batch.steps for batch in batches} == {64}
    assert_in_ledger(batches.episodes, ledger)
    lags = np.concatenate([version - batch.versions for version, batch in enumerate(batches)])
    assert (lags > 1).mean() < 0.5
    entries = [entry for entry in toys.read_ledger(ledger) if entry["at"][0] == 0]
    assert [e["what"] for e in entries if e["what"] in ("create", "close")] == ["create", "close"] * 3
    assert {e["level"] for e in entries if e["what"] == "reset" and e["at"][1] == 2} == {7}


async def test_many_agents_and_async_envs_in_a_process_stop_at_the_exact_step():
    config = small(games.async_relay, runners={"placement": "process"}, algorithm={"max_policy_lag": 0})
    summary = await asyncrl.train(config)
    assert (summary.env_steps, summary.updates, logged("progress")[-1]["policy_lag"]) == (256, 4, 0)


async def test_a_bug_in_a_remote_env_ends_the_run_with_its_traceback():
    with pytest.raises(asyncrl.EnvError, match="1 / 0"):
        await asyncrl.train(small(toys.Broken, runners={"placement": "process"}))


def test_nothing_outlives_a_trainer_that_is_killed(ledger):
    flags = ["--runners.placement", "process", "--runners.num-envs", 2, "--env-config.ledger", ledger]
    trainer = start("-m", "asyncrl", "train", "tests.toys:Ledger", "--evaluation.interval-steps", 0, *flags)
    wait_until(lambda: len(toys.read_ledger(ledger, "create")) == 2)
    descendants = psutil.Process(trainer.pid).children(recursive=True)
    trainer.send_signal(signal.SIGKILL)
    trainer.communicate()
    wait_until(lambda: not any(is_running(process.pid) for process in descendants), timeout_s=5)
    assert len(toys.read_ledger(ledger, "close")) == 2


async def test_a_vector_env_that_overshoots_its_grant_is_granted_more():
    runners = {"placement": "process", "num_envs": 3}
    config = small(
        toys.vector, env_config={"mode": "NextStep"}, runners=runners, algorithm={"max_policy_lag": 0}
    )
    assert (await asyncrl.train(config)).updates == 4


async def test_a_stuck_runner_that_joined_first_holds_nobody_up():
    faults = [
        {"kind": "stall", "at_call": 3, "slots": [0]},
        {"kind": "stall", "phase": "create", "slots": [1], "stall_s": 1},
    ]
    runners = {"placement": "process", "num_envs": 2, "num_env_runners": 2}
    summary = await asyncrl.train(small(toys.faulty, env_config={"faults": faults}, runners=runners))
    assert (summary.updates, summary.env_restarts) == (4, 0)
