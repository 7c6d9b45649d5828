import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from msgspec.structs import replace

from asyncrl import End
from asyncrl.algorithms.values import CategoricalValues, project
from tests.episodes.test_codec import make_chunks


def with_limit(limit, atoms=5, gamma=0.5):
    values = CategoricalValues(atoms, gamma)
    values.limit.fill_(limit)
    return values


def test_targets_are_the_shifted_distribution_of_the_critic_that_expects_less():
    """The atoms are -4, -2, 0, 2 and 4. The second critic expects 1, and the first 4."""
    values = with_limit(4)
    outputs = torch.tensor([[[0, 0, 0, 0, 1.0], [0, 0.5, 0, 0, 0.5]]] * 3).log()
    targets, means = values.targets(outputs, torch.tensor([0.5, -3, 9]), torch.tensor([0.5, 0, 1]))
    assert values.means(outputs)[0].tolist() == [4, 1]
    assert targets.tolist() == [[0, 0.125, 0.375, 0.375, 0.125], [0.5, 0.5, 0, 0, 0], [0, 0, 0, 0, 1]]
    assert means.tolist() == [1, -3, 4]


def test_the_loss_is_each_critics_cross_entropy():
    outputs = torch.tensor([[[0.5, 0.25, 0.25], [0.125, 0.125, 0.75]]]).log() + 7
    losses = with_limit(1, atoms=3).losses(outputs, torch.tensor([[0.5, 0.5, 0]]))
    assert losses[0].tolist() == pytest.approx([1.5 * np.log(2), 3 * np.log(2)])


@given(st.lists(st.tuples(st.floats(-9, 9), st.floats(-3, 3)), min_size=2, max_size=101))
def test_projecting_keeps_the_total_and_the_mean_of_what_is_in_range(pairs):
    logits, returns = torch.tensor([pairs]).unbind(2)
    projected = project(logits.softmax(1), returns)[0]
    mean = (logits.softmax(1) * returns.clamp(-1, 1)).sum().item()
    assert (projected.min() >= 0, projected.sum().item()) == (True, pytest.approx(1, abs=1e-5))
    assert (projected @ torch.linspace(-1, 1, len(pairs))).item() == pytest.approx(mean, abs=1e-5)


@pytest.mark.parametrize(
    ("end", "gamma", "largest"), [(End.TERMINATED, 0.5, 14), (End.TRUNCATED, 0.5, 16), (End.TRUNCATED, 1, 24)]
)
def test_the_atoms_cover_the_values_of_an_episode_that_comes_in_parts(end, gamma, largest):
    values = with_limit(1, gamma=gamma)
    values.cover(make_chunks([2], [None], np.zeros((3, 1)), [-8, -8]))
    values.cover(replace(make_chunks([1], [end], np.zeros((2, 1)), [-8]), starts=np.array([2])))
    values.cover(make_chunks([1], [End.TERMINATED], np.zeros((2, 1)), [1]))
    assert values.limit.item() == 1.5 * largest


def test_a_return_that_is_not_a_number_gives_a_target_that_makes_the_optimiser_skip():
    projected = project(torch.full((2, 2), 0.5), torch.tensor([[0, np.nan], [0, 0]]))
    assert projected.isnan().any(1).tolist() == [True, False]
