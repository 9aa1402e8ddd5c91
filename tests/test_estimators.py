"""The mathematics in ``sb3_cv.estimators``, without a model."""

import pytest
import torch as th
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_cv.batches import PolicyInput, Transitions
from sb3_cv.estimators.baselines import HorizonBaseline, TimeBaseline
from sb3_cv.estimators.coefficients import AdaptiveEta, RunningRegression, compute_min_var_loss, compute_regression_sums
from sb3_cv.estimators.distributions import DiagonalGaussian, MultiCategorical
from sb3_cv.estimators.returns import (
    center_errors,
    compute_discounted_sum,
    compute_retrace_targets,
    compute_traced_residuals,
)
from sb3_cv.estimators.surrogate import (
    Correction,
    ExpectationGradients,
    compute_kl_limit,
    compute_signal_variance,
    compute_surrogate,
)

quick_settings = settings(max_examples=25, derandomize=True, deadline=None, database=None)
seeds = st.integers(0, 2**31)
SAMPLE_COUNT = 50


def make_transitions(rewards, **columns):
    """Return transitions that by default neither terminate nor are truncated."""
    defaults = {
        "inputs": PolicyInput(observations=None),
        "actions": None,
        "log_probs": th.zeros_like(rewards),
        "reward_offsets": th.zeros_like(rewards),
        "is_transition": th.ones_like(rewards, dtype=bool),
        "terminated": th.zeros_like(rewards, dtype=bool),
    }
    return Transitions(rewards=rewards, **(defaults | columns))


@quick_settings
@given(seeds, st.integers(1, 70))
def test_discounted_sum_solves_its_recursion(seed, length):
    th.manual_seed(seed)
    terms = th.randn(length, 3)
    discounts = th.rand(length, 3) * (th.rand(length, 3) > 0.1)
    sums = compute_discounted_sum(terms, discounts)
    th.testing.assert_close(sums, terms + discounts * th.cat([sums[1:], th.zeros(1, 3)]))


def test_residual_trace_stops_at_terminations_and_truncations():
    q_values = th.tensor([1.0, 2, 3, 99, 4, 99])
    expected_q = th.tensor([10.0, 20, 30, 40, 50, 60])
    transitions = make_transitions(
        th.tensor([4.0, 6, 7, 99, 8, 99]),
        reward_offsets=th.tensor([1.0, 0, 0, 0, 0, 0]),
        is_transition=th.tensor([1, 1, 1, 0, 1, 0]).bool(),
        terminated=th.tensor([0, 1, 0, 0, 0, 0]).bool(),
    )
    residuals = compute_traced_residuals(q_values, expected_q, transitions, gamma=0.5, decay=0.5)
    assert residuals.tolist() == [(5 + 10 - 1) + 0.25 * (6 - 2), 6 - 2, 7 + 20 - 3, 0, 8 + 30 - 4, 0]


def test_retrace_weighs_each_error_by_the_truncated_ratios_of_the_later_actions():
    """Every error is 1. The first action's ratio is irrelevant, and a ratio of 4 counts as 1."""
    zeros = th.zeros(5, 1)
    ratios = th.tensor([[0.01], [0.5], [4.0], [0.25], [1.0]])
    behavior_log_probs = th.tensor([[-1.0], [-2.0], [-3.0], [-0.5], [-1.0]])
    segments = make_transitions(th.ones(5, 1), log_probs=behavior_log_probs)
    log_probs = behavior_log_probs + ratios.log()
    targets = compute_retrace_targets(zeros, zeros, log_probs, segments, gamma=1.0, critic_lambda=0.8)
    third = 1 + 0.8 * 0.25
    second = 1 + 0.8 * third
    assert targets[:, 0].tolist() == pytest.approx([1 + 0.8 * 0.5 * second, second, third, 1, 0])


