"""Compiling takes half a minute, so only two tests here wait for it."""

import os
import signal
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

import asyncrl
from asyncrl.compute import compiler, layers
from asyncrl.compute.backend import TracedStep
from asyncrl.compute.compiler import Compiler
from asyncrl.compute.executor import Executor
from asyncrl.compute.tracing import trace
from tests import toys
from tests.algorithms.parts import THROTTLE, learner_for, train, weights_of
from tests.conftest import FOREVER, is_running, logged, messages, small, start, until, wait_until

FALLING = [[0, 0.01], [100, 0.0]]
REPLAY = {"warmup_steps": 0, "batch_size": 8, "updates_per_step": 0.25}


def waiting_compiler(events):
    return closing(Compiler(events.append, is_forced=True, waits=True))


@pytest.fixture
def stuck_compiler(tmp_path, monkeypatch):
    """Gives the id of a C++ compiler that never ends, once that has been started."""
    script, started = tmp_path / "c++", tmp_path / "started"
    script.write_text(f"#!/bin/sh\necho $$ > {started}.part && mv {started}.part {started}\nexec sleep 600\n")
    script.chmod(0o700)
    monkeypatch.setenv("CXX", str(script))
    return lambda: started.exists() and int(started.read_text())


@pytest.mark.timeout(400)
def test_compiled_steps_give_the_result_of_eager_ones(monkeypatch):
    """SAC has the most: three optimisers, targets, priorities, and here oneDNN and threads too."""
    monkeypatch.setattr(layers, "_HAS_ONEDNN", hasattr(torch.ops.mkldnn, "_linear_pointwise"))
    monkeypatch.setattr(layers, "_MANY_PRODUCTS", 0)
    settings = REPLAY | {"learning_rate": FALLING, "priority_exponent": 0.5}
    events, results, calls = [], [], []
    with waiting_compiler(events) as forced:
        for used in (None, forced):
            learner = learner_for("sac", THROTTLE, compiler=used, **settings)
            algorithm = learner.algorithm
            algorithm.step_executor.is_parallel = True
            algorithm.step = lambda rows, step=algorithm.step, used=used: calls.append(used) or step(rows)
            for batch in range(3):
                train(learner, 23, env_steps=23 * batch)
            results.append(weights_of(learner) | learner.metrics)
    assert [event.message for event in events] == [
        "compiling the gradient step, while training waits",
        "gradient steps now run compiled",
    ]
    assert (calls.count(None), calls.count(forced)) == (17, 3)
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)

    minibatch = {name: torch.ones(8, 1) for name in ("observation", "action", "next observation")}
    minibatch |= {
        "rewards": torch.full((8,), torch.nan),
        "discounts": torch.ones(8),
        "weights": torch.ones(8),
    }
    before = learner.state()
    algorithm.gradient_step(algorithm.prepare(minibatch))
    moved = {name.partition(".")[0] for name, now in learner.state().items() if not now.equal(before[name])}
    assert (len(calls), "optimizer" in moved, {"critics", "critic_optimizer"} & moved) == (20, True, set())


@pytest.mark.timeout(400)
def test_a_deterministic_run_gives_the_same_weights_with_a_cold_cache_and_a_warm_one(monkeypatch):
    def weights(run_dir, **overrides):
        algorithm = {"epochs": 4, "minibatch_size": 16, "compile": overrides.pop("compile", True)}
        settings = {"algorithm": algorithm, "model": {"hidden": []}, "deterministic": True} | overrides
        asyncrl.run(small("CartPole-v1", run_dir=run_dir, **settings))
        assert logged("warning", run_dir) == []
        is_compiled = any("compiled" in note["message"] for note in logged("note", run_dir))
        return is_compiled, asyncrl.load_policy(run_dir).snapshot().state

    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("my caché").absolute()))
    cold = weights("cold")
    monkeypatch.setattr(compiler, "CompilerProcess", None)
    monkeypatch.setattr(compiler, "_TRACE_AFTER_S", 0)
    np.testing.assert_equal(weights("warm"), cold)
    eager = weights("eager", compile="auto")  # which could not know when a step would be ready
    assert (cold[0], eager[0], weights("cached", compile="auto", deterministic=False)[0]) == (
        True,
        False,
        True,
    )
    torch.testing.assert_close(cold[1], eager[1], rtol=1e-3, atol=1e-4)
    assert not list(Path("cold").rglob("*.so"))


