"""The faster forward pass of stock MLPs."""

import pytest
import torch as th
from torch import nn

from sb3_cv.torch_support.layers import create_forward_function


@pytest.mark.parametrize("row_count", [3, 512])
def test_values_and_two_derivatives_equal_the_modules(row_count):
    th.manual_seed(0)
    network = nn.Sequential(nn.Linear(5, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())
    inputs = th.randn(row_count, 5) * th.logspace(-3, 3, row_count)[:, None]

    def compute_derivatives(forward):
        outputs = forward(inputs)
        (gradient,) = th.autograd.grad(outputs.square().mean(), network[2].weight, create_graph=True)
        return outputs, gradient, *th.autograd.grad(gradient.square().sum(), network[2].weight)

    fast_forward = create_forward_function(network)
    assert fast_forward is not network
    for actual, expected in zip(compute_derivatives(fast_forward), compute_derivatives(network), strict=True):
        th.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * expected.abs().max().item())


def test_other_networks_are_called_unchanged():
    hooked = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    hooked[1].register_forward_hook(print)
    shared = nn.Linear(2, 2)
    for network in (
        hooked,
        nn.Sequential(nn.Linear(2, 2), nn.ReLU()),
        nn.Sequential(nn.Linear(2, 2)),
        nn.Sequential(shared, nn.Tanh(), shared, nn.Tanh()),
    ):
        assert create_forward_function(network) is network
