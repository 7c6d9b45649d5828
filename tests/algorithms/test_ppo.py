import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import asyncrl
from asyncrl import End
from asyncrl.algorithms.batch import Batch, split
from asyncrl.policies.builtin_connectors import ToLearner
from tests import toys
from tests.algorithms.parts import learner_for
from tests.conftest import small
from tests.episodes.test_codec import make_chunks


def batch_of(chunks):
    return Batch.from_chunks(chunks, torch.device("cpu"))


@pytest.mark.parametrize("end", [None, *End])
def test_only_termination_stops_bootstrapping(end):
    ppo = learner_for("ppo", gamma=0.5, gae_lambda=1).algorithm
    policy = ppo.policy
    with torch.no_grad():
        policy.network.critic.layers.output.weight.fill_(1)  # the value is the observation
    chunks = make_chunks(
        [2, 0, 1], [end, End.CRASHED, None], np.float32([[1], [2], [8], [7], [3], [4]]), [1, 1, 1]
    )
    steps, _ = ppo.prepare(batch_of(chunks))
    returns = policy.network.critic.values(steps["value_targets"])
    assert returns.tolist() == pytest.approx([1.5, 1, 3] if end is End.TERMINATED else [3.5, 5, 3], abs=1e-5)
    # Changing the critic's units has left its values as they were.
    assert policy.network.critic.values(policy.network.critic(torch.tensor([[5.0]]))).item() == pytest.approx(
        5
    )


def test_each_step_is_trained_on_once_an_epoch_whatever_the_minibatch_size():
    ppo = learner_for("ppo", epochs=3, minibatch_size=4).algorithm
    seen, step = [], ppo.step
    ppo.step = lambda minibatch: seen.extend(minibatch["observation"][:, 0].tolist()) or step(minibatch)
    ppo.update(batch_of(make_chunks([4, 6], [None, None], np.arange(12, dtype="f")[:, None])), 0)
    assert sorted(seen) == sorted([0, 1, 2, 3, 5, 6, 7, 8, 9, 10] * 3)


def test_rewards_can_be_clipped_for_the_learner():
    chunks = make_chunks([3], [None], np.zeros((4, 1), "f"), [-5, 0.5, 7])
    config = small(
        "unused",
        algorithm={"clip_rewards": True},
        connectors={"to_learner": {"name": "scale_rewards", "factor": 0.5}},
    )
    assert ToLearner(config).transform(chunks).rewards.tolist() == [-1, 0.25, 1]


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
    _, output = policy.network(policy.from_env({"observation": torch.ones(1, 1)}), with_values=True)
    assert policy.network.critic.values(output).item() == pytest.approx(value, rel=0.02)


def test_its_settings_may_have_their_name_in_any_case():
    assert asyncrl.PPO(name="PPO").algorithm_class().Settings is asyncrl.PPO


@given(st.integers(1, 300), st.integers(1, 40))
def test_minibatches_are_full_but_for_the_last_two_which_are_not_tiny(rows, size):
    parts = [part["row"].tolist() for part in split({"row": torch.arange(rows)}, size)]
    assert [row for part in parts for row in part] == list(range(rows))
    assert (len(parts), {len(part) for part in parts[:-2]} - {size}) == (-(-rows // size), set())
    assert all(min(rows, size) // 2 <= len(part) <= size for part in parts)
