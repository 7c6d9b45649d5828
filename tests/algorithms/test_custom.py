"""Users' own algorithms and torch code behave as in any torch program."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import asyncrl
from asyncrl.runs.checkpoints.files import Checkpoints
from tests import toys
from tests.algorithms.parts import CHOICE, THROTTLE, learner_for, random_chunks, train, weights_of
from tests.algorithms.test_replay import Aim, config
from tests.cli import test_cli
from tests.conftest import ROOT, logged

TD3 = f"{ROOT}/scripts/examples/td3.py:TD3"
CATEGORICAL = "tests.algorithms.categorical_dqn:CategoricalDQN"
QUICK = {"warmup_steps": 0, "batch_size": 8}

command = test_cli.command


def stored_state(run_dir):
    [policy] = Checkpoints(Path(run_dir)).latest(pytest.fail).policies.values()
    return {name: array.view().copy() for name, array in (policy.state | policy.algorithm).items()}


@pytest.mark.parametrize(("name", "env", "least"), [(TD3, Aim, -0.3), (CATEGORICAL, toys.Masked, 4)])
def test_it_learns_resumes_evaluates_and_exports(name, env, least, command):
    algorithm = {"name": name, "warmup_steps": 256, "learning_rate": 0.005, "batch_size": 64, "gamma": 0.5}
    env, states = f"{env.__module__}:{env.__name__}", []
    for steps in (640, 640, 1024):
        summary = asyncrl.run(config(env, algorithm, steps, deterministic=True))
        states.append(stored_state("run"))
    np.testing.assert_equal(states[0], states[1])
    assert summary.eval_return >= least
    assert states[2]["gradient_steps"] == 768
    with pytest.raises(asyncrl.ConfigError, match=r"algorithm\.head .*allow_imports"):
        asyncrl.load_policy("run")
    assert asyncrl.export_policy(asyncrl.load_policy("run", allow_imports=True))
    assert command("eval", "run", "--episodes", "1")[0] == 0


@pytest.mark.parametrize(("name", "env"), [(TD3, Aim), (CATEGORICAL, toys.Masked)])
def test_it_gives_the_same_result_on_a_gpu(name, env, cuda):
    algorithm = {"name": name, "batch_steps": 16, "updates_per_step": 0.25} | QUICK
    if name == TD3:
        algorithm["target_noise"] = 0  # a real GPU has other random numbers
    for device in ("cpu", "cuda"):
        for steps in (32, 48):
            settings = {"device": device, "run_dir": device, "evaluation": {"interval_steps": 0}}
            asyncrl.run(config(env, algorithm, steps, deterministic=True, **settings))
    torch.testing.assert_close(stored_state("cpu"), stored_state("cuda"), **cuda.tolerance)


def test_a_head_that_has_changed_cannot_continue_a_run():
    asyncrl.run(config(toys.Masked, {"name": CATEGORICAL}, 128))
    with pytest.raises(asyncrl.ConfigError, match=r"algorithm\.head = .* cannot continue"):
        asyncrl.run(config(toys.Masked, {"name": CATEGORICAL, "largest_value": 5}, 256))


def with_batch_norm(space):
    return nn.Sequential(nn.Linear(1, 3), nn.BatchNorm1d(3), nn.Dropout(0.1))


@pytest.mark.parametrize(("name", "actions"), [(TD3, THROTTLE), (CATEGORICAL, CHOICE), ("sac", THROTTLE)])
def test_a_restored_algorithm_takes_the_step_that_the_first_would_have(name, actions):
    model = {"encoder": lambda space: with_batch_norm(space)[:2]}
    first, second = (learner_for(name, actions, model=model, **QUICK) for _ in range(2))
    train(first, 3)
    second.policy.load(first.policy.snapshot())
    second.restore(first.state())
    block = {key: torch.linspace(0, 1, 4)[:, None] for key in ("observation", "next observation", "action")}
    block |= dict.fromkeys(("rewards", "discounts", "weights"), torch.ones(4))
    block |= {"action": torch.tensor([0, 1, 1, 0])} if actions is CHOICE else {}
    for algorithm in (first.algorithm, second.algorithm):
        algorithm.noise.manual_seed(0)
        for _ in range(2):
            algorithm.gradient_step(algorithm.prepare(block))
    np.testing.assert_equal(weights_of(first), weights_of(second))


def test_batch_norm_learns_in_sacs_critics_and_reaches_their_targets():
    learner = learner_for("sac", THROTTLE, model={"encoder": with_batch_norm}, **QUICK)
    train(learner, 3)
    algorithm = learner.algorithm
    online, target = (critics.encoder.module[1] for critics in (algorithm.critics, algorithm.target.network))
    assert (online.training, target.training, online.num_batches_tracked > 0) == (True, False, True)
    assert target.running_mean.tolist() == online.running_mean.tolist() != [0, 0, 0]


@pytest.mark.parametrize(("name", "settings"), [("ppo", {"epochs": 3}), ("dqn", QUICK)])
def test_batch_norm_learns_only_in_gradient_steps(name, settings):
    learner = learner_for(name, model={"encoder": with_batch_norm}, **settings)
    train(learner, 12)
    assert learner.policy.network.encoder.module[1].num_batches_tracked == 3


class Plain(asyncrl.Algorithm):
    """Moves the outputs towards 1, and a parameter of its own in a list. The first starts late."""

    def __init__(self, setup):
        super().__init__(setup)
        self.extras = [nn.Parameter(torch.zeros(()))]
        self.extra_optimizer = torch.optim.SGD(self.extras, lr=1)

    def update(self, batch, env_steps):
        self.extra_optimizer.zero_grad()
        (-self.extras[0]).backward()
        self.extra_optimizer.step()
        if self.extras[0] <= 6:
            return {}
        self.policy.network.zero_grad()
        loss = (self.policy.network(batch.inputs) - 1).square().mean()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss.item()}


def test_zero_grad_works_and_an_optimizer_may_be_left_idle():
    learner = learner_for(Plain, learning_rate=0.05)
    for _ in range(60):
        train(learner, 8)
    assert (learner.metrics["loss"] < 0.01, learner.state()["extras.0"]) == (True, 60)


def test_a_metric_is_averaged_over_the_steps_that_gave_it():
    class EveryThird(asyncrl.ReplayAlgorithm):
        def step(self, minibatch):
            return {} if self.gradient_steps % 3 else {"count": self.gradient_steps}

    learner = learner_for(EveryThird, **QUICK)
    train(learner, 20)
    assert learner.metrics["count"] == pytest.approx(9)


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_an_encoder_of_another_dtype_trains_and_resumes(name, dtype):
    def encoder(space):
        return nn.Linear(1, 3, dtype=dtype)

    algorithm = {"name": name, "batch_steps": 32, "learning_rate": 0.05} | ({} if name == "ppo" else QUICK)
    weights = []
    for steps in (32, 64):
        settings = config(
            Aim if name == "sac" else toys.Constant, algorithm, steps, model={"encoder": encoder}
        )
        asyncrl.run(settings)
        weights.append(asyncrl.load_policy("run", config=settings).network.encoder.module.bias)
    assert (weights[1].dtype, weights[0].equal(weights[1]), logged("warning")) == (dtype, False, [])


def test_hooks_on_built_in_modules_fire_in_training_and_in_acting():
    learner = learner_for("ppo", model={"hidden": [4], "normalize_observations": True})
    acting = asyncrl.Policy.restore(learner.policy.snapshot())
    for root, use in ((learner.policy.network, lambda: train(learner, 8)), (acting, lambda: acting.act([0]))):
        fired = set()
        for name, module in root.named_modules():
            module.register_forward_hook(lambda *_, name=name, fired=fired: fired.add(name))
        use()
        expected = {"", "encoder", "encoder.parts.0", "actor", "actor.hidden.0", "actor.output"}
        assert {name.removeprefix("network").lstrip(".") for name in fired} >= expected
    assert "from_env.connectors.0" in fired


class MovesItsWeights(nn.Linear):
    """As cuDNN's `flatten_parameters` does."""

    def forward(self, x):
        self.weight.data = self.weight.data.clone()
        return super().forward(x)


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_a_module_that_moves_its_weights_trains(name, cuda):
    model = {"encoder": lambda space: MovesItsWeights(1, 3)}
    learner = learner_for(name, device=cuda.device, model=model, **(QUICK if name == "dqn" else {}))
    before = learner.policy.snapshot().state["network.encoder.module.weight"]
    train(learner, 8)
    assert (learner.policy.snapshot().state["network.encoder.module.weight"] != before).all()


