import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.algorithms.estimators import discounted_sums, gae
from asyncrl.algorithms.schedules import annealed, value_at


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
    assert value_at(annealed(0.4, 100), 75) == pytest.approx(0.1)
    assert value_at(annealed(0.4, None), 75) == 0.4
