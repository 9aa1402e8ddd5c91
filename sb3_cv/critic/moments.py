"""Running moments: standardization of the critic's inputs, and PopArt for its targets."""

from collections.abc import Sequence

import torch as th
from torch import nn

POPART_STEP_SIZE = 0.05
MIN_RELATIVE_STD = 1e-3  # of the targets' mean, so that float32 resolves the normalized targets


def update_moments(mean: th.Tensor, variance: th.Tensor, rows: th.Tensor, weight: th.Tensor) -> None:
    """Set the moments in place to those of a mixture of the old distribution and a batch.

    :param mean: [...].
    :param variance: [...].
    :param rows: [N, ...].
    :param weight: The scalar mixture weight of the batch.
    """
    batch_mean = rows.mean(0)
    mean_difference = batch_mean - mean
    batch_variance = (rows - batch_mean).square_().mean(0)  # several times faster than ``var``
    within_variance = (1 - weight) * variance + weight * batch_variance
    variance.copy_(within_variance + weight * (1 - weight) * mean_difference.square())
    mean += weight * mean_difference


class Standardizer(nn.Module):
    """Standardizes each coordinate by the moments of all rows so far, and clips the result to ±10.

    :param shape: The shape of one row.
    """

    mean: th.Tensor
    variance: th.Tensor
    count: th.Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("mean", th.zeros(shape))
        self.register_buffer("variance", th.ones(shape))
        self.register_buffer("count", th.zeros((), dtype=th.int64))

    def update_statistics(self, rows: th.Tensor) -> None:
        """Add a batch to the moments.

        :param rows: [N, *shape].
        """
        self.count += len(rows)
        update_moments(self.mean, self.variance, rows, len(rows) / self.count)

    def forward(self, rows: th.Tensor) -> th.Tensor:
        """Return the standardized rows.

        :param rows: [..., *shape].
        """
        return self.standardize_in_place(rows.clone())

    def standardize_in_place(self, rows: th.Tensor) -> th.Tensor:
        """Return the standardized rows in their own memory. For large rows, allocation costs more than arithmetic.

        :param rows: [..., *shape].
        """
        return rows.sub_(self.mean).mul_((self.variance + 1e-8).rsqrt()).clamp_(-10, 10)


class PopArt(nn.Module):
    """The target statistics of PopArt (van Hasselt et al., 2016). Both are zero before the first update."""

    mean: th.Tensor
    variance: th.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", th.zeros(()))
        self.register_buffer("variance", th.zeros(()))

    def update_statistics(self, targets: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Move the statistics, and return the factor and the offset by which a normalized output keeps its raw value.

        :param targets: [N], raw.
        """
        old_mean = self.mean.clone()
        old_std = self.variance.sqrt()
        is_initialized = old_std > 0
        weight = th.where(is_initialized, POPART_STEP_SIZE, th.ones_like(old_std))
        update_moments(self.mean, self.variance, targets, weight)
        self.variance.clamp_(min=(MIN_RELATIVE_STD * self.mean) ** 2)
        std = self.variance.sqrt()
        return th.where(is_initialized, old_std / std, 1.0), th.where(is_initialized, (old_mean - self.mean) / std, 0.0)

    def normalize_targets(self, targets: th.Tensor) -> th.Tensor:
        """Return targets in normalized units.

        :param targets: [N], raw.
        """
        return (targets - self.mean) / th.where(self.variance > 0, self.variance.sqrt(), 1.0)

    def denormalize_outputs(self, outputs: th.Tensor) -> th.Tensor:
        """Return outputs in raw units.

        :param outputs: [...], normalized.
        """
        return self.mean + self.variance.sqrt() * outputs
