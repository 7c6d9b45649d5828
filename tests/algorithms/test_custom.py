"""Users' own algorithms and torch code behave as in any torch program."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import asyncrl
from asyncrl.policies.heads import Head, QHead
from asyncrl.runs.checkpoints.files import Checkpoints
from tests import toys
from tests.algorithms.parts import CHOICE, THROTTLE, learner_for, random_chunks, set_layer, train, weights_of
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


def test_a_module_that_overrides_train_is_told_of_each_change_of_mode():
    seen = set()

    class Noisy(nn.Linear):
        def train(self, mode=True):
            self.is_noisy = mode
            return super().train(mode)

        def forward(self, x):
            seen.add((torch.is_grad_enabled(), self.is_noisy))
            return super().forward(x)

    train(learner_for("ppo", model={"encoder": lambda space: Noisy(1, 2)}), 8)
    assert seen == {(True, True), (False, False)}


def test_an_optimizer_may_be_made_before_its_module_is_on_the_gpu(cuda):
    class Early(asyncrl.Algorithm):
        def __init__(self, setup):
            super().__init__(setup)
            critic = nn.Linear(1, 1)
            self.critic_optimizer = self.new_optimizer(critic.parameters())
            self.critic = critic

        def update(self, batch, env_steps):
            return {"grad_norm": self.critic_optimizer.minimize(self.critic.bias.sum())}

    learner = learner_for(Early, device=cuda.device)
    train(learner, 1)
    assert learner.metrics["grad_norm"] == 1


class Halving(asyncrl.Algorithm):
    def __init__(self, setup):
        super().__init__(setup)
        self.weight = nn.Parameter(torch.ones(1))
        self.by_hand = torch.optim.SGD([self.weight], lr=self.settings.learning_rate)
        self.on_schedule = torch.optim.Adam([self.weight], lr=self.learning_rate)
        self.second_order = torch.optim.LBFGS([self.weight], max_iter=2)

    def state(self):
        return super().state() | {"by_hand.steps.0": self.weight}

    def update(self, batch, env_steps):
        def closure():
            self.second_order.zero_grad()
            (loss := self.weight.pow(4).sum()).backward()
            return loss

        self.second_order.step(closure)
        self.by_hand.param_groups[0]["lr"] /= 2
        return {}


@pytest.mark.parametrize(("setting", "rate"), [(0.4, 0.1), (0.6, 0.3)])
def test_a_rate_that_was_set_by_hand_goes_on_unless_its_setting_has_changed(setting, rate):
    first, second = learner_for(Halving, learning_rate=0.4), learner_for(Halving, learning_rate=setting)
    train(first, 1)
    second.restore(first.state())
    train(second, 1)
    assert second.algorithm.by_hand.param_groups[0]["lr"] == rate
    assert second.algorithm.on_schedule.param_groups[0]["lr"] is second.algorithm.learning_rate


def test_building_a_built_in_algorithm_leaves_the_global_generator_alone(monkeypatch):
    monkeypatch.setattr(torch.random, "fork_rng", pytest.fail)
    learner_for("sac", THROTTLE)


def test_a_subclass_may_hold_another_policy_and_use_common_names(cuda):
    teacher = learner_for("ppo", model={"normalize_observations": True}).policy.snapshot()

    class Student(asyncrl.ReplayAlgorithm):
        def __init__(self, setup):
            super().__init__(setup)
            self.teacher = asyncrl.Policy.restore(teacher)
            self.registry, self.executor, self.gradient_steps = {}, None, 0

        def step(self, minibatch):
            self.gradient_steps += 1
            return {}

    learner = learner_for(Student, device=cuda.device, **QUICK)
    train(learner, 3)
    assert (learner.algorithm.gradient_steps, learner.algorithm.teacher.act([0.0]) in (0, 1)) == (3, True)
    assert not [name for name in learner.state() if "teacher" in name]


def test_a_bfloat16_target_follows_in_steps_below_its_precision():
    original = nn.Linear(1, 1, dtype=torch.bfloat16)
    set_layer(original, [1.0], 1.0)
    target = asyncrl.Target(original)
    set_layer(original, [1.25], 1.25)
    for _ in range(200):
        target.follow(0.005)
    assert target.network.bias.item() == pytest.approx(1.25 - 0.25 * 0.995**200, abs=0.01)


def test_an_optimizer_that_only_ever_has_bad_gradients_fails_the_run_though_it_is_often_idle():
    class EveryOther(asyncrl.Algorithm):
        def update(self, batch, env_steps):
            if env_steps % 16:
                self.optimizer.minimize(self.policy.network(batch.inputs).sum() * torch.nan)
            return {}

    with pytest.raises(asyncrl.TrainingError, match="not finite"):
        asyncrl.run(config(toys.Constant, {"name": EveryOther, "batch_steps": 8}, 160))
    assert len(logged("warning")) == 1


@pytest.mark.parametrize("chosen", [Head, QHead])
def test_a_policy_with_one_of_our_heads_loads_without_imports(chosen):
    class Idle(asyncrl.Algorithm):
        class Settings(asyncrl.AlgorithmSettings, frozen=True, kw_only=True):
            head = chosen

        def update(self, batch, env_steps):
            return {}

    asyncrl.run(config(toys.Masked, {"name": Idle, "batch_steps": 8}, 8))
    assert asyncrl.load_policy("run").is_built_in


def test_a_head_from_a_file_reaches_a_runner_in_another_process():
    settings = {"runners": {"placement": "process"}, "evaluation": {"interval_steps": 0}}
    assert asyncrl.run(config(Aim, {"name": TD3}, 128, **settings)).env_steps == 128


def test_a_scheduler_follows_a_learning_rate_that_has_changed_and_the_metric_follows_it():
    class Decaying(asyncrl.Algorithm):
        def __init__(self, setup):
            super().__init__(setup)
            self.sgd = torch.optim.SGD(self.policy.network.parameters(), self.settings.learning_rate)
            self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.sgd, lambda steps: 1 / (1 + steps))

        def update(self, batch, env_steps):
            self.sgd.step()
            self.scheduler.step()
            return {}

    first, second = (learner_for(Decaying, learning_rate=rate) for rate in (0.1, 0.6))
    train(first, 1)
    second.restore(first.state())
    train(second, 1)
    assert second.metrics["learning_rate"] == pytest.approx(0.6 / 3)


def test_a_module_that_is_made_too_late_to_be_restored_is_named():
    class Late(asyncrl.Algorithm):
        def update(self, batch, env_steps):
            self.critic = getattr(self, "critic", nn.Linear(1, 1))
            return {}

    for steps in (8, 16):
        asyncrl.run(config(toys.Constant, {"name": Late, "batch_steps": 8}, steps))
    [warning] = logged("warning")
    assert "critic" in warning["message"]


class TooNarrow(QHead):
    def layers(self, features, outputs, model):
        return nn.Linear(features, 1)


class NarrowSettings(asyncrl.ReplaySettings, frozen=True, kw_only=True):
    head = TooNarrow


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"Settings": NarrowSettings}, r"head's layers .*\(batch, 2\).*\(2, 1\)"),
        ({"Settings": asyncrl.AlgorithmSettings}, "Mine.Settings .*ReplaySettings"),
        ({}, "Mine must define"),
        ({"loss": lambda *_: torch.zeros(())}, "Mine.loss must return"),
        ({"step": lambda *_: None}, "must return a dict"),
        ({"step": lambda *_: {"odd": None}}, "must return a dict.*odd"),
        ({"state": lambda _: {"count": torch.tensor(0)}}, "count"),
        ({"state": lambda _: {"count": 0}}, "count"),
    ],
)
def test_a_mistake_in_an_algorithm_is_named(members, message):
    algorithm = type("Mine", (asyncrl.ReplayAlgorithm,), members)
    with pytest.raises(asyncrl.ConfigError, match=message):
        train(learner_for(algorithm, **({} if "Settings" in members else QUICK)), 1)


@pytest.mark.parametrize("metrics", [None, {"many": torch.zeros(2)}])
def test_an_update_must_return_scalars(metrics):
    algorithm = type("Mine", (asyncrl.Algorithm,), {"update": lambda *_: metrics})
    with pytest.raises(asyncrl.ConfigError, match=r"must return a dict|many"):
        train(learner_for(algorithm), 1)
