"""The critic's multilayer perceptron. It has its own backward pass, because autograd costs as much as its kernels."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch as th
from torch import nn

_backpropagate_relu = th.ops.aten.threshold_backward.default
_backpropagate_norm = th.ops.aten._weight_norm_interface_backward.default


class LayerActivations(NamedTuple):
    """One hidden layer's tensors: before normalization, each row's norm before and after it, and after the ReLU."""

    preactivations: th.Tensor
    norms: th.Tensor
    target_norms: th.Tensor
    outputs: th.Tensor


class RmsNormMlp(nn.Module):
    """An MLP with RMSNorm (Zhang and Sennrich, 2019) before each ReLU, which makes a target network unnecessary.

    :param input_size: The width of the input.
    :param widths: The widths of the hidden layers.
    :param output_size: The width of the output.
    """

    def __init__(self, input_size: int, widths: Sequence[int], output_size: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        for index, (fan_in, fan_out) in enumerate(pairwise([input_size, *widths, output_size])):
            is_hidden = index < len(widths)
            self.weights.append(nn.init.orthogonal_(th.empty(fan_in, fan_out), 1.0 if is_hidden else 0.1))
            # With a zero bias, RMSNorm would discard the norm of the input.
            self.biases.append(th.randn(fan_out) * is_hidden / fan_out**0.5)
        self.layers = list(zip(self.weights, self.biases, strict=True))  # indexing a ParameterList is slow

    def forward(self, inputs: th.Tensor, activations: list[LayerActivations] | None = None) -> th.Tensor:
        """Return the output, [N, output_size].

        :param inputs: [N, input_size].
        :param activations: Receives what ``backpropagate`` needs.
        """
        weight, bias = self.layers[0]
        return self.apply_later_layers(th.addmm(bias, inputs, weight), activations)

    def apply_later_layers(self, hidden: th.Tensor, activations: list[LayerActivations] | None = None) -> th.Tensor:
        """Return the output, [N, output_size].

        :param hidden: [N, width], the result of the first affine map.
        :param activations: Receives what ``backpropagate`` needs.
        """
        for weight, bias in self.layers[1:]:
            row_count, width = hidden.shape
            # Setting each row's norm to √width is RMSNorm. On a CPU this kernel is several times faster than rms_norm.
            target_norms = hidden.new_full((row_count, 1), width**0.5)
            normalized, norms = th._weight_norm_interface(hidden, target_norms)
            outputs = normalized.relu_()
            if activations is not None:
                activations.append(LayerActivations(hidden, norms, target_norms, outputs))
            hidden = th.addmm(bias, outputs, weight.t().contiguous().t() if _is_narrow(weight) else weight)
        return hidden

    def backpropagate(self, inputs: th.Tensor, activations: list[LayerActivations], gradient: th.Tensor) -> th.Tensor:
        """Set the parameters' ``grad``, and return the gradient in the result of the first affine map, [N, width].

        :param inputs: [N, input_size], of ``forward``.
        :param activations: Of the same call.
        :param gradient: [N, output_size], the gradient in its output.
        """
        for (weight, bias), layer in zip(self.layers[:0:-1], reversed(activations), strict=True):
            if _is_narrow(weight):
                weight.grad = gradient.t().mm(layer.outputs).t().contiguous()
            else:
                weight.grad = layer.outputs.t().mm(gradient)
            bias.grad = gradient.sum(0)
            gradient = _backpropagate_relu(gradient.mm(weight.t()), layer.outputs, 0)
            gradient, _ = _backpropagate_norm(gradient, layer.preactivations, layer.target_norms, layer.norms, 0)
        weight, bias = self.layers[0]
        weight.grad = inputs.t().mm(gradient)
        bias.grad = gradient.sum(0)
        return gradient


def _is_narrow(weight: th.Tensor) -> bool:
    """Return whether the CPU's products with this matrix are several times faster in the transposed layout."""
    return weight.shape[1] < 8 and weight.is_cpu