@pytest.mark.parametrize("uses_ratios", [True, False])
def test_retrace_fixed_point_is_the_target_policys_q(uses_ratios):
    """In one state with rewards 0 and 1, a uniform behavior policy collects data for a policy with p(1) = 0.9."""
    gamma = 0.8
    probabilities = th.tensor([0.1, 0.9])
    actions = th.randint(2, (32, 4000), generator=th.Generator().manual_seed(0))
    segments = make_transitions(actions.float(), log_probs=th.full(actions.shape, 0.5).log())
    log_probs = probabilities.log()[actions] if uses_ratios else segments.log_probs
    exact_q = th.tensor([0.0, 1.0]) + gamma * 0.9 / (1 - gamma)
    # With an error in Q(0) alone, Retrace contracts monotonically, whereas the uncorrected trace overshoots in Q(1).
    q_table = exact_q + th.tensor([1.0, 0.0])
    expected_q = (probabilities @ q_table).expand(actions.shape)
    targets = compute_retrace_targets(q_table[actions], expected_q, log_probs, segments, gamma=gamma, critic_lambda=1.0)
    errors = targets[0, actions[0] == 1] - exact_q[1]
    assert (abs(errors.mean()) < 0.1) == uses_ratios


def compute_centered_targets(q_values, log_probs, segments, gamma=1.0):
    trace_length = 1 / (1 - 0.9 * gamma)
    centered, target_offset = center_errors(q_values, q_values, segments, gamma=gamma, trace_length=trace_length)
    targets = compute_retrace_targets(q_values, q_values, log_probs, centered, gamma=gamma, critic_lambda=0.9)
    return (targets + target_offset)[:-1]


@quick_settings
@given(seeds)
def test_centered_targets_do_not_depend_on_where_a_trace_is_cut(seed):
    """Every error is 2, so an uncut trace sums to 20."""
    th.manual_seed(seed)
    segments = make_transitions(th.full((8, 5), 2.0))
    targets = compute_centered_targets(th.zeros(8, 5), th.randn(8, 5), segments)
    th.testing.assert_close(targets, th.full((7, 5), 20.0))


def test_centering_preserves_the_targets_of_traces_that_reach_a_termination():
    terminated = th.tensor([[False], [False], [True], [False]])
    segments = make_transitions(th.tensor([[1.0], [2.0], [4.0], [0.0]]), terminated=terminated)
    targets = compute_centered_targets(th.zeros(4, 1), th.zeros(4, 1), segments)
    assert targets[:, 0].tolist() == pytest.approx([1 + 0.9 * 5.6, 2 + 0.9 * 4, 4])


@quick_settings
@given(seeds)
def test_true_q_is_the_fixed_point_of_centered_targets(seed):
    th.manual_seed(seed)
    rewards = th.randn(12, 3)
    terminated = th.rand(12, 3) < 0.2
    exact_q = compute_discounted_sum(rewards, 0.95 * ~terminated)
    targets = compute_centered_targets(exact_q, th.randn(12, 3), make_transitions(rewards, terminated=terminated), 0.95)
    th.testing.assert_close(targets, exact_q[:-1])


@quick_settings
@given(seeds)
def test_distributions_match_torch_distributions(seed):
    th.manual_seed(seed)
    mean, log_std, other_mean, other_log_std = th.randn(4, 5, 3, dtype=th.float64)
    gaussian = DiagonalGaussian(mean, log_std)
    normal = th.distributions.Normal(mean, log_std.exp())
    other_normal = th.distributions.Normal(other_mean, other_log_std[0].exp())
    th.testing.assert_close(gaussian.compute_log_probs(other_mean), normal.log_prob(other_mean).sum(-1))
    th.testing.assert_close(gaussian.compute_entropy(), normal.entropy().sum(-1))
    expected_kl = th.distributions.kl_divergence(normal, other_normal).sum(-1)
    th.testing.assert_close(gaussian.compute_kl(DiagonalGaussian(other_mean, other_log_std[0])), expected_kl)

    first = th.distributions.Categorical(logits=mean)
    second = th.distributions.Categorical(logits=log_std)
    th.testing.assert_close(MultiCategorical(first.logits).compute_entropy(), first.entropy())
    actual_kl = MultiCategorical(first.logits).compute_kl(MultiCategorical(second.logits))
    th.testing.assert_close(actual_kl, th.distributions.kl_divergence(first, second))


