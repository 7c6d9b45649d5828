import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import asyncrl
from asyncrl.compute.tensors import to_tensors
from asyncrl.envs.spaces import describe
from asyncrl.envs.validation import flat_mask
from asyncrl.policies import networks
from asyncrl.policies.batched import BatchedPolicy
from asyncrl.policies.networks import Cnn
from asyncrl.policies.weights import PolicySpec
from tests import toys
from tests.algorithms.parts import learner_for
from tests.conftest import logged, small
from tests.episodes.test_codec import make_chunks

VECTOR = Box(-1, 1, (3,))
OBSERVATIONS = [
    Box(-np.inf, np.inf, (), np.float64),
    Box(0, 9, (2, 3), np.int16),
    Box(0, 1, (2,), bool),
    Box(0, 9, (2,), np.uint16),
    Box(-1, 1, (2,), np.float16),
    Box(0, 255, (3, 40, 36), np.uint8),
    Box(0, 1, (7, 7, 3), np.float32),
    Box(-np.inf, np.inf, (2, 13, 13), np.float64),
    Box(0, 255, (2, 16, 16, 3), np.uint8),
    Box(0, 255, (32, 32), np.uint8),
    Discrete(3, start=-1),
    MultiDiscrete([[2, 3], [4, 5]], start=[[1, 1], [0, -2]]),
    MultiBinary((2, 2)),
    Dict(b=Tuple([Discrete(2), VECTOR]), a=Dict(image=Box(0, 255, (8, 8, 1), np.uint8))),
]
ACTIONS = [
    Box(np.float32([0.1, -5]), np.float32([0.3, 100])),
    Box(-1, 1, (), np.float64),
    Box(-np.inf, np.inf, (2, 2)),
    Box(3, np.inf, (2,)),
    Box(-3, 3, (2,), np.int32),
    Discrete(3, start=5),
    Discrete(1),
    MultiDiscrete([[2, 5], [3, 1]], dtype=np.int32, start=[[1, 0], [0, -1]]),
    MultiBinary(3),
    Dict(move=VECTOR, pick=Tuple([Discrete(2), MultiDiscrete([2, 3])])),
]


def policy_for(observation_space, action_space):
    return asyncrl.Policy(describe(observation_space, action_space), PolicySpec(), 0)


@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [(space, ACTIONS[index % len(ACTIONS)]) for index, space in enumerate(OBSERVATIONS)],
    ids=lambda space: type(space).__name__,
)
def test_every_kind_of_space_trains_and_acts(observation_space, action_space):
    env_config = {"observation_space": observation_space, "action_space": action_space}
    config = small(
        toys.Sampled, env_config=env_config, faults={"restart_envs": False}, stop={"env_steps": 128}
    )
    assert asyncrl.run(config).episode_return == 4
    assert None not in logged("progress")[-1]["metrics"].values()
    for greedy in (True, False):
        toys.assert_fits(
            action_space, asyncrl.load_policy("run").act(observation_space.sample(), greedy=greedy)
        )


@pytest.mark.parametrize("space", [spaces.Text(5), spaces.Sequence(Discrete(2)), Dict()])
def test_another_space_is_refused_by_name(space):
    env_config = {"observation_space": Dict(odd=Tuple([space])), "action_space": Discrete(2)}
    with pytest.raises(asyncrl.ConfigError, match=r"observation\['odd'\]\[0\] is .*use Box, Discrete"):
        asyncrl.run(small(toys.Sampled, env_config=env_config, runners={"env_mode": "inline"}))


def test_both_channel_orders_give_the_same_features():
    first, last = (
        policy_for(Box(0, 255, shape, np.uint8), Discrete(2)) for shape in [(3, 40, 50), (40, 50, 3)]
    )
    assert isinstance(first.network.encoder.parts[0], Cnn)
    pixels = torch.randint(256, (2, 3, 40, 50), dtype=torch.uint8)
    torch.testing.assert_close(
        first.network({"observation": pixels}), last.network({"observation": pixels.movedim(1, 3)})
    )


def test_a_cnn_learns():
    settings = {
        "algorithm": {"epochs": 4},
        "evaluation": {"interval_steps": 10_000},
        "stop": {"env_steps": 512},
    }
    assert asyncrl.run(small(toys.Halves, deterministic=True, **settings)).eval_return == 1


