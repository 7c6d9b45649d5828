"""On a real GPU if there is one, and else on the simulated device."""

import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import current_thread

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

import asyncrl
from asyncrl.algorithms import replay
from asyncrl.compute.cuda_graphs import Capturer
from asyncrl.compute.devices import choose_device
from asyncrl.envs.hosts.launcher import Launchers
from asyncrl.policies.batched import BatchedPolicy
from asyncrl.remote.dispatcher import Dispatcher
from asyncrl.runners.collector import InferenceThread
from tests import toys
from tests.algorithms.parts import CHOICE, THROTTLE, learner_for, train, weights_of
from tests.algorithms.test_replay import Aim, config
from tests.cli import test_cli
from tests.conftest import FOREVER, logged, next_event, small

FALLING = [[0, 0.01], [100, 0.0]]
REPLAY = {"warmup_steps": 0, "batch_size": 8, "updates_per_step": 0.25}
ON_POLICY = {"minibatch_size": 8, "entropy_coef": FALLING}

pytestmark = pytest.mark.usefixtures("cuda")
command = test_cli.command


@pytest.fixture
def graphs(cuda, monkeypatch):
    """A weak reference to each that is captured."""
    gc.collect()  # an earlier test's learner would keep them all
    captured, end = [], torch.cuda.CUDAGraph.capture_end
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "capture_end", lambda self: end(self) or captured.append(weakref.ref(self))
    )
    return captured


@pytest.mark.parametrize(
    ("name", "actions", "model", "settings"),
    [
        ("ppo", CHOICE, {}, ON_POLICY | {"epochs": 2, "clip": FALLING}),
        (
            "ppo",
            THROTTLE,
            {"memory": "lstm", "memory_size": 2, "sequence_steps": 2},
            ON_POLICY | {"epochs": 1},
        ),
        ("impala", CHOICE, {}, ON_POLICY),
        ("dqn", CHOICE, {}, REPLAY | {"priority_exponent": 0.5, "target_interval": 4}),
        ("sac", THROTTLE, {}, REPLAY),
        ("sac", THROTTLE, {"normalization": "batch"}, REPLAY | {"atoms": 11}),
        ("bc", CHOICE, {}, REPLAY | {"recording": "unused"}),
    ],
)
def test_graphs_give_the_result_of_eager_steps(name, actions, model, settings, cuda, graphs):
    results, settings = [], settings | {"learning_rate": FALLING, "model": model | {"hidden": [4]}}
    for compiles in (False, "auto"):
        learner = learner_for(name, actions, device=cuda.device, compile=compiles, **settings)
        for batch in range(3):
            train(learner, 23, env_steps=23 * batch)
        assert bool(graphs) == bool(compiles)
        results.append(weights_of(learner) | learner.metrics)
    torch.testing.assert_close(*results, **cuda.tolerance)


class Counting(asyncrl.ReplayAlgorithm):
    calls = 0

    def step(self, minibatch):
        self.calls += 1
        return {"grad_norm": self.optimizer.minimize(self.policy.network(minibatch).sum())}


@pytest.mark.parametrize(("compiles", "calls"), [("auto", 10), (True, 5)])
def test_a_users_step_is_captured_only_on_request(compiles, calls, cuda):
    learner = learner_for(Counting, device=cuda.device, compile=compiles, **REPLAY)
    train(learner, 40)
    assert learner.algorithm.calls == calls


class Exploring(asyncrl.ReplayAlgorithm):
    def loss(self, minibatch):
        noise = torch.randn(2, generator=self.noise, device=self.device)
        return (self.policy.network(minibatch) * noise).sum(), {}


def test_a_captured_step_may_use_the_algorithms_generator(cuda, graphs):
    train(learner_for(Exploring, device=cuda.device, compile=True, **REPLAY), 40)
    assert graphs


def test_a_users_module_is_captured_only_on_request(cuda, graphs):
    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x) * random.random()

    train(learner_for("ppo", device=cuda.device, model={"encoder": lambda space: Noisy(1, 2)}), 8)
    assert not graphs


@pytest.mark.parametrize(
    "read", [lambda _, loss: loss.item(), lambda _, loss: loss.cpu(), lambda self, _: self.gradient_steps]
)
def test_a_step_that_cannot_be_captured_runs_eagerly_and_says_so_once(read):
    class Waiting(asyncrl.ReplayAlgorithm):
        def step(self, minibatch):
            loss = self.policy.network(minibatch).sum()
            self.optimizer.minimize(loss)
            return {"value": read(self, loss)}

    algorithm = REPLAY | {"name": Waiting, "compile": True, "batch_steps": 32}
    assert asyncrl.run(config(toys.Constant, algorithm, 32, device="cuda")).updates == 8
    [warning] = logged("warning")
    assert "cannot be captured" in warning["message"]


