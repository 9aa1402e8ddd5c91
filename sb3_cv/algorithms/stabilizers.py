"""Safeguards for a low-variance gradient, which would end exploration early and push means beyond the action bounds."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_cv.config import Config
from sb3_cv.estimators.distributions import DiagonalGaussian, Distribution, MultiCategorical
from sb3_cv.estimators.outliers import compute_outlier_weights
from sb3_cv.estimators.surrogate import compute_signal_variance, scale_correction
from sb3_cv.policies.adapters import PolicyAdapter
from sb3_cv.rollout.builder import Rollout
from sb3_cv.rollout.minibatches import Minibatch

# Below this half-range, an optimizer step would move the mean by many σ.
MIN_HALF_RANGE = 0.1
# Above this one, the initial σ would exceed SB3's 1. A wide bound often stands for no bound.
MAX_HALF_RANGE = 2.0
MAX_NOISE_COST = 0.18  # of ``compute_noise_cost``, up to which the σ floor holds
# A running variance this far above a rollout's own comes from an outlier or from other units, and would stall learning.
# The ratio is multiplied by the rollout's weight, because a short rollout's own variance fluctuates more.
STALE_VARIANCE_RATIO = 1000
MASKED_LOG_PROB = -30.0  # below this, the policy itself has excluded an action


class ActionStabilizers:
    """The initialization, the σ floor and the bound penalty of a policy with Box actions.

    :param adapter: The policy.
    :param config: The iteration's options.
    :param relative_std: The initial σ as a fraction of the half-range, or ``None`` to keep the policy's.
    :param is_stock_policy: Whether one of SB3's own classes built the policy. Any other may be trained already.
    """

    def __init__(
        self, adapter: PolicyAdapter, config: Config, relative_std: float | None = None, is_stock_policy: bool = False
    ) -> None:
        space = adapter.policy.action_space
        assert isinstance(space, spaces.Box)
        self.adapter = adapter
        self.config = config
        self.is_stock_policy = is_stock_policy
        self.low = th.tensor(np.ravel(space.low), dtype=th.float32, device=adapter.policy.device)
        self.high = th.tensor(np.ravel(space.high), dtype=th.float32, device=adapter.policy.device)
        self.half_range = self.high / 2 - self.low / 2
        if adapter.policy.squash_output:  # the noise is added before tanh
            self.half_range.fill_(1.0)
        self.clamped_half_range = self.half_range.clamp(MIN_HALF_RANGE, MAX_HALF_RANGE)
        self.initial_std = None if relative_std is None else relative_std * self.clamped_half_range

    @th.no_grad()
    def initialize_policy(self) -> None:
        """Set a new stock policy's σ, unless it depends on the state, and move its mean one σ inside the bounds."""
        mean_bias = self.adapter.get_mean_bias()
        if not self.is_stock_policy or mean_bias is None or self.adapter.policy.squash_output:
            return
        std = self.half_range / 2 if self.initial_std is None else self.initial_std
        if (log_std := self.adapter.get_log_std()) is not None:
            if self.initial_std is not None:
                log_std.copy_(self.initial_std.log())
            std = log_std.exp()
        margin = th.minimum(std, self.half_range)
        mean_bias.clamp_(self.low + margin, self.high - margin)

    def compute_bound_penalty(self, distribution: Distribution | None) -> th.Tensor | None:
        """Return bound_penalty · mean(Σ (excess / half-range)²), if the penalty applies.

        The critic is constant beyond a bound, so no other term moves a mean back.

        :param distribution: The current policy at N states.
        """
        coefficient = self.config["bound_penalty"]
        if not isinstance(distribution, DiagonalGaussian) or self.adapter.policy.squash_output or not coefficient:
            return None
        mean = distribution.mean.detach()
        excess = mean - mean.clamp(self.low, self.high)
        gradient = excess * (2 * coefficient / len(mean) / self.clamped_half_range**2)
        return ((distribution.mean - (mean - excess / 2)) * gradient).sum()  # autograd through ``clamp`` is slower

    @contextmanager
    def constrain_std(self, samples: Minibatch | None, signal_variance: float | None) -> Iterator[None]:
        """After the enclosed update, raise σ to its floor, or to its previous value if that is lower.

        There is no floor while the noise cost exceeds ``MAX_NOISE_COST``, as where control must be precise.

        gSDE's σ depends on the features, so its root mean square over the samples takes its place.

        :param samples: As for ``compute_noise_cost``, or ``None`` if their distribution cannot be read.
        :param signal_variance: As for ``compute_noise_cost``.
        """
        log_floor = (self.config["std_floor"] * th.minimum(self.half_range, self.clamped_half_range)).log()  # [A]
        noise_cost = compute_noise_cost(samples, signal_variance).to(log_floor)
        log_floor = th.where(noise_cost > MAX_NOISE_COST, -th.inf, log_floor)
        log_std = self.adapter.get_log_std()
        log_shift = th.zeros_like(noise_cost)
        if (sde_log_std := self.adapter.get_sde_log_std()) is not None and samples is not None:
            log_std = sde_log_std
            action_log_std = self._measure_action_log_std(samples)
            log_floor = log_std.detach() + _average_if_shared(log_floor - action_log_std, log_std)
            log_shift = self._compute_initial_sde_shift(log_std, action_log_std)
        if log_std is None:
            yield
            return
        min_log_std = th.minimum(log_std.detach(), log_floor)
        yield
        with th.no_grad():
            log_std.add_(log_shift).clamp_(min=min_log_std)

    @contextmanager
    def override_std(self, log_std: th.Tensor) -> Iterator[None]:
        """After the enclosed update, replace the policy's log σ.

        :param log_std: [A].
        """
        yield
        parameter = self.adapter.get_log_std()
        assert parameter is not None
        parameter.detach().copy_(log_std)

    def _compute_initial_sde_shift(self, sde_log_std: th.Tensor, action_log_std: th.Tensor) -> th.Tensor:
        """Return the shift of gSDE's log σ down to the initial σ, which cannot be set before there are samples."""
        if self.initial_std is None:
            return sde_log_std.new_zeros(())
        log_shift = _average_if_shared(self.initial_std.log() - action_log_std, sde_log_std).clamp(max=0)
        return log_shift * (sde_log_std == 0).all()  # SB3's initial value, so not a trained or an assigned one

    def _measure_action_log_std(self, samples: Minibatch) -> th.Tensor:
        """Return the log of σ's root mean square over the samples, [A]."""
        if samples.correction is None:
            distribution = self.adapter.compute_detached_distribution(samples.inputs, samples.actions)
        else:
            distribution = samples.correction.gradients.old_distribution
        assert isinstance(distribution, DiagonalGaussian)
        return distribution.std.square().mean(0).log() / 2


