"""The objective whose gradient is ψ · residual + ∇θ E_a φ(s, a). Every algorithm maximizes it."""

from dataclasses import dataclass
from typing import Any

import torch as th

from sb3_cv.batches import map_tensors
from sb3_cv.estimators.distributions import DiagonalGaussian, Distribution


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpectationGradients:
    """The first-order expansion of E_a φ in the policy's outputs. It needs no sampled action.

    :param old_distribution: The policy at which it is expanded.
    :param mean_gradient: [N, A], the derivative in the policy's mean or probabilities.
    :param std_gradient: [N, A], the derivative in its standard deviation, or ``None`` if that is zero.
    """

    old_distribution: Distribution
    mean_gradient: th.Tensor
    std_gradient: th.Tensor | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Correction:
    """A control variate for N samples, from one evaluation of the critic, in the units of the advantages.

    :param advantage_offsets: [N], the residual minus the advantage. As a difference, it preserves whatever a
        callback or a custom buffer has added to the advantage.
    :param phi: [N], φ at the sampled action minus its expectation.
    :param gradients: The expansion of E_a φ.
    :param critic_weight: The weight of the critic's estimator against GAE. The tensors already include it.
    :param noise_effects: [N], as in ``CriticOutput``. The σ floor reads it, and the gradient does not.
    """

    advantage_offsets: th.Tensor
    phi: th.Tensor
    gradients: ExpectationGradients
    critic_weight: float
    noise_effects: th.Tensor | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SurrogateTerms:
    """The objective, and its detached parts for the log.

    :param objective: The scalar to maximize.
    :param residuals: [N], the factors of the score ψ.
    :param score_objectives: [N], each sample's first term.
    :param log_ratios: [N], the log importance ratios.
    """

    objective: th.Tensor
    residuals: th.Tensor
    score_objectives: th.Tensor
    log_ratios: th.Tensor


def compute_surrogate(
    log_ratios: th.Tensor,
    distribution: Distribution | None,
    advantages: th.Tensor,
    correction: Correction | None,
    *,
    scale: th.Tensor | float | None = None,
    clip_range: float | None = None,
    reweighting_actions: th.Tensor | None = None,
) -> SurrogateTerms:
    """Return the mean over the samples of the score objective plus the expectation objective.

    :param log_ratios: [N], log π − log π_old at the sampled actions.
    :param distribution: The current policy. Only a correction needs it.
    :param advantages: [N], the on-policy advantage estimates.
    :param correction: The control variate for the same samples.
    :param scale: If given, the residuals are centered and both terms are divided by it.
    :param clip_range: PPO's ε, which also sets the KL limit of the second term.
    :param reweighting_actions: [N, A], the sampled actions, to use ``compute_reweighted_change`` as the second term.
    """
    ratios = log_ratios.exp()
    residuals = advantages if correction is None else advantages + correction.advantage_offsets
    if scale is not None:
        residuals = (residuals - residuals.mean()) / scale
    score_objectives = compute_score_objective(ratios, residuals, clip_range)
    objectives = score_objectives
    if correction is not None:
        if reweighting_actions is None:
            changes = compute_expectation_change(distribution, correction.gradients)
        else:
            changes = compute_reweighted_change(distribution, correction.gradients, reweighting_actions, ratios)
        if scale is not None:
            changes = changes / scale
        if clip_range is not None:
            changes = apply_kl_limit(changes, distribution, correction, compute_kl_limit(clip_range))
        objectives = objectives + changes
    return SurrogateTerms(
        objective=objectives.mean(),
        residuals=residuals,
        score_objectives=score_objectives.detach(),
        log_ratios=log_ratios.detach(),
    )


def compute_score_objective(ratios: th.Tensor, residuals: th.Tensor, clip_range: float | None) -> th.Tensor:
    """Return ratio · residual, [N], whose gradient at a ratio of 1 is ψ · residual.

    :param ratios: [N], π / π_old at the sampled actions.
    :param residuals: [N].
    :param clip_range: PPO's ε (Schulman et al., 2017), or ``None`` for no clipping.
    """
    objectives = ratios * residuals
    if clip_range is None:
        return objectives
    clipped_objectives = ratios.detach().clamp(1 - clip_range, 1 + clip_range) * residuals
    return th.where(objectives <= clipped_objectives, objectives, clipped_objectives)