def test_draws_agree_with_their_log_probabilities():
    distribution = policy_for(VECTOR, Tuple([MultiDiscrete([2, 3]), Box(-1, 1, (1,))])).distribution
    outputs = torch.tensor([[0.0, 1.0, 2.0, 0.0, 1.0, 0.25]]).repeat(20_000, 1)
    outputs = distribution.masked(outputs, torch.tensor([[True, True, False, True, True]]))
    samples = to_tensors(distribution.sample(outputs, distribution.noise(20_000, np.random.default_rng(0))))
    choices, numbers = samples["action[0]"], samples["action[1]"][:, 0]
    likely = 1 / (1 + np.exp(-1))
    assert choices.float().mean(0).tolist() == pytest.approx([likely, 1 + likely], abs=0.01)
    assert (numbers.mean().item(), numbers.std().item()) == pytest.approx((0.25, 0.5), abs=0.01)
    coin, normal = torch.distributions.Bernoulli(likely), torch.distributions.Normal(0.25, 0.5)
    expected = coin.log_prob(choices - torch.tensor([0.0, 1.0])).sum(1) + normal.log_prob(numbers)
    torch.testing.assert_close(distribution.log_prob(outputs, samples), expected.float())
    assert distribution.entropy(outputs)[0].item() == pytest.approx(2 * coin.entropy() + normal.entropy())


def test_float64_is_normalised_before_it_is_narrowed():
    policy = policy_for(Box(-np.inf, np.inf, (1,), np.float64), Discrete(2))
    for low, high in ((-1, -1), (1, 1)):
        policy.learn(make_chunks([2], [None], 1e9 + np.array([[low], [high], [77]])))
    inputs = policy.from_env({"observation": 1e9 + torch.tensor([[-1], [0.5]], dtype=torch.float64)})[
        "observation"
    ]
    assert (inputs.dtype, inputs[:, 0].tolist()) == (torch.float32, pytest.approx([-1, 0.5], abs=1e-4))


@pytest.mark.parametrize("where", ["observation", "info"])
def test_masks_hold_while_a_masked_env_is_learned(where):
    config = small(
        toys.Masked,
        env_config={"where": where},
        deterministic=True,
        algorithm={"epochs": 4, "learning_rate": 0.005, "gamma": 0},
        faults={"restart_envs": False},
        evaluation={"interval_steps": 1000},
        stop={"env_steps": 2000},
    )
    assert asyncrl.run(config).eval_return == 4
    env, policy = toys.Masked(where), asyncrl.load_policy("run")
    observation, info = env.reset(seed=0)
    env.mask[:] = np.arange(4) == (env.target + 1) % 4
    assert policy.act(observation, info) == (env.target + 1) % 4 + 2
    env.mask[:] = 0
    with pytest.raises(ValueError, match="action_mask is empty"):
        policy.act(observation, info)


def test_an_empty_mask_on_a_live_step_is_named():
    with pytest.raises(asyncrl.EnvError, match="action_mask is empty"):
        asyncrl.run(small(toys.Masked, env_config={"empty_at": 2}, faults={"restart_envs": False}))


@pytest.mark.parametrize(
    "mask",
    [[1, 1, 0, 1, 1, 0, 0], {"b": ([0, 1], [1, 0, 0])}, {"a": [1, 1], "b": np.array([0, 1, 1, 0, 0])}],
)
def test_the_forms_of_a_mask(mask):
    spec = describe(VECTOR, Dict(b=MultiDiscrete([2, 3]), a=Discrete(2), c=VECTOR))
    assert flat_mask(spec, mask).tolist() == [1, 1, 0, 1, 1, 0, 0]


def test_act_names_what_is_wrong_with_an_observation():
    with pytest.raises(ValueError, match=r"shape \(2,\), and its space says \(3,\)"):
        policy_for(VECTOR, Discrete(2)).act([1, 2])


def test_many_images_are_encoded_in_parts_with_the_same_result(monkeypatch):
    space = spaces.Box(0, 255, (6, 6, 1), np.uint8)
    network = learner_for("ppo", observations=space).policy.network
    images = {"observation": torch.randint(256, (7, 6, 6, 1), generator=torch.Generator().manual_seed(0))}
    whole, sizes = network(images), []
    monkeypatch.setattr(networks, "_PIXELS_AT_ONCE", 100)
    network.encoder.parts[0].layers.register_forward_hook(lambda _, __, rows: sizes.append(len(rows)))
    torch.testing.assert_close(network(images), whole)
    assert sizes == [3, 3, 1]


def test_acting_normalises_each_leaf_as_learning_does_and_with_the_weights_last_loaded():
    space = Tuple([*OBSERVATIONS, Box(0, 1, (0,))], seed=0)
    policy, random = policy_for(space, Discrete(2)), np.random.default_rng(0)
    batched = BatchedPolicy(asyncrl.Policy.restore(policy.snapshot()), 5)
    samples = [space.sample() for _ in range(5)]
    columns = {leaf.name: np.stack([leaf.pick(s) for s in samples]) for leaf in policy.inputs.leaves}
    for _ in range(2):
        for buffer in policy.from_env.buffers():
            buffer.numpy()[...] = random.normal(size=buffer.shape)
        expected = to_tensors(columns) | policy.from_env(to_tensors(columns))
        torch.testing.assert_close(to_tensors(policy.normalized(columns)), expected, rtol=0, atol=0)
        batched.load(policy.snapshot())
        outputs = batched.act(np.arange(5), columns, np.ones((5, 2), bool), None).outputs
        np.testing.assert_array_equal(outputs, policy.network(expected))
