import pytest
import torch
from torch import nn

from asyncrl.compute.optimizer import Optimizer
from asyncrl.compute.torch_optim import TorchOptimizer


def ones(device="cpu", dtype=None):
    return nn.Parameter(torch.ones(3, device=device, dtype=dtype))


def adam(*parameters, max_grad_norm=1):
    return Optimizer(parameters, torch.tensor(0.1, device=parameters[0].device), max_grad_norm)


def test_it_is_torchs_adam_with_clipping_even_where_a_parameter_is_often_unused():
    ours, theirs = ([ones(), ones(dtype=torch.float64)] for _ in range(2))
    optimizer, reference = adam(*ours, max_grad_norm=3), torch.optim.Adam(theirs, lr=0.1, eps=1e-5)
    for step in range(12):
        used = 2 if step % 4 == 3 else 1
        optimizer.minimize(sum(weights.square().sum() for weights in ours[:used]))
        reference.zero_grad()
        sum(weights.square().sum() for weights in theirs[:used]).backward()
        nn.utils.clip_grad_norm_(theirs, 3)
        reference.step()
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)


def test_a_sparse_gradient_moves_only_its_rows():
    table = nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True)
    adam(table.weight).minimize(table(torch.tensor([1])).square().sum())
    assert table.weight.flatten().tolist() == pytest.approx([1, 0.9, 1], abs=1e-4)


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_gradient_that_is_not_finite_is_skipped(poison, device):
    weights = ones(device)
    optimizer = adam(weights)
    optimizer.minimize((weights * poison).sum())
    assert (weights.tolist(), optimizer.skipped_all()) == ([1, 1, 1], True)
    assert optimizer.skipped_all() is None  # it has tried nothing since
    optimizer.minimize(weights.sum())
    assert (weights.tolist(), optimizer.skipped_all()) == (pytest.approx([0.9] * 3, abs=1e-4), False)


def test_a_guard_keeps_such_a_gradient_from_one_of_torchs_optimizers():
    weights = ones()
    optimizer = torch.optim.SGD([weights], lr=0.5, momentum=0.9)
    guard, seen = TorchOptimizer(optimizer, weights.device), []
    for factor in (1, torch.nan):
        optimizer.zero_grad()
        (weights * factor).sum().backward()
        optimizer.step()
        seen.append((weights.tolist(), guard.skipped_all()))
    assert seen == [([0.5] * 3, False), ([0.5] * 3, True)]


def test_a_gradient_that_was_assigned_may_have_another_layout():
    weights = nn.Parameter(torch.zeros(2, 2))
    weights.grad = torch.tensor([[1.0, 1], [-1, -1]]).T
    adam(weights).step()
    assert weights.sign().tolist() == [[-1, 1], [-1, 1]]


def test_a_loss_is_one_number_of_any_rank():
    weights = ones()
    assert adam(weights).minimize(weights[:1]) == 1
    with pytest.raises(RuntimeError, match="shape"):
        adam(weights).minimize(2 * weights)