@pytest.mark.parametrize(
    ("name", "env"), [("ppo", toys.Masked), ("ppo", toys.Pixels), ("dqn", toys.Pixels), ("sac", Aim)]
)
def test_training_on_a_gpu_frees_its_graphs_and_resumes_on_the_cpu(name, env, graphs):
    algorithm = {"name": name, "batch_steps": 16} | ({"epochs": 3} if name == "ppo" else REPLAY)
    algorithm |= {} if name == "ppo" else {"buffer_steps": 100}
    gc.disable()
    try:
        asyncrl.run(config(env, algorithm, 32, device="cuda"))
        assert {graph() for graph in graphs} == {None}
    finally:
        gc.enable()
    assert (logged("run_start")[0]["device"], logged("warning")) == ("cuda:0", [])
    assert asyncrl.run(config(env, algorithm, 48)).env_steps == 48


def test_a_graph_that_differs_from_the_eager_step_is_dropped(cuda):
    class Drifting(asyncrl.ReplayAlgorithm):
        calls = 0

        def loss(self, minibatch):
            self.calls += 1
            return self.policy.network(minibatch).square().sum() * self.calls, {}

    learner = learner_for(Drifting, device=cuda.device, compile=True, **REPLAY)
    with pytest.raises(pytest.fail.Exception, match="changes from call to call"):
        train(learner, 40)


def test_no_graph_is_freed_while_another_may_be_replayed(cuda, graphs):
    learners = [learner_for("dqn", device=cuda.device, **REPLAY) for _ in range(2)]
    for learner in learners:
        train(learner, 40)
    for learner in learners:
        assert [graph() is None for graph in graphs] == [False, False]
        learner.algorithm.step_executor.close()
    assert [graph() for graph in graphs] == [None, None]


def test_batches_of_changing_sizes_share_one_graph(cuda, graphs):
    learner = learner_for("ppo", device=cuda.device, epochs=3, minibatch_size=8)
    calls, step = [], learner.algorithm.step
    learner.algorithm.step = lambda minibatch: calls.append(len(minibatch["action"])) or step(minibatch)
    for steps in (89, 91, 93, 94):
        train(learner, steps)
    assert (len(graphs), calls.count(8), len(calls)) == (1, 5, 5 + 4 * 3 * 2)


def test_an_algorithms_state_stays_on_the_device(cuda):
    learner = learner_for("sac", THROTTLE, device=cuda.device, **REPLAY)
    state = learner.state()
    train(learner, 8)
    name = "critic_optimizer.momentum.0"
    assert (state[name].is_cuda, bool(state[name].any()), bool(learner.state()[name].any())) == (
        True,
        False,
        True,
    )


def test_large_samples_are_gathered_in_threads_with_the_same_result(cuda, monkeypatch):
    monkeypatch.setattr(replay, "_SAMPLE_BYTES", 1)
    results, threads = [], []
    for device in ("cpu", cuda.device):
        learner = learner_for("dqn", device=device, **REPLAY)
        gather = learner.algorithm._gather
        learner.algorithm._gather = lambda pick, gather=gather: (
            threads.append(current_thread()) or gather(pick)
        )
        train(learner, 40)
        results.append(weights_of(learner))
    torch.testing.assert_close(*results, **cuda.tolerance)
    assert [thread is current_thread() for thread in threads] == [True] * 10 + [False] * 10


def test_acting_replays_a_graph_for_a_range_of_sizes_ahead_of_the_learner(cuda, graphs):
    image = gymnasium.spaces.Box(0, 255, (6, 6, 1), np.uint8)
    weights = learner_for("ppo", observations=image, model={"memory": "lstm"}).policy.snapshot()
    on_cpu, on_gpu = (BatchedPolicy(asyncrl.Policy.restore(weights), 40) for _ in range(2))
    random = np.random.default_rng(0)

    def act():
        InferenceThread(small("unused", device="cuda"), None).adopt(on_gpu, may_capture=True)
        for rows in (3, 9, 1, 32, 7, 20, 40, 5):
            slots, masks = np.arange(rows), np.ones((rows, 2), bool)
            images = {"observation": random.integers(256, size=(rows, 6, 6, 1), dtype=np.uint8)}
            outputs = [
                each.act(slots, images | each.connect(slots, images, np.zeros(rows)), masks, None).outputs
                for each in (on_cpu, on_gpu)
            ]
            np.testing.assert_allclose(*outputs, atol=1e-4)
        return torch.cuda.current_stream().priority

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(act).result() < Capturer(cuda.device, print).stream.priority
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("env", "settings", "device"),
    [
        (toys.Constant, {}, "cpu"),
        (toys.Constant, {"algorithm": {"name": "dqn"}}, "cpu"),
        (toys.Constant, {"algorithm": {"name": "dqn"}, "model": {"hidden": [400, 400]}}, "cuda:0"),
        (toys.Constant, {"algorithm": {"name": Counting}}, "cuda:0"),
        (toys.Halves, {"algorithm": {"name": "dqn", "buffer_steps": 9}}, "cuda:0"),
    ],
)
def test_auto_leaves_small_networks_to_the_cpu(env, settings, device):
    algorithm = {"batch_steps": 4} | settings.get("algorithm", {})
    asyncrl.run(config(env, algorithm, 4, device="auto", model=settings.get("model", {})))
    assert logged("run_start")[0]["device"] == device