def test_a_new_encoder_scales_pixels_as_the_policys_does():
    learner = learner_for("sac", THROTTLE, observations=spaces.Box(0, 255, (6, 6, 1), np.uint8), **QUICK)
    chunks = random_chunks(learner, 2)
    chunks.observations["observation"] = np.full((3, 6, 6, 1), 4, np.uint8)
    learner.learn(chunks, 0, 2)
    for critics in (learner.algorithm.critics, learner.algorithm.target.network):
        assert critics.encoder.parts[0].scale == 0.25


class Idioms(asyncrl.Algorithm):
    def __init__(self, setup):
        super().__init__(setup)
        self.log_alpha = torch.zeros(1, requires_grad=True)
        self.critics = []
        self.critics.append(nn.Linear(1, 1))
        self.optimizer = torch.optim.SGD([self.log_alpha, self.critics[0].bias], lr=1)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 3], 0.5)

    def update(self, batch, env_steps):
        self.optimizer.zero_grad()
        (-self.log_alpha - self.critics[0].bias).backward()
        self.optimizer.step()
        self.scheduler.step()
        return {}


def test_a_bare_tensor_an_appended_module_and_a_scheduler_are_restored():
    first, second = learner_for(Idioms), learner_for(Idioms)
    bias = first.algorithm.critics[0].bias.item()
    for _ in range(2):
        train(first, 1)
    second.restore(first.state())
    for _ in range(2):
        train(second, 1)
    moved = second.algorithm.log_alpha.item(), second.algorithm.critics[0].bias.item() - bias
    assert moved == pytest.approx([1 + 0.5 + 0.5 + 0.25] * 2)
