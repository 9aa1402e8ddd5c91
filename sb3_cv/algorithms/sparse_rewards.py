"""Exploration until a sparse reward is first found. Before that, the gradient would only minimize the action cost."""

import math

import numpy as np
import torch as th

from sb3_cv.algorithms.stabilizers import ActionStabilizers
from sb3_cv.estimators.distributions import DiagonalGaussian
from sb3_cv.rollout.builder import Rollout

# σ as a fraction of the half-range in each phase of a cycle. The low ones find a reward that needs precise actions.
CYCLE_RELATIVE_STDS = (1.5,) * 6 + (0.25, 0.1)
PHASES_PER_DELAY = 4
# The steps before the first cycle. σ is learned slowly, so a reward that the initial σ finds should be found first.
MIN_DELAY_STEPS = 5000
DELAY_STEPS_PER_ENV = 1000  # a long episode, whose only reward may come at its end
MAX_DURATION_RATIO = 20  # to the delay. It bounds the loss on a task that has no other reward.
MAX_UNTRAINED_MEAN_SPREAD = 0.25  # of σ: the standard deviation of a new policy's mean over the states
# Of the rewards' range and of their magnitude, for rounding errors.
RANGE_TOLERANCE = 1e-3
MAGNITUDE_TOLERANCE = 1e-4


def compute_exploration_log_std(
    stabilizers: ActionStabilizers, rollout: Rollout, trained_steps: int, env_count: int, may_be_pretrained: bool
) -> th.Tensor | None:
    """Return the log σ that replaces the result of this update, [A], or ``None`` if the exploration is over.

    :param stabilizers: The policy's stabilizers.
    :param rollout: The new rollout. All earlier ones had a result other than ``None``.
    :param trained_steps: The steps trained before it.
    :param env_count: The number of environments.
    :param may_be_pretrained: Whether the policy's parameters may have been trained elsewhere.
    """
    log_std = stabilizers.adapter.get_log_std()
    delay_steps = max(MIN_DELAY_STEPS, DELAY_STEPS_PER_ENV * env_count)
    if log_std is None or not log_std.requires_grad or stabilizers.initial_std is None:
        return None
    max_steps = MAX_DURATION_RATIO * delay_steps
    if trained_steps >= max_steps:
        return None
    initial_log_std = stabilizers.initial_std.log() if stabilizers.is_stock_policy else th.zeros_like(log_std)
    cycle_log_stds = [(relative_std * stabilizers.clamped_half_range).log() for relative_std in CYCLE_RELATIVE_STDS]
    own_log_stds = [initial_log_std, *cycle_log_stds] if trained_steps >= MIN_DELAY_STEPS else [initial_log_std]
    if not any(th.allclose(log_std, value, rtol=0, atol=1e-6) for value in own_log_stds):
        return None  # the user has assigned it
    if may_be_pretrained and _is_pretrained(rollout):
        return None
    steps = rollout.select_samples(rollout.raw_transitions)
    actions = steps.actions.clamp(stabilizers.low, stabilizers.high)
    if steps.terminated.any() or not is_action_cost(steps.total_rewards.numpy(force=True), actions.numpy(force=True)):
        return None
    total_steps = trained_steps + len(steps)
    if not delay_steps <= total_steps < max_steps:
        return initial_log_std
    phase_steps = len(steps) * math.ceil(delay_steps / PHASES_PER_DELAY / len(steps))  # so that no phase is skipped
    return cycle_log_stds[(total_steps - delay_steps) // phase_steps % len(cycle_log_stds)]


def is_action_cost(rewards: np.ndarray, actions: np.ndarray) -> bool:
    """Return whether the rewards are −(c + Σ wᵢ aᵢ² + w′ ‖a‖₁ + w″ ‖a‖₂), with no negative coefficient.

    :param rewards: [N].
    :param actions: [N, A], as the environment got them.
    """
    rewards = rewards.astype(np.float64)
    actions = actions.astype(np.float64)
    norms = [np.linalg.norm(actions, order, axis=1) for order in (1, 2)]
    features = np.column_stack([actions**2, *norms])  # [N, A + 2]
    if len(features) <= features.shape[1] + 1:  # any rewards would fit
        return False
    tolerance = RANGE_TOLERANCE * np.ptp(rewards) + MAGNITUDE_TOLERANCE * np.abs(rewards).max()
    weights = np.linalg.lstsq(features - features.mean(0), rewards.mean() - rewards)[0]
    constants = -rewards - features @ weights  # [N]
    has_no_negative_coefficient = min(constants.mean(), *(weights * features.max(0))) >= -tolerance
    return bool(has_no_negative_coefficient and np.ptp(constants) <= tolerance)


def compute_parameter_checksum(policy: th.nn.Module) -> float:
    """Return a number that changes with the action head's parameters. Those of other layers may be lazy.

    :param policy: The policy.
    """
    parameters = policy.named_parameters()
    return sum(parameter.detach().sum().item() for name, parameter in parameters if name.startswith("action_net."))


def _is_pretrained(rollout: Rollout) -> bool:
    distribution = rollout.old_distribution
    assert isinstance(distribution, DiagonalGaussian)
    return bool((distribution.mean.std(0) > MAX_UNTRAINED_MEAN_SPREAD * distribution.std).any())
