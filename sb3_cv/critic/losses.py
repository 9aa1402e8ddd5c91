"""The critic's regression losses and their gradients in the head's output, in PopArt's normalized units."""

from collections.abc import Callable
from typing import NamedTuple

import torch as th

INITIAL_EXPECTED_ERROR = 0.08
MIN_EXPECTED_ERROR = 0.003  # bounds the row weights where the fit is exact
ERROR_LOSS_COEFFICIENT = 0.1  # of the loss that fits the expected error


class HeadOutput(NamedTuple):
    """Normalized Q, and the log of its expected absolute error relative to the initial one."""

    q_values: th.Tensor
    log_errors: th.Tensor


# From a detached output at N rows and the targets, [N], to a scalar for the log and the gradient in that output.
type RegressionLoss = Callable[[HeadOutput, th.Tensor], tuple[th.Tensor, HeadOutput]]


def differentiate_squared_loss(output: HeadOutput, targets: th.Tensor) -> tuple[th.Tensor, HeadOutput]:
    """Return the mean squared error and its gradient.

    :param output: The head at N rows.
    :param targets: [N].
    """
    errors = output.q_values - targets
    return errors.square().mean(), HeadOutput(errors * (2 / len(errors)), th.zeros_like(errors))


def differentiate_error_weighted_loss(output: HeadOutput, targets: th.Tensor) -> tuple[th.Tensor, HeadOutput]:
    """Return the mean absolute error, and the gradient of a squared error that is weighted by 1 / expected error.

    Early terminations cause errors a hundred times the typical ones, and would leave the critic no capacity for the
    small effect of an ordinary action. A weight depends on the row's inputs and not on its target, so Q still converges
    to the targets' mean, unlike under a Huber loss. The expected error is fitted to the absolute errors.

    :param output: The head at N rows.
    :param targets: [N].
    """
    errors = output.q_values - targets
    absolute_errors = errors.abs()
    mean_absolute_error = absolute_errors.mean()
    expected_errors = output.log_errors.exp().mul_(INITIAL_EXPECTED_ERROR)
    weights = expected_errors.reciprocal()
    q_gradient = errors.mul_(weights).div_(weights.sum().mul_(expected_errors.mean()))
    # The gradient of the log of the expected error is proportional to 1 − error ratio.
    error_ratios = absolute_errors.add_(MIN_EXPECTED_ERROR).mul_(weights).clamp_(max=6)
    error_gradient = error_ratios.sub_(1).mul_(-ERROR_LOSS_COEFFICIENT / errors.shape[0])
    return mean_absolute_error, HeadOutput(q_gradient, error_gradient)
