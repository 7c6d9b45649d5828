"""Networks with batch or layer norm, and SAC's forms that use them."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import asyncrl
from asyncrl.compute.layers import BatchNorm, normalized_layers
from tests import toys
from tests.algorithms.parts import THROTTLE, columns, learner_for, train
from tests.algorithms.test_replay import Aim, config

QUICK = {"warmup_steps": 0, "batch_size": 8}
BATCH_NORM = {"hidden": [4], "normalization": "batch"}


def test_batch_norm_agrees_with_torchs_in_both_modes():
    ours, theirs = BatchNorm(2), nn.BatchNorm1d(2, eps=1e-3, momentum=0.01)
    rows = torch.randn(5000, 2, generator=torch.Generator().manual_seed(0)) * 3 + 7
    with torch.no_grad():
        for norm in (ours, theirs):
            norm.weight.fill_(2)
            norm.bias.fill_(-1)
    for is_training in (*[True] * 50, False):
        torch.testing.assert_close(*(n.train(is_training)(rows) for n in (ours, theirs)), atol=1e-2, rtol=0)


@pytest.mark.parametrize("rows", [[[5.0]], [[1e30], [-1e30]], [[np.nan], [0.0]]])
def test_no_batch_spoils_batch_norms_statistics(rows):
    norm = BatchNorm(1)
    norm(torch.tensor(rows))
    assert norm.eval()(torch.ones(1, 1)).item() == pytest.approx(1, abs=0.1)


def test_layer_norm_tells_a_small_input_from_a_large_one():
    network = learner_for("dqn", model={"hidden": [16], "normalization": "layer"}).policy.network
    small, large = network.actor.hidden[0](torch.tensor([[1.0], [2.0]]))
    assert (small - large).abs().max() > 0.1


def test_sac_keeps_the_norm_of_its_weights_as_they_turn():
    learner = learner_for("sac", THROTTLE, model=BATCH_NORM, learning_rate=0.1, **QUICK)
    layers = [*normalized_layers(learner.policy), *normalized_layers(learner.algorithm.critics)]
    before = layers[-1].linear.weight.clone()
    train(learner, 5)
    assert torch.cat([layer.linear.weight.norm(dim=1) for layer in layers]).tolist() == pytest.approx(
        [1] * 12
    )
    assert (layers[-1].linear.weight - before).abs().max() > 0.01


def test_sacs_batch_norm_sees_both_ends_of_each_transition_and_is_not_moved_by_the_actors_loss():
    algorithm = learner_for("sac", THROTTLE, model=BATCH_NORM).algorithm
    seen = []
    for critics in (algorithm.target.network, algorithm.critics):
        [layer, _] = normalized_layers(critics)
        layer.register_forward_pre_hook(lambda part, x: seen.append((part.training, x[0][:, 0].tolist())))
    block = columns(observation=[[1.0]], next_observation=[[2.0]], action=[[0.0]])
    algorithm.step(algorithm.prepare(block | columns(rewards=[0.0], discounts=[1.0], weights=[1.0])))
    assert seen == [(True, [2, 1]), (True, [1, 2]), (False, [1])]


def test_sac_learns_with_batch_norm_and_atoms():
    algorithm = {"name": "sac", "warmup_steps": 256, "learning_rate": 0.01, "batch_size": 64, "atoms": 21}
    model = {"hidden": [32], "normalization": "batch"}
    assert asyncrl.run(config(Aim, algorithm, 640, model=model, deterministic=True)).eval_return > -0.3


@pytest.mark.parametrize("normalization", ["batch", "layer"])
@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_a_normalised_policy_trains_resumes_and_exports(name, normalization):
    algorithm = {"name": name, "batch_steps": 32} | (QUICK if name == "dqn" else {})
    asyncrl.run(config(toys.Constant, algorithm, 32, model={"hidden": [4], "normalization": normalization}))
    asyncrl.run(config(toys.Constant, algorithm, 64, model={}))
    policy = asyncrl.load_policy("run")
    assert (policy.version, policy.policy_spec.model.normalization) == (2, normalization)
    Path("policy.pt2").write_bytes(asyncrl.export_policy(policy))
    exported = torch.export.load("policy.pt2").module()
    assert exported(torch.ones(1, 1)).item() == policy.act(np.ones(1, "f"))


def test_full_size_has_the_published_sizes_and_is_kept_on_a_resume():
    algorithm = {"name": "sac", "warmup_steps": 128}
    asyncrl.run(config(Aim, algorithm | {"full_size": True}, 64, model={}))
    asyncrl.run(config(Aim, algorithm, 128, model={}))
    kept = asyncrl.load_config("run/config.toml")
    assert (kept.model.hidden, kept.model.normalization) == ((256,) * 4, "batch")
    assert (kept.algorithm.atoms, kept.algorithm.updates_per_step, kept.algorithm.batch_size) == (101, 2, 256)
    critics = learner_for("sac", THROTTLE, model={"hidden": [3]}, full_size=True).algorithm.critics
    assert critics.heads[0].output.weight.shape == (101, 6)
    with pytest.raises(asyncrl.ConfigError, match=r"algorithm\.atoms = 1 cannot continue .* has 101"):
        asyncrl.run(config(Aim, algorithm | {"atoms": 1}, 192, model={}))