def _average_if_shared(values: th.Tensor, sde_log_std: th.Tensor) -> th.Tensor:
    """Return ``values``, [A], or their mean if the coordinates share one column of ``sde_log_std``."""
    return values.mean() if sde_log_std.shape[1] == 1 else values


def compute_noise_cost(samples: Minibatch | None, signal_variance: float | None) -> th.Tensor:
    """Return −Σ ∂ E_a Q / ∂ log σ over the coordinates, in standard deviations of the advantages, or 0 if unknown.

    :param samples: All samples, with any correction.
    :param signal_variance: The running variance of the advantages, or ``None`` for that of these samples.
    """
    if samples is None or samples.correction is None or samples.correction.noise_effects is None or len(samples) < 2:
        return th.zeros(())
    variance = signal_variance or compute_signal_variance(samples.advantages, samples.correction)
    return -samples.correction.noise_effects.mean() / (variance**0.5 + 1e-8)


def compute_log_barrier(distribution: Distribution | None, coefficient: float) -> th.Tensor | None:
    """Return −coefficient · mean(log π) over all categories, if the barrier applies.

    The gradient of a softmax vanishes with an action's probability, so a low-variance gradient would discard actions
    irreversibly before the critic has learned their values. Against the barrier, an action keeps a probability that is
    inversely proportional to its disadvantage.

    :param distribution: The current policy at N states.
    :param coefficient: In the units of the normalized advantages.
    """
    if not isinstance(distribution, MultiCategorical) or not coefficient:
        return None
    return distribution.log_probs.clamp(min=MASKED_LOG_PROB).mean() * -coefficient


def downweight_outliers(samples: Minibatch, rollout: Rollout) -> Minibatch:
    """Return the samples with both terms of the estimator reweighted, if the rollout has an outlier reward.

    :param samples: All samples, with their correction.
    :param rollout: The rollout.
    """
    correction = samples.correction
    assert correction is not None
    residuals = samples.advantages + correction.advantage_offsets
    weights = compute_outlier_weights(residuals, correction.phi, rollout.transitions.total_rewards)
    return replace(samples, advantages=weights * samples.advantages, correction=scale_correction(correction, weights))


def update_running_variance(running_variance: float | None, rollout_variance: float, weight: float) -> float:
    """Return the variance that normalizes the advantages.

    Normalized by its own variance, a rollout with large outcomes would count no more than one without any.

    :param running_variance: The previous result, if any.
    :param rollout_variance: The new rollout's own variance.
    :param weight: The rollout's size divided by the size of the averaging window.
    """
    if running_variance is None or weight >= 1 or weight * running_variance > STALE_VARIANCE_RATIO * rollout_variance:
        return rollout_variance
    return running_variance + weight * (rollout_variance - running_variance)
