import asyncio
import logging
import multiprocessing
import random
import signal
import threading
from pathlib import Path

import anyio
import numpy as np
import psutil
import pytest
import torch
from jupyter_client.manager import start_new_kernel

import asyncrl
from tests import toys
from tests.conftest import FOREVER, ROOT, logged, next_event, python, small, until

pytestmark = pytest.mark.anyio


async def test_cartpole_is_solved_with_the_default_settings():
    stop = {"episode_return": 475, "env_steps": 100_000}
    summary = await asyncrl.train(
        asyncrl.Config(env="CartPole-v1", device="cpu", deterministic=True, stop=stop)
    )
    assert (summary.stop_reason, summary.episode_return >= 475) == ("episode_return", True)


@pytest.mark.parametrize("env", ["Pendulum-v1", "FlakyCartPole-v1"])
async def test_a_deterministic_run_gives_the_same_weights_twice(env):
    states = []
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        config = small(
            env,
            env_config={"step_probability": 0.02} if "Flaky" in env else {},
            seed=seed,
            run_dir=name,
            deterministic=True,
            runners={"num_envs": 7, "num_env_runners": 2},
            evaluation={"interval_steps": 128, "duration": 1},
            stop={"env_steps": 640},
        )
        await asyncrl.train(config)
        states.append(
            torch.cat([t.double().flatten() for t in asyncrl.load_policy(name).state_dict().values()])
        )
    assert states[0].equal(states[1])
    assert not states[0].equal(states[2])


async def test_a_deterministic_run_does_not_depend_on_how_long_a_reset_takes():
    def env(context):
        stall = asyncrl.Fault("stall", "reset", stall_s=context["reset_s"])
        return asyncrl.inject_faults(toys.Ledger(context), stall)

    for name, reset_s in (("quick", 0), ("slow", 0.1)):
        settings = {"algorithm": {"batch_steps": 6}, "runners": {"num_envs": 2}, "stop": {"env_steps": 24}}
        await asyncrl.train(
            small(env, env_config={"reset_s": reset_s}, run_dir=name, deterministic=True, **settings)
        )
    states = (asyncrl.load_policy(name).state_dict() for name in ("quick", "slow"))
    torch.testing.assert_close(*states, rtol=0, atol=0)


async def test_the_stop_rules():
    summary = await asyncrl.train(small(toys.Constant, stop={"seconds": 0.2, **FOREVER}))
    assert summary.stop_reason == "seconds"
    await asyncrl.train(small(toys.Constant, run_dir="b", stop={"episode_return": 5, **FOREVER}))
    assert logged("progress", "b")[-1]["episodes"] == 20


async def test_a_pause_stops_the_counters_and_trips_no_deadline(ledger):
    config = small(toys.Ledger, env_config={"ledger": ledger}, faults={"step_timeout_s": 0.5}, stop=FOREVER)
    async with asyncrl.open_trainer(config) as trainer:
        await until(lambda: trainer.policy.version)
        await trainer.pause()
        steps, version = len(toys.read_ledger(ledger)), trainer.policy.version
        first = await next_event(trainer, "progress", lambda event: event.paused)
        later = await next_event(trainer, "progress", lambda event: event.time > first.time)
        assert (later.env_steps, later.updates, later.seconds) == (first.env_steps, version, first.seconds)
        assert len(toys.read_ledger(ledger)) == steps
        assert asyncrl.load_policy(await trainer.checkpoint()).version == version
        await trainer.resume()
        await until(lambda: trainer.policy.version > version + 2)
    assert not logged("env_fault")


@pytest.mark.parametrize("env", [toys.faulty, toys.faulty_async])
async def test_a_curriculum_reaches_live_envs_and_survives_restarts_and_resumes(env, ledger):
    def levels():
        return {(entry["at"][1], entry["level"]) for entry in toys.read_ledger(ledger, "reset")}

    config = small(env, env_config={"ledger": ledger, "faults": [{"at_call": 100}]}, stop=FOREVER)
    async with asyncrl.open_trainer(config) as trainer:
        await until(lambda: trainer.policy.version)
        await trainer.pause()
        await trainer.set_env_value("level", 5)
        assert {level for _, level in await trainer.call_envs("raise_level", by=1, keep=True)} == {6}
        with pytest.raises(asyncrl.EnvError, match="no attribute 'levle'"):
            await trainer.set_env_value("levle", 1)
        with anyio.move_on_after(0):
            await trainer.set_env_value("levle", 1)
        restarts = max(levels())[0] + 2
        await trainer.resume()
        await until(lambda: (restarts, 6) in levels())
    async with asyncrl.open_trainer(config):
        await until(lambda: (0, 5) in levels())
    assert {event["phase"] for event in logged("env_fault")} == {"step"}


