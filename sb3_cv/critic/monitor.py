"""Validation of the critic on rollouts that it has not been trained on: its weight, and change detection."""

import math
from dataclasses import dataclass

import torch as th

from sb3_cv.batches import Metrics, transfer_scalars
from sb3_cv.config import Config
from sb3_cv.critic.correction import compute_phi, compute_sample_residuals
from sb3_cv.estimators.coefficients import (
    AdaptiveEta,
    RunningRegression,
    compute_optimal_eta_sums,
    compute_robust_regression_sums,
)
from sb3_cv.estimators.distributions import DiagonalGaussian
from sb3_cv.estimators.expectations import CriticOutput
from sb3_cv.rollout.builder import Rollout

VALIDATION_WINDOW_SIZE = 8000  # samples
# Either threshold gives the critic full weight. Late in training φ is so small that the agreement is mostly noise.
FULL_WEIGHT_AGREEMENT = 0.15
FULL_WEIGHT_EXPLAINED_VARIANCE = 0.5
# A critic that adds variance loses weight, whatever its agreement, and has none at this explained variance.
ZERO_WEIGHT_EXPLAINED_VARIANCE = -0.5

CHANGE_BLOCK_SIZE = 1000  # samples whose errors are averaged
CHANGE_THRESHOLD = 3.5  # of the error ratio
MAX_LOG_ERROR_RATIO = 100.0  # prevents an overflow
CHANGE_DECAY = 0.8  # of the running mean, per block


@dataclass
class ChangeDetector:
    """Detects a changed task from the geometric mean of the critic's one-step errors on new data.

    A rare large error, from an early termination or a sparse reward, hardly moves that mean.

    :param mean_log_error: The running mean over the earlier blocks.
    :param block_log_error_sum: The sum within the current block.
    :param block_error_count: The number of errors in the current block.
    :param error_ratio: The geometric mean error of the last complete block, divided by the running one.
    """

    mean_log_error: float | None = None
    block_log_error_sum: float = 0.0
    block_error_count: int = 0
    error_ratio: float = 1.0

    def detect_change(self, log_error_sum: float, error_count: int) -> bool:
        """Add errors, and return whether they complete a block whose error ratio exceeds the threshold.

        :param log_error_sum: The sum of the logarithms of the non-zero absolute errors.
        :param error_count: Their number.
        """
        self.block_log_error_sum += log_error_sum
        self.block_error_count += error_count
        if self.block_error_count < CHANGE_BLOCK_SIZE:
            return False
        block_mean = self.block_log_error_sum / self.block_error_count
        self.block_log_error_sum = 0.0
        self.block_error_count = 0
        running_mean = block_mean if self.mean_log_error is None else self.mean_log_error
        self.error_ratio = math.exp(min(block_mean - running_mean, MAX_LOG_ERROR_RATIO))
        has_changed = self.error_ratio > CHANGE_THRESHOLD
        decay = 0.0 if has_changed else CHANGE_DECAY
        self.mean_log_error = decay * running_mean + (1 - decay) * block_mean
        return has_changed


