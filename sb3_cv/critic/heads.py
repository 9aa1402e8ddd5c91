"""The forms of Q in PopArt's normalized units. The last output of each network is the log of Q's expected error."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch as th
from torch import nn

from sb3_cv.critic.losses import HeadOutput, RegressionLoss
from sb3_cv.critic.mlp import LayerActivations, RmsNormMlp


class QHead(nn.Module, ABC):
    """The base of the heads. ``forward`` maps features [N, F] and action inputs [N, A] or [K, N, A] to Q."""

    def set_gradients(
        self, features: th.Tensor, actions: th.Tensor, targets: th.Tensor, differentiate_loss: RegressionLoss
    ) -> th.Tensor:
        """Set the parameters' ``grad``, backpropagate into ``features`` if they require it, and return the loss.

        :param features: [N, F].
        :param actions: [N, A].
        :param targets: [N].
        :param differentiate_loss: The loss.
        """
        self.zero_grad()
        with th.enable_grad():
            output = self.forward(features, actions)
        loss, gradients = differentiate_loss(HeadOutput(*(column.detach() for column in output)), targets)
        th.autograd.backward(output, gradients)
        return loss

    @abstractmethod
    def rescale_output(self, factor: th.Tensor, offset: th.Tensor) -> None:
        """Change the parameters so that Q becomes ``factor * Q + offset``.

        :param factor: A positive scalar.
        :param offset: A scalar.
        """


class LinearReadoutHead(QHead):
    """A head whose output is linear in the network's, so that its gradients need no autograd.

    :param mlp: The network, whose first output is a term of Q that may be shifted.
    """

    def __init__(self, mlp: RmsNormMlp) -> None:
        super().__init__()
        self.mlp = mlp

    def rescale_output(self, factor: th.Tensor, offset: th.Tensor) -> None:
        weight, bias = self.mlp.layers[-1]
        weight[:, :-1] *= factor
        bias[:-1] *= factor
        bias[0] += offset

    def forward(self, features: th.Tensor, actions: th.Tensor) -> HeadOutput:
        return self._read_output(self.mlp.forward(self._build_inputs(features, actions)), actions)

    @th.no_grad()
    def set_gradients(
        self, features: th.Tensor, actions: th.Tensor, targets: th.Tensor, differentiate_loss: RegressionLoss
    ) -> th.Tensor:
        inputs = self._build_inputs(features, actions)
        activations: list[LayerActivations] = []
        output = self._read_output(self.mlp.forward(inputs, activations), actions)
        loss, gradients = differentiate_loss(output, targets)
        gradient = self.mlp.backpropagate(inputs, activations, self._transpose_readout(gradients, actions))
        if features.requires_grad:
            first_weight, _ = self.mlp.layers[0]
            features.backward(gradient.mm(first_weight[: features.shape[1]].t()))
        return loss

    @abstractmethod
    def _build_inputs(self, features: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """Return the network's input, whose first columns are the features."""

    @abstractmethod
    def _read_output(self, output: th.Tensor, actions: th.Tensor) -> HeadOutput:
        """Return the head's output from the network's."""

    @abstractmethod
    def _transpose_readout(self, gradients: HeadOutput, actions: th.Tensor) -> th.Tensor:
        """Return the gradient in the network's output from that in the head's."""


class MlpHead(LinearReadoutHead):
    """One network on the features and the action.

    :param feature_size: F.
    :param action_size: A.
    :param widths: The widths of the hidden layers.
    """

    def __init__(self, feature_size: int, action_size: int, widths: Sequence[int]) -> None:
        super().__init__(RmsNormMlp(feature_size + action_size, widths, 2))

    def forward(self, features: th.Tensor, actions: th.Tensor) -> HeadOutput:
        if actions.dim() == 2:
            return super().forward(features, actions)
        # The K actions of a state share the features' part of the first layer.
        weight, bias = self.mlp.layers[0]
        feature_size = features.shape[1]
        hidden = (actions @ weight[feature_size:]).add_(th.addmm(bias, features, weight[:feature_size]))
        output = self.mlp.apply_later_layers(hidden.flatten(0, 1))
        return self._read_output(output.unflatten(0, actions.shape[:2]), actions)

    def _build_inputs(self, features: th.Tensor, actions: th.Tensor) -> th.Tensor:
        return th.cat([features, actions], 1)

    def _read_output(self, output: th.Tensor, actions: th.Tensor) -> HeadOutput:
        return HeadOutput(*output.unbind(-1))

    def _transpose_readout(self, gradients: HeadOutput, actions: th.Tensor) -> th.Tensor:
        return th.stack(gradients, 1)


class AdditiveHead(LinearReadoutHead):
    """v(s) + Σ_i q_i(s, a_i) for discrete actions. It is affine in the one-hot action, so its expectation is exact.

    :param feature_size: F.
    :param action_size: A, the sum of the numbers of categories.
    :param widths: The widths of the hidden layers.
    """

    def __init__(self, feature_size: int, action_size: int, widths: Sequence[int]) -> None:
        super().__init__(RmsNormMlp(feature_size, widths, 1 + action_size + 1))

    def _build_inputs(self, features: th.Tensor, actions: th.Tensor) -> th.Tensor:
        return features

    def _read_output(self, output: th.Tensor, actions: th.Tensor) -> HeadOutput:
        return HeadOutput(output[:, 0] + (output[:, 1:-1] * actions).sum(-1), output[:, -1])

    def _transpose_readout(self, gradients: HeadOutput, actions: th.Tensor) -> th.Tensor:
        q_gradient = gradients.q_values[:, None]
        return th.cat([q_gradient, q_gradient * actions, gradients.log_errors[:, None]], 1)


class QuadraticHead(QHead):
    """v(s) − Σ_i exp(c_i) (a_i − f_i(s))², the quadratic form of Liu et al. (2018).

    :param feature_size: F.
    :param action_size: A.
    :param widths: The widths of the hidden layers.
    """

    def __init__(self, feature_size: int, action_size: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.mlp = RmsNormMlp(feature_size, widths, 1 + action_size + 1)
        self.log_curvature = nn.Parameter(th.full((action_size,), math.log(0.01)))

    def forward(self, features: th.Tensor, actions: th.Tensor) -> HeadOutput:
        output = self.mlp.forward(features)
        quadratic_term = (self.log_curvature.exp() * (actions - output[:, 1:-1]).square()).sum(-1)
        return HeadOutput(output[:, 0] - quadratic_term, output[:, -1])

    def rescale_output(self, factor: th.Tensor, offset: th.Tensor) -> None:
        weight, bias = self.mlp.layers[-1]
        weight[:, 0] *= factor
        bias[0] *= factor
        bias[0] += offset
        self.log_curvature.add_(factor.log())
