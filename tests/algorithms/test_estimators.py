import pytest
import torch
from hypothesis import given, strategies as st

from asyncrl import Config
from asyncrl.algorithms.algorithm import value_at
from asyncrl.algorithms.estimators import discounted_sums, gae, vtrace


def test_gae_matches_hand_computed_values():
    # Two chunks: two steps that are cut short before a state worth 4, and one step that terminates.
    advantages = gae(
        rewards=torch.tensor([1.0, 2.0, 3.0]),
        discounts=torch.tensor([0.9, 0.9, 0.0]),
        values=torch.tensor([0.5, 1.0, 2.0]),
        next_values=torch.tensor([1.0, 4.0, 100.0]),
        is_last=torch.tensor([False, True, True]),
        gae_lambda=0.5,
    )
    # The errors are 1 + 0.9 - 0.5 = 1.4, then 2 + 3.6 - 1 = 4.6, then 3 - 2 = 1.
    assert advantages.tolist() == pytest.approx([1.4 + 0.45 * 4.6, 4.6, 1.0])


@given(st.lists(st.tuples(st.floats(-10, 10), st.floats(0, 1)), min_size=1, max_size=70))
def test_discounted_sums_match_a_plain_loop(steps):
    expected, total = [], 0.0
    for term, discount in reversed(steps):
        total = term + discount * total
        expected.insert(0, total)
    terms, discounts = torch.tensor(steps, dtype=torch.float64).T
    assert discounted_sums(terms, discounts).tolist() == pytest.approx(expected, abs=1e-9)


@given(st.lists(st.tuples(st.floats(-5, 5), st.floats(-5, 5)), min_size=2, max_size=20))
def test_gae_with_lambda_one_is_the_bootstrapped_return(steps):
    rewards, values = torch.tensor(steps, dtype=torch.float64).T
    rewards, count = rewards[:-1], len(steps) - 1
    is_last = torch.arange(count) == count - 1
    advantages = gae(rewards, torch.full_like(rewards, 0.9), values[:-1], values[1:], is_last, 1.0)
    expected = (
        sum(0.9**t * reward for t, reward in enumerate(rewards.tolist())) + 0.9**count * values[-1].item()
    )
    assert (advantages[0] + values[0]).item() == pytest.approx(expected, abs=1e-9)


def test_schedules():
    assert [value_at(((100, 1.0), (200, 0.0)), steps) for steps in (0, 150, 999)] == [1, 0.5, 0]
    for stop, expected in (({"env_steps": 100}, 0.1), ({"seconds": 1}, 0.4)):
        config = Config(env="CartPole-v1", algorithm={"learning_rate": 0.4}, stop=stop)
        assert value_at(config.learning_rate_schedule, 75) == pytest.approx(expected)


def test_vtrace_by_hand():
    rewards, discounts = torch.tensor([1.0, 2, 3]), torch.tensor([0.5, 0.5, 0])
    values, next_values = torch.tensor([1.0, 2, 4]), torch.tensor([2.0, 4, 9])
    is_last, ratios = torch.tensor([False, False, True]), torch.tensor([0.5, 3, 0.25])
    returns, advantages = vtrace(rewards, discounts, values, next_values, is_last, ratios, max_rho=2)
    # The errors are 1, 2 and -1. The rhos are 0.5, 2 and 0.25, and the traces 0.5, 1 and 0.25.
    assert returns.tolist() == [1 + 0.5 + 0.25 * 3.875, 2 + 4 - 0.5 * 0.25, 4 - 0.25]
    assert advantages.tolist() == [0.5 * (1 + 0.5 * 5.875 - 1), 2 * (2 + 0.5 * 3.75 - 2), -0.25]


@given(st.integers(0, 1000), st.integers(1, 40), st.sampled_from([0.0, 0.9, 1.0]))
def test_on_policy_vtrace_is_the_lambda_return(seed, steps, trace_lambda):
    rewards, values, dice = torch.randn(3, steps, generator=torch.Generator().manual_seed(seed)).double()
    is_last = (dice > 0.5) | (torch.arange(steps) == steps - 1)
    discounts, next_values = 0.9 * (dice < 1).double(), torch.where(is_last, dice, values.roll(-1))
    arguments = rewards, discounts, values, next_values, is_last
    returns, advantages = vtrace(*arguments, torch.ones(steps).double(), trace_lambda=trace_lambda)
    torch.testing.assert_close(advantages, gae(*arguments, trace_lambda))
    torch.testing.assert_close(returns, values + advantages)