def test_without_a_compiler_the_run_goes_on_and_says_so_once(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    settings = {"algorithm": {"compile": True, "epochs": 2}, "multi_agent": {"policy_mapping": "per_agent"}}
    config = small("scripts.examples.two_cartpoles:TwoCartPoles", deterministic=True, **settings)
    assert asyncrl.run(config).updates == 4
    [warning] = logged("warning")
    assert "cannot be compiled" in warning["message"] and "install g++" in warning["message"]


@pytest.mark.anyio
async def test_training_goes_on_while_it_compiles_and_its_end_ends_the_compiler(stuck_compiler):
    async with asyncrl.open_trainer(
        small(toys.Constant, algorithm={"compile": True}, stop=FOREVER)
    ) as trainer:
        pid, version = await until(stuck_compiler), trainer.policy.version
        work = Path(psutil.Process(pid).cwd())
        await until(lambda: trainer.policy.version > version + 3)
    await until(lambda: not is_running(pid))
    assert (messages("warning"), work.exists()) == ("", False)


def test_no_compiler_outlives_a_trainer_that_is_killed(stuck_compiler):
    flags = "--algorithm.compile=true", "--device=cpu", "--stop.env-steps=1e9", "--run-dir=run"
    with start("-m", "asyncrl", "train", "CartPole-v1", *flags) as trainer:
        try:
            pid = wait_until(stuck_compiler)
            pids, work = (pid, psutil.Process(pid).ppid()), Path(psutil.Process(pid).cwd())
        finally:
            trainer.send_signal(signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, pids)))
    assert not work.exists()


def traced_step(size=2, *, is_parallel=False):
    weight = torch.zeros(size)
    _, found = trace(lambda minibatch: {"sum": weight.add_(minibatch["x"]).sum()}, {"x": torch.ones(size)})
    return TracedStep(None, {}, found, [], is_parallel)


@pytest.mark.parametrize(
    ("eager_s", "idle_s", "seconds_left", "free_bytes", "gives_way"),
    [
        (4, 0, (999, 999), 1e12, []),
        (6, 20, (999, 999), 1e12, []),
        (6, 2, (30, 30), 1e12, []),
        (6, 2, (999, 999), 1e9, []),
        (6, 2, (0, 999), 1e12, [True]),
        (6, 2, (999, 999), 1e12, [False]),
    ],
)
def test_it_compiles_only_where_a_run_would_gain(
    eager_s, idle_s, seconds_left, free_bytes, gives_way, monkeypatch
):
    started = []
    monkeypatch.setattr(compiler, "CompilerProcess", lambda *_, gives_way: started.append(gives_way))
    monkeypatch.setattr(compiler, "free_bytes", lambda: free_bytes)
    automatic = Compiler(print, is_forced=False, waits=False)
    automatic.note_eager_step(eager_s)
    automatic.seconds_left, now = seconds_left, time.monotonic() + idle_s
    monkeypatch.setattr(time, "monotonic", lambda: now)
    assert (next(automatic.compile(traced_step())), started) == (None, gives_way)


def test_a_compiler_runs_only_until_its_process_ends(monkeypatch):
    process = SimpleNamespace(has_ended=False)
    monkeypatch.setattr(compiler, "CompilerProcess", lambda *_, **__: process)
    forced = Compiler(print, is_forced=True, waits=False)
    seen = [forced.is_running]
    next(forced.compile(traced_step()))
    seen.append(forced.is_running)
    process.has_ended = True
    assert [*seen, forced.is_running] == [False, True, False]


def test_another_program_or_other_tools_give_another_key(monkeypatch):
    keys = []
    monkeypatch.setattr(compiler, "CompilerProcess", lambda _, key, *__, **___: keys.append(key))
    monkeypatch.setattr(compiler, "_environment", compiler._environment.__wrapped__)

    def key_of(step):
        next(Compiler(print, is_forced=True, waits=False).compile(step))
        return keys[-1]

    assert key_of(traced_step()) == key_of(traced_step())
    key_of(traced_step(3))
    key_of(traced_step(is_parallel=True))
    for owner, name, value in [
        (torch, "__version__", "2.0.0"),
        (torch.cpu, "get_capabilities", dict),
        (os, "environ", {**os.environ, "CXX": "another"}),
    ]:
        monkeypatch.setattr(owner, name, value)
        key_of(traced_step())
    assert len(set(keys)) == 6


