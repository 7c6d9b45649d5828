import math

import pytest
import torch
from torch import tensor

from asyncrl.algorithms import losses


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [
        (1.1, 2, -2.2, -2),
        (1.5, 2, -2.4, 0),
        (0.5, 2, -1.0, -2),
        (1.5, -2, 3.0, 2),
        (0.5, -2, 1.6, 0),
    ],
)
def test_ppo_clips_gains_and_not_losses(ratio, advantage, loss, slope):
    ratios = tensor([ratio], requires_grad=True)
    value = losses.ppo_loss(ratios, tensor([advantage]), 0.2)
    value.backward()
    assert (value.item(), ratios.grad.item()) == pytest.approx((loss, slope))


def test_policy_gradient():
    loss = losses.policy_gradient_loss(tensor([0.5, 0.25]).log(), tensor([1.0, -2.0]))
    assert loss.item() == pytest.approx(-1.5 * math.log(2))


@pytest.mark.parametrize(("weights", "loss"), [(None, 5), (tensor([1.0, 0.5]), 2.75)])
def test_squared_error(weights, loss):
    assert losses.squared_error(tensor([1.0, 5.0]), tensor([2.0, 2.0]), weights) == loss


def test_double_q_targets():
    online, target = tensor([[1.0, 2.0], [2.0, 1.0]]), tensor([[30.0, 10.0], [7.0, 9.0]])
    assert losses.double_q_targets(tensor([1.0, 2.0]), tensor([0.5, 0.0]), online, target).tolist() == [6, 2]


def test_soft_values():
    assert losses.soft_values(tensor([[3.0, 1.0], [2.0, 5.0]]), tensor([-2.0, 4.0]), 0.5).tolist() == [2, 0]


def test_the_temperature_loss_moves_only_the_temperature():
    log_temperature, entropy = (tensor(value, requires_grad=True) for value in (2.0, 1.0))
    loss = losses.temperature_loss(log_temperature, entropy, -3)
    assert loss == 8
    assert torch.autograd.grad(loss, [log_temperature, entropy], allow_unused=True) == (4, None)