def make_random_correction(seed=0):
    """Return a random correction of a two-dimensional Gaussian policy, and actions sampled from that policy."""
    th.manual_seed(seed)
    distribution = DiagonalGaussian(th.randn(SAMPLE_COUNT, 2), th.zeros(2))
    mean_gradient, std_gradient, noise = th.randn(3, SAMPLE_COUNT, 2)
    gradients = ExpectationGradients(
        old_distribution=distribution, mean_gradient=mean_gradient, std_gradient=std_gradient
    )
    correction = Correction(
        advantage_offsets=th.randn(SAMPLE_COUNT), phi=th.randn(SAMPLE_COUNT), gradients=gradients, critic_weight=1.0
    )
    return correction, distribution.compute_actions(noise)


def evaluate_surrogate(correction, actions, advantages=None, mean_shift=0.0, **kwargs):
    """Return the objective and its gradients in the mean and in log σ. By default the residuals are zero."""
    old_distribution = correction.gradients.old_distribution
    mean = (old_distribution.mean + mean_shift).requires_grad_()
    log_std = old_distribution.log_std.clone().requires_grad_()
    distribution = DiagonalGaussian(mean, log_std)
    log_ratios = distribution.compute_log_probs(actions) - old_distribution.compute_log_probs(actions)
    if advantages is None:
        advantages = -correction.advantage_offsets
    objective = compute_surrogate(log_ratios, distribution, advantages, correction, **kwargs).objective
    return objective, *th.autograd.grad(objective, [mean, log_std])


@quick_settings
@given(seeds, st.floats(0.01, 100))
def test_normalization_divides_both_terms_by_the_same_scale(seed, advantage_std):
    correction, actions = make_random_correction(seed)
    advantages = advantage_std * th.randn(SAMPLE_COUNT)
    advantages -= (advantages + correction.advantage_offsets).mean()
    scale = compute_signal_variance(advantages, correction).sqrt()
    _, *plain_gradients = evaluate_surrogate(correction, actions, advantages)
    _, *normalized_gradients = evaluate_surrogate(correction, actions, advantages, scale=scale)
    expected_scale = ((advantages + correction.advantage_offsets).var() + correction.phi.var()).sqrt()
    expected = [gradient / expected_scale for gradient in plain_gradients]
    th.testing.assert_close(normalized_gradients, expected, rtol=1e-3, atol=1e-5)


def test_expectation_objective_is_linear_within_the_kl_limit_and_minimizes_kl_beyond_it():
    correction, actions = make_random_correction()
    mean_gradient = correction.gradients.mean_gradient
    objective, _, _ = evaluate_surrogate(correction, actions, mean_shift=0.01 * mean_gradient)
    th.testing.assert_close(objective, 0.01 * mean_gradient.square().sum(-1).mean())

    limit_shift = compute_kl_limit(0.2) ** 0.5  # a shift of this size in both coordinates has that KL
    _, gradient_within, _ = evaluate_surrogate(correction, actions, mean_shift=0.9 * limit_shift, clip_range=0.2)
    _, gradient_beyond, _ = evaluate_surrogate(correction, actions, mean_shift=1.1 * limit_shift, clip_range=0.2)
    th.testing.assert_close(gradient_within, mean_gradient / SAMPLE_COUNT)
    th.testing.assert_close(gradient_beyond, th.full_like(mean_gradient, -1.1 * limit_shift / SAMPLE_COUNT))


