"""A faster forward pass for stock MLPs on the CPU."""

from collections.abc import Callable
from typing import Any

import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_cv.torch_support.inspection import is_unmodified_instance

type Layer = Callable[[th.Tensor], th.Tensor]

MIN_SIGMOID_TANH_SIZE = 2**14  # elements, below which the further calls cost more than they save


class _SigmoidTanh(th.autograd.Function):
    """tanh(x) = 2 σ(2x) − 1, in place. torch's CPU kernel of σ is over three times faster than that of tanh."""

    @staticmethod
    def forward(ctx: Any, inputs: th.Tensor) -> th.Tensor:
        outputs = inputs.add_(inputs).sigmoid_()
        outputs.add_(outputs).sub_(1)
        ctx.mark_dirty(inputs)
        ctx.save_for_backward(outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: th.Tensor) -> th.Tensor:
        return th.ops.aten.tanh_backward.default(gradient, *ctx.saved_tensors)


def create_forward_function(network: Any) -> Layer:
    """Return a function that equals the module's call up to rounding, while the module's structure stays the same.

    :param network: Any module. Only alternating linear layers and tanh become faster.
    """
    if not is_unmodified_instance(network, nn.Sequential):
        return network
    linear_layers: list[Any] = list(network.children())[::2]
    has_stock_layers = all(
        is_unmodified_instance(layer, nn.Tanh if index % 2 else nn.Linear) for index, layer in enumerate(network)
    )
    if not has_stock_layers or len(network) != 2 * len(linear_layers) or len(network) != len(list(network.children())):
        return network
    parameters = [(layer.weight, layer.bias) for layer in linear_layers]

    def apply_layers(hidden: th.Tensor) -> th.Tensor:
        for weight, bias in parameters:
            hidden = F.linear(hidden, weight, bias)
            is_large = hidden.is_cpu and hidden.dtype == th.float32 and hidden.numel() >= MIN_SIGMOID_TANH_SIZE
            hidden = _SigmoidTanh.apply(hidden) if is_large else hidden.tanh()
        return hidden

    return apply_layers