@pytest.mark.parametrize(("placement", "device"), [("process", "cuda"), ("ray", "cpu")])
def test_only_runners_on_the_learners_machine_may_use_its_gpu(placement, device):
    settings = small("CartPole-v1", device="cuda", runners={"placement": placement})
    assert Dispatcher(settings, Launchers(settings).training, None)._config.device == device


@pytest.mark.anyio
async def test_an_error_of_the_utilisation_gauge_ends_nothing(monkeypatch):
    class NVMLError(Exception):
        pass

    def utilization(device):
        raise NVMLError

    monkeypatch.setattr(torch.cuda, "utilization", utilization)
    async with asyncrl.open_trainer(small(toys.Constant, device="cuda", stop=FOREVER)) as trainer:
        progress = await next_event(trainer, "progress", lambda event: event.system)
    assert (progress.system.gpu_percent, progress.system.gpu_memory_mb is None) == (None, False)


def test_a_card_that_torch_has_no_kernels_for_is_passed_over(monkeypatch):
    ones = torch.ones

    def without_kernels(*shape, device="cpu", **options):
        if torch.device(device).type == "cuda":
            raise RuntimeError("CUDA error: no kernel image is available\nAnd some advice")
        return ones(*shape, **options)

    monkeypatch.setattr(torch, "ones", without_kernels)
    asyncrl.run(small(toys.Pixels, device="auto", algorithm={"batch_steps": 4}, stop={"env_steps": 4}))
    assert logged("run_start")[0]["device"] == "cpu"
    assert "(CUDA error: no kernel image is available), so the CPU" in logged("note")[0]["message"]
    with pytest.raises(asyncrl.ConfigError, match="no kernel image"):
        choose_device("cuda")


def test_a_deterministic_run_leaves_tf32_as_the_user_set_it(monkeypatch):
    seen, cudnn = [], torch.backends.cudnn

    class Looking(asyncrl.Algorithm):
        def update(self, batch, env_steps):
            seen.append((cudnn.allow_tf32, cudnn.deterministic))
            return {}

    monkeypatch.setattr(cudnn, "allow_tf32", False)
    asyncrl.run(
        config(toys.Constant, {"name": Looking, "batch_steps": 8}, 8, device="cuda", deterministic=True)
    )
    assert (seen, cudnn.deterministic) == ([(False, True)], False)


def test_an_env_may_ask_for_cuda_on_import_without_spoiling_it_for_the_hosts():
    def env():
        import os

        assert os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] == "1"
        return gymnasium.make("CartPole-v1")

    assert asyncrl.run(small(env)).env_restarts == 0


@pytest.mark.parametrize(("trained_on", "gpus", "used"), [("cpu", 1, 0), ("cuda", 1, 1), ("cuda", 0, 0)])
def test_eval_keeps_to_the_runs_device_if_it_is_there(trained_on, gpus, used, command, monkeypatch):
    asyncrl.run(
        small("tests.toys:Pixels", device=trained_on, algorithm={"batch_steps": 4}, stop={"env_steps": 4})
    )
    claimed = []
    monkeypatch.setattr(torch.cuda, "set_device", claimed.append)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert (command("eval", "run", "--episodes", "1")[0], len(claimed)) == (0, used)


def test_a_runner_process_captures_nothing_beside_a_users_algorithm(graphs):
    settings = config("CartPole-v1", {"name": Counting}, 4, device="cuda", runners={"placement": "process"})
    sent = Dispatcher(settings, Launchers(settings).training, None)._config
    batched = BatchedPolicy(asyncrl.Policy.restore(learner_for("ppo").policy.snapshot()), 1)

    def act():
        InferenceThread(sent, None).adopt(batched, may_capture=True)
        for _ in range(8):
            batched.act(np.arange(1), {"observation": np.ones((1, 1), "f")}, np.ones((1, 2), bool), None)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(act).result()
    assert not graphs