class CriticMonitor:
    """The running validation metrics of one critic.

    :ivar agreement: The robust regression of the observed advantages on φ.
    :ivar explained_variance: The fraction of GAE's variance that the critic removes.
    :ivar optimal_eta: The regression that gives ``eta="optimal"``.
    :ivar adaptive_eta: The regression that gives ``eta="adaptive"``.
    :ivar last_residual_variance: On the last rollout.
    """

    def __init__(self) -> None:
        self.agreement = RunningRegression(VALIDATION_WINDOW_SIZE)
        self.explained_variance = RunningRegression(VALIDATION_WINDOW_SIZE)
        self.optimal_eta = RunningRegression(VALIDATION_WINDOW_SIZE)
        self.adaptive_eta = AdaptiveEta(VALIDATION_WINDOW_SIZE)
        self.change_detector = ChangeDetector()
        self.last_residual_variance = math.nan

    @property
    def predictive_power(self) -> float:
        """The agreement relative to that which gives full weight, from 0 to 1. It is 1 before the first validation."""
        if not self.agreement.variance:
            return 1.0
        return min(max(self.agreement.slope / FULL_WEIGHT_AGREEMENT, 0.0), 1.0)

    def update_validation_metrics(
        self, output: CriticOutput, features: th.Tensor, rollout: Rollout, config: Config, is_fitted: th.Tensor
    ) -> bool:
        """Score the critic on a rollout, and return whether the task has changed.

        :param output: The critic at the rollout's rows, before it is trained on them.
        :param features: [M, F], the critic's features at those rows.
        :param rollout: The new rollout.
        :param config: The iteration's options.
        :param is_fitted: A boolean scalar, whether the critic has seen targets. Before that it is not scored.
        """
        sums = transfer_scalars(_compute_validation_sums(output, rollout, config, is_fitted))
        if not sums["is_fitted"]:
            return False
        sample_count = len(rollout.sample_indices)
        self.last_residual_variance = sums["residual_variance"]
        has_changed = False
        if config["critic_objective"] == "td":
            has_changed = self.change_detector.detect_change(sums["log_error"], int(sums["error_count"]))
            if has_changed:
                self.agreement = RunningRegression(VALIDATION_WINDOW_SIZE)
                self.explained_variance = RunningRegression(VALIDATION_WINDOW_SIZE)
            self.agreement.add_sums(sums["agreement_covariance"], sums["agreement_variance"], sample_count)
        if (total_variance := sums["advantage_variance"] + sums["residual_variance"]) > 0:
            # A rollout counts by its size and not by its scale, so that an outlier cannot dominate the window.
            weight = sample_count / total_variance
            removed_variance = sums["advantage_variance"] - sums["residual_variance"]
            self.explained_variance.add_sums(
                weight * removed_variance, weight * sums["advantage_variance"], sample_count
            )
        if config["eta"] == "adaptive":
            phi = compute_phi(output, rollout)
            self.adaptive_eta.add_batch(rollout.select_samples(features), rollout.trajectories.advantages, phi)
        if config["eta"] == "optimal":
            self.optimal_eta.add_sums(sums["eta_covariance"], sums["eta_variance"], sample_count)
        return has_changed

    def get_critic_weight(self, config: Config) -> float:
        """Return the weight of the critic's estimator against GAE, from 0 to 1.

        :param config: The iteration's options, which may fix the weight.
        """
        if config["critic_weight"] != "auto":
            return float(config["critic_weight"])
        agreement_weight = self.agreement.slope / FULL_WEIGHT_AGREEMENT
        explained_variance_weight = self.explained_variance.slope / FULL_WEIGHT_EXPLAINED_VARIANCE
        limit = min(1 - self.explained_variance.slope / ZERO_WEIGHT_EXPLAINED_VARIANCE, 1.0)
        return max(min(max(agreement_weight, explained_variance_weight), limit), 0.0)

    def get_fitted_eta(self, sample_features: th.Tensor, config: Config) -> th.Tensor | float:
        """Return the value of ``eta="adaptive"`` at each sample, or else that of ``eta="optimal"``.

        :param sample_features: [N, F], the critic's features.
        :param config: The iteration's options.
        """
        if config["eta"] == "adaptive":
            return self.adaptive_eta.predict_eta(sample_features)
        return self.optimal_eta.slope

    def get_metrics(self, config: Config) -> Metrics:
        """Return the log values.

        :param config: The iteration's options.
        """
        metrics: Metrics = {"cv/explained_variance": self.explained_variance.slope}
        if config["critic_objective"] == "td":
            metrics["cv/agreement"] = self.agreement.slope
            metrics["cv/surprise"] = self.change_detector.error_ratio
        return metrics


def _compute_validation_sums(output: CriticOutput, rollout: Rollout, config: Config, is_fitted: th.Tensor) -> Metrics:
    advantages = rollout.trajectories.advantages
    reward_scale = rollout.normalizer.reward_scale
    phi = compute_phi(output, rollout)
    sums: Metrics = {"is_fitted": is_fitted}
    if config["critic_objective"] == "td":
        residuals = compute_sample_residuals(output, rollout, config["gae_lambda"])
        sums["agreement_covariance"], sums["agreement_variance"] = compute_robust_regression_sums(residuals + phi, phi)
        absolute_errors = compute_sample_residuals(output, rollout, 0.0).abs() * reward_scale
        is_counted = (absolute_errors > 0) & (absolute_errors < math.inf)
        sums["log_error"] = th.where(is_counted, absolute_errors.log(), 0.0).sum()
        sums["error_count"] = is_counted.sum()
    else:
        residuals = advantages - phi
    sums["advantage_variance"] = advantages.var(correction=0)
    sums["residual_variance"] = residuals.var(correction=0)
    if config["eta"] == "optimal":
        distribution = rollout.select_samples(rollout.old_distribution)
        assert isinstance(distribution, DiagonalGaussian) and output.mean_gradient is not None
        actions = rollout.select_samples(rollout.encoded_actions)
        mean_gradient = rollout.select_samples(output.mean_gradient) / reward_scale
        eta_sums = compute_optimal_eta_sums(distribution, actions, advantages, phi, mean_gradient)
        sums["eta_covariance"], sums["eta_variance"] = eta_sums
    return sums