def test_policies_that_share_a_compiler_say_each_thing_once():
    events = []
    with waiting_compiler(events) as forced:
        for problem in (None, None, "first", "second"):
            forced.report(problem)
    assert [event.message.split()[-1] for event in events] == ["compiled", "first"]


@pytest.mark.parametrize(
    ("metric", "cause"),
    [
        (lambda algorithm, loss: loss.item(), "values"),
        (lambda algorithm, loss: loss.tolist(), "values"),
        (lambda algorithm, loss: loss.detach().numpy(), "values"),
        (lambda algorithm, loss: torch.rand(()), "random"),
        (lambda algorithm, loss: algorithm.gradient_steps, "gradient_steps"),
        (lambda algorithm, loss: torch.ones(2).to_sparse().sum(), "storage"),
    ],
)
def test_a_step_that_needs_its_python_stays_eager(metric, cause):
    class Own(asyncrl.ReplayAlgorithm):
        def loss(self, minibatch):
            loss = self.policy.network(minibatch).sum()
            return loss, {"value": metric(self, loss)}

    events = []
    with waiting_compiler(events) as forced:
        for compiles in ("auto", True):
            assert not events
            train(learner := learner_for(Own, compiler=forced, compile=compiles, **REPLAY), 40)
    [warning] = events
    assert (cause in warning.message, learner.algorithm.gradient_steps) == (True, 10)


@pytest.mark.parametrize("fault", [None, "state", "loop", "metric", "error", "rebinding"])
def test_the_first_compiled_step_is_checked_and_a_bad_one_leaves_no_mark(fault, monkeypatch):
    weight, averages, events = torch.zeros(2), [torch.ones(())], []

    def compiled(stacked):
        weight.add_(stacked["x"][: 1 if fault == "loop" else None].sum(0) * (1.5 if fault == "state" else 1))
        if fault == "error":
            raise RuntimeError("it broke")
        return [{"first": x[0] + (fault == "metric")} for x in stacked["x"]]

    def step(minibatch):
        weight.add_(minibatch["x"])
        if fault == "rebinding":
            averages[0] = 0.999 * averages[0]
        return {"first": minibatch["x"][0]}

    with waiting_compiler(events) as forced:
        monkeypatch.setattr(forced, "compile", lambda _: iter([compiled]))
        executor = Executor(forced)
        metrics = [executor.run(step, {"x": torch.full((2,), 1.0 * x)})["first"] for x in range(6)]
    assert (metrics, weight.tolist()) == ([0, 1, 2, 3, 4, 5], [15, 15])
    assert [event.type for event in events] == ["warning" if fault else "note"]


@pytest.mark.parametrize("has_home", [True, False])
def test_a_short_run_needs_no_cache_folder(has_home, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull if has_home else "")
    monkeypatch.setattr(os.path, "expanduser", os.fspath)
    monkeypatch.setattr(compiler, "_TRACE_AFTER_S", 0)
    asyncrl.run(small(toys.Constant))
    assert messages("warning") == ""


def test_a_program_depends_on_what_the_step_does_and_not_on_its_values():
    def program(seed, **settings):
        learner = learner_for("ppo", **settings)
        torch.nn.init.normal_(learner.policy.network.actor.output.weight, seed)
        minibatches, step = [], learner.algorithm.step
        learner.algorithm.step = lambda minibatch: minibatches.append(minibatch) or step(minibatch)
        train(learner, 8, seed)
        return trace(step, minibatches[0])[1].program

    assert program(0) == program(1, learning_rate=0.1, clip=0.3)
    assert program(0) not in (program(0, value_coef=0.7), program(0, minibatch_size=4))


def test_the_time_left_is_judged_by_the_batches_after_the_warm_up(monkeypatch):
    estimates, sizes = [], {"batch_steps": 4, "warmup_steps": 400, "batch_size": 8}

    class Slow(asyncrl.ReplayAlgorithm):
        def step(self, minibatch):
            time.sleep(0.1)
            estimates.append(self.setup.compiler.seconds_left[0])
            return {}

    algorithm = {"name": Slow, "updates_per_step": 0.25, **sizes}
    asyncrl.run(
        asyncrl.Config(env=toys.Constant, run_dir="run", algorithm=algorithm, stop={"env_steps": 444})
    )
    assert (estimates[0], estimates[1] >= 10 * 0.1) == (0, True)
