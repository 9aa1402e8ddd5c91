"""Discounted sums along trajectories. Time is the first axis, of length T; further axes are independent."""

from dataclasses import replace

import torch as th

from sb3_cv.batches import Trajectories, Transitions


def compute_discounted_sum(terms: th.Tensor, discounts: th.Tensor) -> th.Tensor:
    """Solve ``x[t] = terms[t] + discounts[t] * x[t + 1]`` with ``x[T] = 0``, by a parallel scan of log₂ T passes.

    :param terms: [T, ...].
    :param discounts: [T, ...].
    """
    sums = terms.clone()
    discounts = discounts.clone()
    span = 1
    while span < len(sums):
        sums[:-span] += discounts[:-span] * sums[span:]
        discounts[:-span] = discounts[:-span] * discounts[span:]
        span *= 2
    return sums


def compute_gae(
    rewards: th.Tensor, values: th.Tensor, continues: th.Tensor, *, gamma: float, gae_lambda: float
) -> th.Tensor:
    """Return generalized advantage estimates (Schulman et al., 2016), [T].

    :param rewards: [T], including the value bootstrap where a trajectory is truncated.
    :param values: [T].
    :param continues: [T], whether the following row is the next step of the same episode.
    :param gamma: The discount factor.
    :param gae_lambda: The trace decay λ.
    """
    discounts = gamma * continues
    td_errors = rewards + discounts * values.roll(-1, 0) - values
    return compute_discounted_sum(td_errors, gae_lambda * discounts)


def recompute_gae(trajectories: Trajectories, gae_lambda: float) -> th.Tensor:
    """Return GAE with another λ than that of ``trajectories.advantages``, [T].

    :param trajectories: The rewards and values.
    :param gae_lambda: The trace decay λ.
    """
    return compute_gae(
        trajectories.rewards,
        trajectories.values,
        trajectories.continues,
        gamma=trajectories.gamma,
        gae_lambda=gae_lambda,
    )


def compute_traced_residuals(
    q_values: th.Tensor, expected_q: th.Tensor, transitions: Transitions, *, gamma: float, decay: th.Tensor | float
) -> th.Tensor:
    """Return the traced sum of the errors r + γ E_a Q(s′, a) − Q(s, a) (Cheng et al., 2019), [T, ...].

    Rows that start no transition only supply their ``expected_q``. So does the last row, unless it terminates.

    :param q_values: [T, ...], at the sampled actions.
    :param expected_q: [T, ...], under the current policy.
    :param transitions: With columns of shape [T, ...].
    :param gamma: The discount factor.
    :param decay: λ, or [T, ...] with the factor by which each row's residual enters the preceding row's.
    """
    is_transition = transitions.is_transition.clone()
    is_transition[-1] &= transitions.terminated[-1]
    discounts = gamma * (is_transition & ~transitions.terminated)
    td_errors = is_transition * (transitions.total_rewards + discounts * expected_q.roll(-1, 0) - q_values)
    if isinstance(decay, th.Tensor):
        decay = decay.roll(-1, 0)
    return compute_discounted_sum(td_errors, discounts * decay)


def compute_retrace_targets(
    q_values: th.Tensor,
    expected_q: th.Tensor,
    log_probs: th.Tensor,
    segments: Transitions,
    *,
    gamma: float,
    critic_lambda: float,
) -> th.Tensor:
    """Return Retrace(λ) targets (Munos et al., 2016), [T, segment].

    :param q_values: [T, segment], at the replayed actions.
    :param expected_q: [T, segment], under the current policy.
    :param log_probs: [T, segment], of the replayed actions under the current policy.
    :param segments: With columns of shape [T, segment].
    :param gamma: The discount factor.
    :param critic_lambda: The trace decay λ.
    """
    truncated_ratios = (log_probs - segments.log_probs).clamp(max=0).exp()
    decay = critic_lambda * truncated_ratios
    return q_values + compute_traced_residuals(q_values, expected_q, segments, gamma=gamma, decay=decay)


def center_errors(
    q_values: th.Tensor,
    expected_q: th.Tensor,
    segments: Transitions,
    *,
    gamma: float,
    trace_length: float,
    max_uncentered_discount: float = 0.0,
) -> tuple[Transitions, th.Tensor]:
    """Return segments whose one-step errors have zero mean, and the scalar that completes their Retrace targets.

    Until Q's level has converged, which takes about 1 / (1 − γ) backups, all errors share a mean. A target accumulates
    it once per step of its trace, so targets would differ by where an importance ratio or the segment's end cuts them.
    With the results, each gets it ``trace_length`` times, unless its episode terminates sooner. The true Q has no mean
    error, so it remains the fixed point.

    :param q_values: [T, segment], at the replayed actions.
    :param expected_q: [T, segment], under the current policy.
    :param segments: With columns of shape [T, segment].
    :param gamma: The discount factor.
    :param trace_length: The sum of the weights of an uncut trace.
    :param max_uncentered_discount: Nothing changes unless γ · (1 − the termination rate) exceeds this.
    """
    errors = compute_traced_residuals(q_values, expected_q, segments, gamma=gamma, decay=0.0)[:-1]
    # A terminal row cancels the returned scalar for the rest of the trace.
    error_counts = th.where(segments.terminated, trace_length, 1.0) * segments.is_transition
    mean_error = errors.sum() / error_counts[:-1].sum().clamp(min=1)
    termination_rate = (segments.terminated & segments.is_transition).sum() / segments.is_transition.sum().clamp(min=1)
    mean_error = mean_error * (gamma * (1 - termination_rate) > max_uncentered_discount)
    return replace(segments, rewards=segments.rewards - mean_error * error_counts), mean_error * trace_length