def test_reweighted_objective_multiplies_the_second_term_by_the_importance_ratio():
    correction, actions = make_random_correction()
    old_distribution = correction.gradients.old_distribution
    distribution = DiagonalGaussian(old_distribution.mean + 0.3, old_distribution.log_std)
    ratios = (distribution.compute_log_probs(actions) - old_distribution.compute_log_probs(actions)).exp()
    expected = ratios[:, None] * correction.gradients.mean_gradient / SAMPLE_COUNT
    _, *gradients = evaluate_surrogate(correction, actions, mean_shift=0.3, reweighting_actions=actions)
    th.testing.assert_close(gradients, [expected, (expected * (actions - distribution.mean)).sum(0)])


def test_min_var_loss_is_the_variance_of_the_per_sample_gradients():
    th.manual_seed(0)
    mean = th.randn(40, 2, requires_grad=True)
    variance = (th.rand(40, 2) + 0.5).requires_grad_()
    residuals = th.randn(40)
    noise, phi_gradients = th.randn(2, 40, 2)
    actions = mean + variance.sqrt() * noise
    distribution = DiagonalGaussian(mean, 0.5 * variance.log())
    objective = (distribution.compute_log_probs(actions.detach()) * residuals).sum() + (phi_gradients * actions).sum()
    expected = th.cat(th.autograd.grad(objective, [mean, variance]), -1).var(0, correction=0).sum()
    th.testing.assert_close(compute_min_var_loss(distribution, actions, residuals, phi_gradients), expected)


def test_running_regression_tracks_the_recent_slope():
    th.manual_seed(0)
    regression = RunningRegression(window_size=1000)
    assert regression.slope == 0
    for slope in [2.0] * 5 + [-1.0] * 8:
        predictors = th.randn(1000)
        outcomes = 7 + slope * predictors + 0.1 * th.randn(1000)
        regression.add_sums(*map(float, compute_regression_sums(outcomes, predictors)), 1000)
    assert regression.slope == pytest.approx(-1, abs=0.02)


def test_adaptive_eta_depends_on_the_state_and_not_on_the_newest_batch():
    th.manual_seed(0)
    regression = AdaptiveEta(window_size=8000)
    features = th.tensor([[-1.0], [1.0]]).repeat(2000, 1)
    assert not regression.predict_eta(features).any()
    for true_eta in (1 + 0.5 * features[:, 0], th.tensor(-1.0)):
        phi, noise = th.randn(2, 4000)
        regression.add_batch(features, true_eta * phi + noise, phi)
    assert regression.predict_eta(features[:2]).tolist() == pytest.approx([0.5, 1.5], abs=0.1)


def test_time_baseline_excludes_the_episode_that_it_corrects():
    baseline = TimeBaseline()
    episode_steps = th.tensor([0, 1, 0, 1, 2, 0, 0])
    returns = th.tensor([1.0, 2, 3, 4, 5, 8, 999])
    loss_mask = th.arange(7) < 6
    assert baseline(returns, episode_steps, loss_mask, is_independent=True)[:6].tolist() == [5.5, 4, 4.5, 2, 0, 2]
    assert baseline(th.tensor([50.0, 60]), episode_steps[:2], loss_mask[:2], is_independent=False).tolist() == [4, 3]


@pytest.mark.parametrize("gamma", [0.8, 1.0])
def test_horizon_baseline_fits_its_formula_to_earlier_batches_only(gamma):
    baseline = HorizonBaseline()
    episode_steps = th.arange(10).repeat(20)
    features = th.randn(200, 1, generator=th.Generator().manual_seed(0))
    remaining_steps = th.tensor([sum(gamma**k for k in range(10 - step)) for step in episode_steps.tolist()])
    returns = 2 * features[:, 0] + (1 - features[:, 0]) * remaining_steps
    loss_mask = th.arange(200) < 190
    assert not baseline(th.where(loss_mask, returns, 999), episode_steps, loss_mask, features, gamma).any()
    predictions = baseline(returns + 50, episode_steps, loss_mask, features, gamma)
    th.testing.assert_close(predictions, returns, atol=0.2, rtol=0.02)
