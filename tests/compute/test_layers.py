from functools import partial

import pytest
import torch

from asyncrl.compute import layers
from asyncrl.compute.layers import dense

REFERENCE = {
    "none": torch.clone,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "elu": torch.nn.ELU(),
    "silu": torch.nn.SiLU(),
}


@pytest.fixture(autouse=True)
def onednn_on_any_processor(monkeypatch):
    monkeypatch.setattr(layers, "_HAS_ONEDNN", hasattr(torch.ops.mkldnn, "_linear_pointwise"))


@pytest.mark.parametrize("activation", REFERENCE)
@pytest.mark.parametrize("shape", [(3, 5, 7), (64, 4, 64), (256, 130, 90)])
@pytest.mark.parametrize("frozen", [False, True])
def test_every_kernel_gives_torchs_values_and_gradients(activation, shape, frozen):
    rows, inputs, outputs = shape
    generator = torch.Generator().manual_seed(0)
    x, weight, bias, scale = (
        torch.randn(size, generator=generator)
        for size in ((inputs, rows), (outputs, inputs), (outputs,), (rows, 1))
    )
    x, weight = x.T, weight / inputs**0.5  # x is not contiguous
    leaves = [tensor.requires_grad_() for tensor in ([x] if frozen else [x, weight, bias])]
    results = dense(x, weight, bias, activation), REFERENCE[activation](x @ weight.T + bias)
    ours, theirs = (
        (result, *torch.autograd.grad((result.sum(1, True) * scale).sum(), leaves)) for result in results
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        torch.testing.assert_close(dense(x, weight, bias, activation), results[1], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_nan_is_not_hidden_from_the_gradient(activation):
    weight = torch.ones(256, 256, requires_grad=True)
    dense(torch.full((256, 256), torch.nan), weight, torch.zeros(256), activation).sum().backward()
    assert weight.grad.isnan().any()


def test_a_large_layer_has_second_derivatives_and_works_under_torch_func():
    x, weight = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0)) / 16
    results = []
    for layer in (partial(dense, bias=torch.zeros(256), activation="tanh"), lambda x, w: (x @ w.T).tanh()):
        leaves = x.clone().requires_grad_(), weight.clone().requires_grad_()
        [slope] = torch.autograd.grad(layer(*leaves).sum(), leaves[0], create_graph=True)
        slope.square().sum().backward()
        by_func = torch.func.grad(lambda w, layer=layer: layer(x, w).sum())(weight)
        results.append((leaves[1].grad, by_func))
    torch.testing.assert_close(*results, atol=1e-2, rtol=1e-3)
