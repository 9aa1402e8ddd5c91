"""From a Q-function and a rollout to the ``Correction`` that the surrogate takes."""

from typing import Any

import torch as th

from sb3_cv.batches import Metrics
from sb3_cv.config import Config
from sb3_cv.critic.budget import LARGE_ROLLOUT_SIZE
from sb3_cv.estimators.coefficients import compute_sample_eta
from sb3_cv.estimators.distributions import DiagonalGaussian, sample_antithetic_noise
from sb3_cv.estimators.expectations import (
    CriticOutput,
    QFunction,
    add_noise_effects,
    differentiate_expected_q,
    estimate_expected_q,
    linearize_q,
)
from sb3_cv.estimators.returns import compute_traced_residuals, recompute_gae
from sb3_cv.estimators.surrogate import Correction, ExpectationGradients
from sb3_cv.rollout.builder import Rollout

# Actions per state from which E_a Q is estimated.
CORRECTION_SAMPLE_COUNT = 4
LARGE_ROLLOUT_SAMPLE_COUNT = 2
VALIDATION_SAMPLE_COUNT = 2


def evaluate_control_variate(
    q_function: QFunction,
    features: th.Tensor,
    rollout: Rollout,
    config: Config,
    generator: th.Generator,
    *,
    is_validation: bool,
) -> CriticOutput:
    """Return the configured form of the control variate at each of the rollout's M rows, in raw reward units.

    :param q_function: The critic.
    :param features: [M, F].
    :param rollout: The rollout.
    :param config: The iteration's options.
    :param generator: The source of new actions.
    :param is_validation: Whether a cheaper result suffices, whose derivatives may be missing.
    """
    distribution = rollout.old_distribution
    actions = rollout.encoded_actions
    # The one-step estimator of Liu et al. differentiates at the sampled actions.
    at_sampled_actions = config["trace_lambda"] is None and config["eta"] is None
    if not isinstance(distribution, DiagonalGaussian):
        return linearize_q(q_function, features, actions, distribution)
    if config["control_variate"] == "linear":
        output = linearize_q(q_function, features, actions, distribution, at_sampled_actions)
        if is_validation or not config["stabilize"]:
            return output
        return add_noise_effects(output, q_function, features, actions, distribution)
    if is_validation:
        return estimate_expected_q(q_function, features, actions, distribution, VALIDATION_SAMPLE_COUNT, generator)
    is_large = len(rollout.sample_indices) > LARGE_ROLLOUT_SIZE
    sample_count = LARGE_ROLLOUT_SAMPLE_COUNT if is_large else CORRECTION_SAMPLE_COUNT
    noise = sample_antithetic_noise(sample_count, actions, generator)
    return differentiate_expected_q(q_function, features, actions, distribution, noise, at_sampled_actions)


def compute_phi(output: CriticOutput, rollout: Rollout) -> th.Tensor:
    """Return Q − E_a Q at the samples, [N], in the units of the advantages.

    :param output: The critic at the rollout's rows.
    :param rollout: The rollout.
    """
    return rollout.select_samples(output.q_values - output.expected_q) / rollout.normalizer.reward_scale


def compute_sample_residuals(output: CriticOutput, rollout: Rollout, trace_lambda: float) -> th.Tensor:
    """Return the trajectory-wise residuals at the samples, [N], in the units of the advantages.

    :param output: The critic at the rollout's rows.
    :param rollout: The rollout.
    :param trace_lambda: The trace decay. At 0 the residuals are the one-step errors.
    """
    residuals = compute_traced_residuals(
        output.q_values, output.expected_q, rollout.transitions, gamma=rollout.trajectories.gamma, decay=trace_lambda
    )
    return rollout.select_samples(residuals) / rollout.normalizer.reward_scale


def build_correction(
    output: CriticOutput, rollout: Rollout, config: Config, critic_weight: float, fitted_eta: th.Tensor | float
) -> tuple[Correction, Metrics]:
    """Return the correction of the rollout's samples, and its log values.

    :param output: The critic at the rollout's rows, with derivatives.
    :param rollout: The rollout.
    :param config: The iteration's options.
    :param critic_weight: The weight of the critic's estimator against GAE.
    :param fitted_eta: The value of ``eta="optimal"``, or the N values of ``eta="adaptive"``.
    """
    advantages = rollout.trajectories.advantages
    reward_scale = rollout.normalizer.reward_scale
    phi = compute_phi(output, rollout)
    coefficients = critic_weight * _compute_eta(config["eta"], fitted_eta, advantages, phi)  # [N]
    trace_lambda = config["trace_lambda"]
    if trace_lambda is not None:
        traced_residuals = compute_sample_residuals(output, rollout, trace_lambda)
        gae = advantages
        if trace_lambda > config["gae_lambda"]:  # a smaller λ would add bias to the blend
            gae = recompute_gae(rollout.trajectories, trace_lambda)
        residuals = th.lerp(gae, traced_residuals, critic_weight)
    elif config["critic_objective"] == "td" or config["control_variate"] == "linear":
        residuals = advantages - coefficients * phi
    else:
        # FitQ and MinVar fit φ itself, including its offset, whereas a TD critic's Q also contains V.
        residuals = advantages - coefficients * (rollout.select_samples(output.q_values) / reward_scale)

    scales = coefficients / reward_scale  # [N]

    def scale_gradient(gradient: th.Tensor | None) -> Any:
        return None if gradient is None else rollout.select_samples(gradient) * scales[:, None]

    gradients = ExpectationGradients(
        old_distribution=rollout.select_samples(rollout.old_distribution),
        mean_gradient=scale_gradient(output.mean_gradient),
        std_gradient=scale_gradient(output.std_gradient),
    )
    correction = Correction(
        advantage_offsets=residuals - advantages,
        phi=coefficients * phi,
        gradients=gradients,
        critic_weight=critic_weight,
        noise_effects=None if output.noise_effects is None else rollout.select_samples(output.noise_effects) * scales,
    )
    metrics: Metrics = {
        "cv/critic_weight": critic_weight,
        "cv/advantage_std": advantages.std(correction=0),
        "cv/residual_std": residuals.std(correction=0),
        "cv/control_std": correction.phi.std(correction=0),
    }
    if config["eta"] is not None:
        metrics["cv/eta"] = coefficients.mean()
    return correction, metrics


def _compute_eta(rule: str | None, fitted_eta: th.Tensor | float, advantages: th.Tensor, phi: th.Tensor) -> th.Tensor:
    if rule in ("conservative", "aggressive"):
        return compute_sample_eta(rule, advantages, phi)
    return th.ones_like(phi) * (fitted_eta if rule in ("optimal", "adaptive") else 1.0)