def compute_expectation_change(distribution: Any, gradients: ExpectationGradients) -> th.Tensor:
    """Return the first-order change of E_a φ from the old policy to ``distribution``, [N].

    :param distribution: The current policy.
    :param gradients: The expansion at the old policy.
    """
    old_distribution = gradients.old_distribution
    changes = gradients.mean_gradient * (distribution.mean - old_distribution.mean)
    if gradients.std_gradient is not None and isinstance(old_distribution, DiagonalGaussian):
        changes = changes.addcmul(gradients.std_gradient, distribution.std - old_distribution.std)
    return changes.sum(-1)


def compute_reweighted_change(
    distribution: Any, gradients: ExpectationGradients, actions: th.Tensor, ratios: th.Tensor
) -> th.Tensor:
    """Return zeros, [N], with the gradient of the importance-weighted second term of Liu et al.'s PPO (2018).

    :param distribution: The current policy. The noise is that which gives ``actions`` under it.
    :param gradients: The expansion, differentiated at ``actions``.
    :param actions: [N, A], the sampled actions.
    :param ratios: [N], π / π_old at those actions.
    """
    if gradients.std_gradient is None:
        reparameterized = distribution.mean
    else:
        reparameterized = distribution.compute_actions(distribution.compute_noise(actions).detach())
    return ratios.detach() * (gradients.mean_gradient * (reparameterized - reparameterized.detach())).sum(-1)


def apply_kl_limit(changes: th.Tensor, distribution: Any, correction: Correction, kl_limit: float) -> th.Tensor:
    """Return the second term with a trust region, [N]: beyond the limit, a state's objective is its negative KL.

    :param changes: [N], the second term, which PPO's clipping does not bound.
    :param distribution: The current policy.
    :param correction: The control variate, with the old policy.
    :param kl_limit: The limit of KL(old ‖ current) at each state.
    """
    kl = correction.gradients.old_distribution.compute_kl(distribution)
    return th.where(kl < kl_limit, changes, kl * -correction.critic_weight)


def compute_kl_limit(clip_range: float) -> float:
    """Return the KL limit of the second term. A KL divergence is quadratic in the step: 0.1 at ε = 0.2.

    :param clip_range: PPO's ε.
    """
    return 2.5 * clip_range**2


def scale_correction(correction: Correction, factors: th.Tensor) -> Correction:
    """Return the correction for advantages that are multiplied by ``factors``.

    :param correction: The control variate of N samples.
    :param factors: [N].
    """

    def scale_column(column: Any) -> Any:
        if not isinstance(column, th.Tensor):
            return column
        return column * (factors if column.dim() == 1 else factors[:, None])

    return map_tensors(scale_column, correction)


def rescale_correction(correction: Correction, advantages: th.Tensor, edited_advantages: th.Tensor) -> Correction:
    """Return the correction for advantages that the user has edited.

    The edited advantages are β · ``advantages`` plus an uncorrelated remainder, and only the first part has the noise
    that the critic removes. β is 1 for an independent bonus, the factor of a rescaling, and 0 for a replacement.

    :param correction: The control variate of ``advantages``.
    :param advantages: [N], GAE of the rewards that the critic has seen.
    :param edited_advantages: [N].
    """
    centered = advantages - advantages.mean()
    variance = centered.dot(centered)
    slope = th.where(variance > 0, centered.dot(edited_advantages - edited_advantages.mean()) / variance, 1.0)
    return scale_correction(correction, slope.expand_as(advantages))


def compute_signal_variance(advantages: th.Tensor, correction: Correction | None) -> th.Tensor:
    """Return the variance of the residual plus that of φ. Without φ, SB3 normalizes by its square root.

    :param advantages: [N], with N of at least 2.
    :param correction: The control variate for the same samples.
    """
    if correction is None:
        return advantages.var()
    return (advantages + correction.advantage_offsets).var() + correction.phi.var()
