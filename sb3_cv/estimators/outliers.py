"""Robust statistics for rewards that are orders of magnitude larger than the others."""

import math

import torch as th

TYPICAL_QUANTILE = 0.9
# A rollout has outlier rewards if its largest magnitude exceeds the typical one by this factor.
REWARD_OUTLIER_RATIO = 30.0
GROUP_SIZE = 64  # PPO's default minibatch size


def compute_typical_magnitude(rewards: th.Tensor) -> th.Tensor:
    """Return the scalar magnitude that nine tenths of the rewards do not exceed. It is 0 for sparse rewards.

    :param rewards: [N].
    """
    return rewards.abs().kthvalue(math.ceil(TYPICAL_QUANTILE * len(rewards))).values


def compute_outlier_weights(residuals: th.Tensor, phi: th.Tensor, rewards: th.Tensor) -> th.Tensor:
    """Return weights, [N], that are 1 unless the rewards contain an outlier.

    With an outlier, they give interleaved groups of samples the variance of the group that has the least. Groups
    without the outlier then keep their signal, as SB3's separately normalized minibatches do. Large residuals from
    ordinary rewards, as at an early termination, keep their full weight.

    :param residuals: [N].
    :param phi: [N], the control variate.
    :param rewards: [M], of the same rollout, without bootstraps.
    """
    group_count = max(len(residuals) // GROUP_SIZE, 1)
    group_indices = th.arange(len(residuals), device=residuals.device) % group_count
    squares = (residuals - residuals.median()).square() + phi.square()
    group_norms = squares.new_zeros(group_count).index_add_(0, group_indices, squares).sqrt()
    weights = (group_norms.min() / group_norms).nan_to_num(1.0)[group_indices]
    typical_magnitude = compute_typical_magnitude(rewards)
    has_outlier = (rewards.abs().max() > REWARD_OUTLIER_RATIO * typical_magnitude) & (typical_magnitude > 0)
    return th.where(has_outlier, weights, 1.0)
