import gc
import threading
import tracemalloc

import numpy as np
import pytest

import asyncrl
from asyncrl.learner import Learner
from asyncrl.runners.runner import Runner
from tests import toys
from tests.conftest import FOREVER, logged, next_event, small, until
from tests.runners.test_sampling import assert_in_ledger

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(("runners", "lag"), [(1, 0), (3, 0), (1, 1), (3, 2)])
async def test_every_step_is_trained_on_once_in_whole_batches(runners, lag, ledger, batches):
    settings = {"algorithm": {"batch_steps": 50, "max_policy_lag": lag}, "stop": {"env_steps": 480}}
    settings["runners"] = {"num_envs": 7, "num_env_runners": runners}
    config = small(toys.Ledger, env_config={"ledger": ledger, "length": 11}, **settings)
    summary = await asyncrl.train(config)
    assert (summary.env_steps, summary.updates, summary.episode_return) == (500, 10, 11)
    assert [batch.steps for batch in batches] == [50] * 10
    assert len(assert_in_ledger(batches.episodes, ledger)) <= (7 if lag else 0)
    lags = np.concatenate([version - batch.versions for version, batch in enumerate(batches)])
    assert (lags > lag).sum() == logged("progress")[-1]["late_steps"] <= (7 * 10 if lag else 0)


async def test_log_probabilities_are_those_of_the_actions_as_sampled(batches):
    await asyncrl.train(small(toys.Ledger, model={"initial_std": 3}, algorithm={"learning_rate": 0}))
    samples, actions = batches[0].samples["action"], batches[0].actions["action"]
    assert np.abs(samples).max() > 1
    np.testing.assert_allclose(actions, 2 * samples.clip(-1, 1))
    density = -0.5 * (samples[:, 0] / 3) ** 2 - np.log(3 * np.sqrt(2 * np.pi))  # the mean is about 0
    np.testing.assert_allclose(batches[0].log_probs, density, atol=0.05)


@pytest.mark.parametrize("queue", [{}, {"queue_steps": 1}, {"queue_mb": 0.001}])
async def test_runners_block_behind_a_stalled_learner(queue, monkeypatch):
    release, update = threading.Event(), Learner._update
    monkeypatch.setattr(Learner, "_update", lambda self, parts: release.wait() and update(self, parts))
    settings = {"algorithm": {"max_policy_lag": 5}, "faults": {"step_timeout_s": 0.5}}
    config = small(toys.Ledger, runners=queue, stop={"env_steps": 640}, **settings)
    async with asyncrl.open_trainer(config) as trainer:
        try:
            group = trainer._training.runner_group
            limiter = group.rate_limiter
            await until(lambda: max(group.queue.statistics().send_blocked_s, limiter.held_back.seconds) > 0.8)
            assert limiter.env_steps <= (3 * 64 + 4 if queue else 6 * 64)
        finally:
            release.set()
        assert (await trainer.wait()).updates == 10
    assert not logged("env_fault")


async def test_an_endless_episode_streams_at_flat_memory():
    settings = {"algorithm": {"batch_steps": 512}, "runners": {"num_envs": 64}, "stop": FOREVER}
    config = small(toys.Ledger, env_config={"length": None}, **settings)
    async with asyncrl.open_trainer(config) as trainer:
        await until(lambda: trainer.policy.version >= 2)
        tracemalloc.start()
        try:
            sizes = []
            for version in (6, 26, 46):
                await until(lambda v=version: trainer.policy.version >= v)
                gc.collect()
                sizes.append(tracemalloc.get_traced_memory()[0])
        finally:
            tracemalloc.stop()
    # A leak shows in both spans. One of them may also hold the reallocation of Python's interned strings.
    assert min(np.diff(sizes)) < 20 * 512 * 32 / 2  # half of what the raw observations alone would take
    assert logged("progress")[-1]["episode_return"] is None


async def test_a_stuck_env_holds_nobody_up():
    faults = [{"kind": "stall", "at_call": 2, "slots": [1]}]
    config = small(toys.faulty, env_config={"faults": faults}, runners={"envs_per_host": 1})
    summary = await asyncrl.train(config)
    assert (summary.updates, summary.env_restarts) == (4, 0)
    assert not logged("env_fault")


async def test_a_failed_runner_restarts_while_the_other_goes_on(ledger, monkeypatch, batches):
    act, failures = Runner.act, [RuntimeError("the runner broke")]

    async def fail_once(self, slots):
        if failures and self.policies.version >= 2 and self.recorder.steps:
            raise failures.pop()
        await act(self, slots)

    monkeypatch.setattr(Runner, "act", fail_once)
    config = small(toys.Ledger, env_config={"ledger": ledger}, runners={"num_env_runners": 2}, stop=FOREVER)
    async with asyncrl.open_trainer(config) as trainer:
        restart = await next_event(trainer, "runner_restart")
        await until(lambda: any(batch.observations["observation"][:, 1].any() for batch in batches))
        await next_event(trainer, "progress", lambda e: (e.runner_restarts, e.healthy_runners) == (1, 2))
    assert "the runner broke" in restart.traceback
    contexts = [entry["context"] for entry in toys.read_ledger(ledger, "create")]
    recreated = {c["worker_index"] for c in contexts if c["recreated_worker"] and c["restarts"]}
    assert recreated == {restart.worker_index}
    assert_in_ledger(batches.episodes, ledger)
    after_restart = [b.versions[b.observations["observation"][b.step_rows, 1] > 0] for b in batches]
    assert np.concatenate(after_restart).min() >= 2