@pytest.mark.parametrize("how", ["task", "scope", "twice"])
@pytest.mark.parametrize("env", [toys.faulty, toys.faulty_async])
async def test_cancelling_saves_and_leaves_nothing(how, env, ledger):
    process = psutil.Process()
    before = asyncio.all_tasks(), set(threading.enumerate()), process.num_fds()
    env_config = {"ledger": ledger, "faults": [{"kind": "stall", "slots": [1], "at_call": 3}]}
    scope = anyio.CancelScope()

    async def train():
        with scope:
            await asyncrl.train(small(env, env_config=env_config, runners={"envs_per_host": 1}, stop=FOREVER))

    task = asyncio.create_task(train())
    await until(lambda: logged("progress"))
    scope.cancel() if how == "scope" else task.cancel()
    if how == "twice":
        await anyio.sleep(0.05)
        task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() == (how != "scope")
    assert (asyncio.all_tasks(), set(threading.enumerate()), process.num_fds()) == before
    assert len(toys.read_ledger(ledger, "close")) == 4
    assert logged("run_end")[0]["summary"]["stop_reason"] == "cancelled"
    assert asyncrl.load_policy("run").version > 0


@pytest.mark.parametrize("delay_s", [0, 0.01, 0.1, 0.3])
async def test_cancelling_while_starting(delay_s):
    threads = set(threading.enumerate())
    with anyio.move_on_after(delay_s):
        await asyncrl.train(small("CartPole-v1", stop=FOREVER))
    assert set(threading.enumerate()) == threads


async def test_errors_arrive_unwrapped():
    with pytest.raises(KeyError):
        async with asyncrl.open_trainer(small(toys.Constant, stop=FOREVER)):
            raise KeyError
    with pytest.raises(asyncrl.EnvError, match="ZeroDivisionError"):
        async with asyncrl.open_trainer(small(toys.Broken, run_dir="b")) as trainer:
            await next_event(trainer, "run_end")
    with pytest.raises(asyncrl.AsyncRLError, match=r"await asyncrl\.train"):
        asyncrl.run(small(toys.Constant))


async def test_gradients_that_stay_infinite_fail_the_run_and_leave_good_weights():
    huge = {"observation_space": toys.spaces.Box(1e37, 1e38, (9,)), "action_space": toys.spaces.Discrete(2)}
    model = {"normalize_observations": False, "activation": "relu"}
    with pytest.raises(asyncrl.TrainingError, match="not finite"):
        await asyncrl.train(small(toys.Sampled, env_config=huge, model=model, stop=FOREVER))
    assert all(tensor.isfinite().all() for tensor in asyncrl.load_policy("run").state_dict().values())


async def test_training_leaves_global_state_alone_and_runs_twice_at_once():
    def state():
        seeds = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)]
        start_method = multiprocessing.get_start_method(allow_none=True)
        torch_settings = torch.get_num_threads(), torch.is_grad_enabled()
        task_factory = asyncio.get_running_loop().get_task_factory()
        return seeds, handlers, start_method, torch_settings, task_factory, logging.root.handlers[:]

    before = state()
    configs = small("CartPole-v1", tensorboard=True), small(toys.Pixels, run_dir="b", env_config={"side": 36})
    summaries = await asyncio.gather(*map(asyncrl.train, configs))
    assert [summary.updates for summary in summaries] == [4, 4]
    assert state() == before


async def test_the_callers_default_dtype_does_not_matter():
    torch.set_default_dtype(torch.float64)
    try:
        spaces = toys.spaces
        both = spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (1, 5, 5))])
        config = small(toys.Sampled, env_config={"observation_space": both, "action_space": both})
        assert (await asyncrl.train(config)).updates == 4
    finally:
        torch.set_default_dtype(torch.float32)


def test_importing_the_trainer_does_not_import_torch():
    assert python("-c", "import sys, asyncrl.trainer; print('torch' in sys.modules)").stdout == "False\n"


async def test_training_off_the_main_thread():
    assert (await asyncio.to_thread(asyncrl.run, small("CartPole-v1"))).updates == 4


async def test_every_subscriber_gets_every_event_however_late():
    async def types(trainer):
        return [event.type async for event in trainer.events()]

    async with asyncrl.open_trainer(small(toys.Constant)) as trainer:
        first, second = await asyncio.gather(types(trainer), types(trainer))
        assert first == second == await types(trainer)
    assert first == [event["type"] for event in logged()]


CELL = f"""
import sys; sys.path.append({str(ROOT)!r})
import asyncrl
from tests.toys import Constant
class Mine(Constant):
    def __init__(self): super().__init__(length=7)
config = asyncrl.Config(env=Mine, algorithm=dict(batch_steps=128), stop=dict(env_steps=128))
summary = await asyncrl.train(config)
open("result", "w").write(str(summary.eval_return))
"""


def test_a_class_from_a_jupyter_cell_trains_under_top_level_await(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    manager, client = start_new_kernel(cwd=str(tmp_path))
    try:
        reply = client.execute_interactive(CELL, timeout=100)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert (reply["content"]["status"], Path("result").read_text()) == ("ok", "7.0")
