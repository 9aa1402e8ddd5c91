"""The coefficients of a control variate: regression slopes, Q-Prop's η, and the MinVar loss."""

import math
from dataclasses import dataclass, field

import torch as th
from torch.nn import functional as F

from sb3_cv.estimators.distributions import DiagonalGaussian


@dataclass
class RunningRegression:
    """The slope of one quantity on another, from exponentially decaying sums.

    :param window_size: The number of samples over which the sums decay by 1/e.
    :param covariance: The numerator of the slope.
    :param variance: Its denominator.
    """

    window_size: float
    covariance: float = 0.0
    variance: float = 0.0

    def add_sums(self, covariance: float, variance: float, sample_count: int) -> None:
        """Add a batch, unless its sums are not finite.

        :param covariance: The batch's sum for the numerator.
        :param variance: Its sum for the denominator.
        :param sample_count: Its number of samples.
        """
        if math.isfinite(covariance + variance):
            decay = math.exp(-sample_count / self.window_size)
            self.covariance = decay * self.covariance + covariance
            self.variance = decay * self.variance + variance

    @property
    def slope(self) -> float:
        """The slope, or 0 without data."""
        return self.covariance / self.variance if self.variance > 0 else 0.0


def compute_regression_sums(outcomes: th.Tensor, predictors: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """Return the numerator and the denominator of the least-squares slope.

    :param outcomes: [N, ...].
    :param predictors: [N, ...], with an expectation of zero.
    """
    return ((outcomes - outcomes.mean(0)) * predictors).sum(), predictors.square().sum()


def compute_robust_regression_sums(outcomes: th.Tensor, predictors: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """Return the sums of a slope for heavy-tailed data, with the predictor's sign as an instrumental variable.

    Both sums are divided by the outcomes' standard deviation, so they are not finite if the outcomes are constant.

    :param outcomes: [N].
    :param predictors: [N], with an expectation of zero.
    """
    std = outcomes.std(correction=min(len(outcomes) - 1, 1))
    return (outcomes - outcomes.mean()).dot(predictors.sign()) / std, predictors.abs().sum() / std


def compute_optimal_eta_sums(
    distribution: DiagonalGaussian, actions: th.Tensor, advantages: th.Tensor, phi: th.Tensor, mean_gradient: th.Tensor
) -> tuple[th.Tensor, th.Tensor]:
    """Return the regression sums of the η that minimizes the variance of the gradient in the policy's mean.

    :param distribution: The policy.
    :param actions: [N, A].
    :param advantages: [N].
    :param phi: [N], the centered control variate.
    :param mean_gradient: [N, A], the derivative of its expectation.
    """
    scores = distribution.compute_noise(actions) / distribution.std
    return compute_regression_sums(scores * advantages[:, None], scores * phi[:, None] - mean_gradient)


def compute_sample_eta(rule: str, advantages: th.Tensor, phi: th.Tensor) -> th.Tensor:
    """Return Q-Prop's η (Gu et al., 2017) from the sign of Â · Ā, [N]. It depends on the action, so it is biased.

    :param rule: ``"conservative"`` or ``"aggressive"``.
    :param advantages: [N], Â.
    :param phi: [N], Ā.
    """
    products = advantages * phi
    return (products > 0).float() if rule == "conservative" else products.sign()


@dataclass
class AdaptiveEta:
    """Q-Prop's η(s) = Cov(Â, Ā | s) / Var(Ā | s), which minimizes E (Â − η(s) Ā)², by ridge regression on features.

    :param window_size: The number of samples over which the sums decay by 1/e.
    :param normal_equations: [D, D + 1], the decayed sums on the CPU, with Â as the last column.
    :param coefficients: [D], the solution without the newest batch, so that η does not depend on its own sample.
    """

    MAX_FEATURE_COUNT = 32
    RIDGE_COEFFICIENT = 0.1  # relative to the feature's sum of squares; it shrinks η(s) toward a constant
    MAX_ETA = 2.0

    window_size: float
    normal_equations: th.Tensor = field(default_factory=lambda: th.zeros((), dtype=th.float64))
    coefficients: th.Tensor = field(default_factory=lambda: th.zeros((), dtype=th.float64))

    def add_batch(self, features: th.Tensor, advantages: th.Tensor, phi: th.Tensor) -> None:
        """Solve for the earlier batches, and then add this one, unless its sums are not finite.

        :param features: [N, F].
        :param advantages: [N], Â.
        :param phi: [N], Ā.
        """
        if self.normal_equations.dim():
            gram_matrix = self.normal_equations[:, :-1]
            ridge = self.RIDGE_COEFFICIENT * gram_matrix.diag()
            ridge[0] = 0.0
            self.coefficients = th.linalg.solve(gram_matrix + th.diag(ridge + 1e-9), self.normal_equations[:, -1])
        outcomes = (advantages - advantages.mean()).cpu().double()[:, None]
        predictors = self._build_design_matrix(features) * phi.cpu()[:, None]
        # Each batch counts by its size and not by its scale, so that an outlier cannot dominate the window.
        sums = (
            predictors.T @ th.cat([predictors, outcomes], 1) / (outcomes.square() + predictors[:, :1].square()).mean()
        )
        if sums.isfinite().all():
            self.normal_equations = math.exp(-len(phi) / self.window_size) * self.normal_equations + sums

    def predict_eta(self, features: th.Tensor) -> th.Tensor:
        """Return η, [N]. It is 0 without data.

        :param features: [N, F].
        """
        eta = (self._build_design_matrix(features) * self.coefficients).sum(-1)
        return eta.clamp(-self.MAX_ETA, self.MAX_ETA).to(features)

    def _build_design_matrix(self, features: th.Tensor) -> th.Tensor:
        pooled = F.adaptive_avg_pool1d(features, min(features.shape[1], self.MAX_FEATURE_COUNT))
        return F.pad(pooled.cpu().double(), (1, 0), value=1.0)


def compute_min_var_loss(
    distribution: DiagonalGaussian, actions: th.Tensor, residuals: th.Tensor, phi_gradients: th.Tensor
) -> th.Tensor:
    """Return the batch variance of the per-sample gradients in the policy's mean and variance (Liu et al., 2018).

    :param distribution: The policy.
    :param actions: [N, A].
    :param residuals: [N], Â − φ.
    :param phi_gradients: [N, A], the gradient of φ in the action.
    """
    precision = (-2 * distribution.log_std).exp()
    scores = (actions - distribution.mean) * precision
    mean_terms = scores * residuals[:, None] + phi_gradients
    variance_terms = 0.5 * (scores.square() - precision) * residuals[:, None] + 0.5 * scores * phi_gradients
    return th.cat([mean_terms, variance_terms], -1).var(0, correction=0).sum()
