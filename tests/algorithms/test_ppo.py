import numpy as np
import pytest
import torch
from gymnasium import spaces
from msgspec.structs import replace

import asyncrl
from asyncrl import End
from asyncrl.algorithms.batch import Batch
from asyncrl.algorithms.optimizer import Optimizer
from asyncrl.algorithms.ppo import PPO
from asyncrl.envs.spaces import describe
from asyncrl.policies.to_learner import ToLearner
from asyncrl.policies.weights import Design
from tests import toys
from tests.conftest import logged, small
from tests.episodes.test_codec import make_chunks

SPEC = describe(spaces.Box(-9, 9, (1,), np.float32), spaces.Discrete(2))
CPU = torch.device("cpu")
cuda = pytest.mark.usefixtures("cuda")


def learner(device=CPU, hidden=(), **settings):
    algorithm = asyncrl.PPO(**settings).resolved(images=False, atari=False)
    config = asyncrl.Config(env="unused", algorithm=algorithm, model={"hidden": hidden})
    policy = asyncrl.Policy(SPEC, Design.of(config), 0)
    policy.unfreeze(device)
    return policy, PPO(asyncrl.Setup(config, policy, device, 0, 0, pytest.fail))


def batch_of(chunks, device=CPU):
    return Batch.from_chunks(chunks, device)


def random_chunks(steps, seed=0):
    random = np.random.default_rng(seed)
    return make_chunks(
        [steps], [None], random.normal(size=(steps + 1, 1)).astype("f"), random.normal(size=steps)
    )


@pytest.mark.parametrize("end", [None, *End])
def test_only_termination_stops_bootstrapping(end):
    policy, ppo = learner(gamma=0.5, gae_lambda=1)
    with torch.no_grad():
        policy.network.critic.layers.output.weight.fill_(1)  # the value is the observation
    chunks = make_chunks(
        [2, 0, 1], [end, End.CRASHED, None], np.float32([[1], [2], [8], [7], [3], [4]]), [1, 1, 1]
    )
    steps, _ = ppo.prepare(batch_of(chunks), clip=0.2)
    returns = policy.network.critic.values(steps["value_targets"])
    assert returns.tolist() == pytest.approx([1.5, 1, 3] if end is End.TERMINATED else [3.5, 5, 3], abs=1e-5)
    # Changing the critic's units has left its values as they were.
    assert policy.network.critic.values(policy.network.critic(torch.tensor([[5.0]]))).item() == pytest.approx(
        5
    )


def test_lagged_steps_are_weighted_by_how_likely_they_are_now():
    chunks = random_chunks(4)
    on_policy, _ = learner()[1].prepare(batch_of(chunks), 0.2)
    lagged, _ = learner()[1].prepare(
        batch_of(replace(chunks, log_probs=chunks.log_probs - np.log(2, dtype="f"))), 0.2
    )
    torch.testing.assert_close(lagged["advantages"], 2 * on_policy["advantages"])


def test_each_step_is_trained_on_once_an_epoch_whatever_the_minibatch_size():
    _, ppo = learner(epochs=3, minibatch_size=4)
    seen, step = [], ppo.gradient_step
    ppo.gradient_step = lambda minibatch: (
        seen.extend(minibatch["observation"][:, 0].tolist()) or step(minibatch)
    )
    ppo.update(batch_of(make_chunks([4, 6], [None, None], np.arange(12, dtype="f")[:, None])), 0)
    assert sorted(seen) == sorted([0, 1, 2, 3, 5, 6, 7, 8, 9, 10] * 3)


def test_rewards_can_be_clipped_for_the_learner():
    chunks = make_chunks([3], [None], np.zeros((4, 1), "f"), [-5, 0.5, 7])
    config = small(
        "unused",
        algorithm={"clip_rewards": True},
        connectors={"to_learner": {"name": "scale_rewards", "factor": 0.5}},
    )
    assert ToLearner(config).rework(chunks).rewards.tolist() == [-1, 0.25, 1]


def test_the_optimizer_is_adam_with_clipping():
    ours, theirs = (torch.nn.Parameter(torch.tensor([1.0, -2.0, 3.0])) for _ in range(2))
    optimizer, reference = Optimizer([ours], max_grad_norm=3), torch.optim.Adam([theirs], lr=0.3, eps=1e-5)
    optimizer.learning_rate.fill_(0.3)
    for _ in range(10):
        optimizer.minimize(ours.square().sum())
        reference.zero_grad()
        theirs.square().sum().backward()
        torch.nn.utils.clip_grad_norm_([theirs], 3)
        reference.step()
    torch.testing.assert_close(ours, theirs)


@cuda
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_gradient_that_is_not_finite_is_skipped(poison, device):
    weights = torch.nn.Parameter(torch.ones(3, device=device))
    optimizer = Optimizer([weights], max_grad_norm=1)
    optimizer.learning_rate.fill_(0.1)
    optimizer.minimize((weights * poison).sum())
    assert (weights.tolist(), optimizer.steps.item()) == ([1, 1, 1], 0)
    optimizer.minimize(weights.sum())
    assert weights.tolist() == pytest.approx([0.9] * 3, abs=1e-4)


@pytest.mark.parametrize(("terminates", "value"), [(False, 10), (True, 1)])
def test_a_constant_envs_value(terminates, value):
    config = small(
        toys.Constant,
        env_config={"length": 1 if terminates else 5, "terminates": terminates},
        deterministic=True,
        algorithm={"gamma": 0.9, "epochs": 4, "learning_rate": 0.01},
        runners={"env_mode": "inline"},
        stop={"env_steps": 64 * 80},
    )
    asyncrl.run(config)
    policy = asyncrl.load_policy("run")
    _, output = policy.network.with_critic(policy.from_env({"observation": torch.ones(1, 1)}))
    assert policy.network.critic.values(output).item() == pytest.approx(value, rel=0.02)


@cuda
def test_the_captured_update_matches_the_eager_one():
    device, results = torch.device("cuda"), []
    for capture in (True, False):
        schedule = [[0, 0.01], [400, 0.0]]
        policy, ppo = learner(device, (32,), minibatch_size=32, learning_rate=schedule, entropy_coef=schedule)
        ppo.gradient_step.capture = capture
        for update in range(3):
            ppo.learn(random_chunks(101, update), update * 101, 101)
        assert ppo.gradient_step.graphs == (2 if capture else 0)
        results.append(policy.snapshot().state)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@cuda
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", toys.Masked, toys.Pixels])
def test_training_on_a_gpu_and_resuming_on_the_cpu(env):
    settings = {"algorithm": {"epochs": 4}, "evaluation": {"interval_steps": 128, "duration": 2}}
    assert asyncrl.run(small(env, device="auto", **settings)).updates == 4
    assert [event["device"] for event in logged("run_start")] == ["cuda:0"]
    assert not logged("warning")
    assert asyncrl.run(small(env, stop={"env_steps": 320}, **settings)).updates == 5


def test_steps_are_told_from_skipped_ones_beyond_what_a_float_counts():
    weights = torch.nn.Parameter(torch.ones(3))
    optimizer = Optimizer([weights], max_grad_norm=1)
    optimizer.steps.fill_(2**24)
    for poison, skipped in ((1, False), (torch.nan, True)):
        optimizer.begin_batch()
        optimizer.minimize((weights * poison).sum())
        assert optimizer.all_skipped == skipped
