"""The effect of heavy-tailed returns on the critic loss, the critic weight and advantage normalization."""

import numpy as np
import pytest
import torch as th

from sb3_cv import QPropPG, SteinPPO
from sb3_cv.critic.losses import (
    INITIAL_EXPECTED_ERROR,
    HeadOutput,
    differentiate_error_weighted_loss,
    differentiate_squared_loss,
)
from sb3_cv.estimators.coefficients import RunningRegression, compute_regression_sums, compute_robust_regression_sums

from envs import CRITIC_CLASSES, get_weights, make_small_model, make_test_vec_env


def fit_tabular_critic(loss_function, targets, share_q_value=False):
    """Fit a Q-value and an expected error for each state, and return both.

    :param targets: Shape [state, sample].
    :param share_q_value: Fit a single Q-value for all states.
    """
    state_count = len(targets)
    q_values = th.zeros(1 if share_q_value else state_count, 1, requires_grad=True)
    log_errors = th.zeros(state_count, 1, requires_grad=True)
    optimizer = th.optim.Adam([q_values, log_errors], 0.05)
    for _ in range(500):
        optimizer.zero_grad()
        estimate = HeadOutput(q_values.expand_as(targets).flatten(), log_errors.expand_as(targets).flatten())
        with th.no_grad():
            _, gradients = loss_function(estimate, targets.flatten())
        th.autograd.backward(estimate, gradients)
        optimizer.step()
    return q_values.detach()[:, 0], INITIAL_EXPECTED_ERROR * log_errors.detach().exp()[:, 0]


def differentiate_huber_loss(estimate, targets):
    return None, HeadOutput((estimate.q_values - targets).clamp(-0.1, 0.1) / len(targets), th.zeros_like(targets))


@pytest.mark.parametrize(
    "loss_function, is_unbiased",
    [(differentiate_error_weighted_loss, True), (differentiate_squared_loss, True), (differentiate_huber_loss, False)],
)
def test_q_value_converges_to_mean_of_skewed_targets(loss_function, is_unbiased):
    targets = th.tensor([[0.5] * 20, [1.0] * 19 + [-9.0]])
    q_values, _ = fit_tabular_critic(loss_function, targets)
    equals_mean = q_values.tolist() == pytest.approx([0.5, 0.5], abs=0.01)
    assert equals_mean == is_unbiased


def test_weighted_loss_downweights_noisy_states_when_critic_underfits():
    targets = th.tensor([[-0.02, 0.02], [-1.0, 3.0]])
    weighted_q_value, predicted_errors = fit_tabular_critic(
        differentiate_error_weighted_loss, targets, share_q_value=True
    )
    assert abs(weighted_q_value.item()) < 0.02
    assert predicted_errors.tolist() == pytest.approx([0.02, 2.0], rel=0.25)

    unweighted_q_value, _ = fit_tabular_critic(differentiate_squared_loss, targets, share_q_value=True)
    assert unweighted_q_value.item() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    "compute_sums, is_robust", [(compute_robust_regression_sums, True), (compute_regression_sums, False)]
)
@pytest.mark.parametrize("true_slope", [0.0, 0.5])
def test_robust_regression_is_insensitive_to_single_outlier(compute_sums, is_robust, true_slope):
    generator = th.Generator().manual_seed(0)
    regression = RunningRegression(8000)
    for rollout_index in range(8):
        phi, noise = th.randn(2, 1024, generator=generator)
        targets = true_slope * phi + noise
        if rollout_index == 7:
            phi[0] = 30.0
            targets[0] = -300.0
        regression.add_sums(*map(float, compute_sums(targets, phi)), len(phi))
    is_accurate = regression.slope == pytest.approx(true_slope, abs=0.06)
    assert is_accurate == is_robust


@pytest.mark.parametrize("cls", CRITIC_CLASSES)
def test_signal_variance_is_moving_average_over_rollouts(cls):
    model = make_small_model(cls, make_test_vec_env(), control_variate=None, stabilize=True, scale_steps=64)
    variances = []
    for _ in range(3):
        model.learn(32)
        variances.append(np.var(model.rollout_buffer.advantages, ddof=1))
    assert model.signal_variance == pytest.approx(np.dot(variances, [0.25, 0.25, 0.5]), rel=1e-4)


def test_scale_steps_increases_update_for_high_variance_rollout():
    """The tenth rollout dominates the moving variance, so its advantages are divided by their own std / √10.

    With ``scale_steps=None`` they are divided by their own std.
    """

    def measure_tenth_update_norm(scale_steps):
        model = make_small_model(
            QPropPG,
            make_test_vec_env(),
            scale_steps=scale_steps,
            control_variate=None,
            stabilize=True,
            normalize_advantage=True,
            learning_rate=0.0,
            max_grad_norm=float("inf"),
            vf_coef=0.0,
            policy_kwargs={"optimizer_class": th.optim.SGD},
        )
        model.learn(9 * 32)
        model.get_env().envs[0].unwrapped.reward_scale = 1000.0
        model.lr_schedule = lambda _: 0.01
        previous_weights = get_weights(model)
        model.learn(32)
        return np.linalg.norm(get_weights(model) - previous_weights)

    norm_ratio = measure_tenth_update_norm(10_000) / measure_tenth_update_norm(None)
    assert norm_ratio == pytest.approx(10**0.5, rel=0.01)


def test_signal_variance_resets_after_outlier_rollout():
    model = make_small_model(QPropPG, make_test_vec_env(), n_steps=512, control_variate=None, stabilize=True)
    env = model.get_env().envs[0].unwrapped
    variances = []
    for reward_scale in (1.0, 1e6, 1.0):
        env.reward_scale = reward_scale
        model.learn(512)
        variances.append(model.signal_variance)
    initial_variance, outlier_variance, final_variance = variances
    assert outlier_variance > 1e10 * initial_variance
    assert final_variance < 2 * initial_variance


@pytest.mark.parametrize("critic_objective, trains_error_output", [("td", True), ("fitq", False)])
def test_only_td_objective_trains_expected_error_output(critic_objective, trains_error_output):
    model = make_small_model(SteinPPO, make_test_vec_env(), critic_objective=critic_objective).learn(64)
    _, output_bias = model.critic.network.head.mlp.layers[-1]
    assert (output_bias[-1].item() != 0) == trains_error_output


def test_agreement_of_trained_critic_is_insensitive_to_single_outlier_reward():
    model = make_small_model(SteinPPO, make_test_vec_env(), n_steps=256, gamma=0.0, learning_rate=0.0).learn(2048)
    previous_agreement = model.critic.monitor.agreement.slope
    assert previous_agreement > 0.5

    reward_offsets = iter([-1e4])
    env = model.get_env().envs[0].unwrapped
    env.reward = lambda action: float(action.sum()) + next(reward_offsets, 0.0)
    model.learn(256)
    assert model.critic.monitor.agreement.slope == pytest.approx(previous_agreement, rel=0.2)


def test_weighted_loss_gradient_equals_weighted_squared_error_gradient():
    predicted_errors = th.tensor([1.0, 3.0])  # the sample weights are in the ratio 3:1, and the mean error is 2
    q_values = th.tensor([2.0, -4.0])
    log_errors = (predicted_errors / INITIAL_EXPECTED_ERROR).log()
    _, gradients = differentiate_error_weighted_loss(HeadOutput(q_values, log_errors), th.zeros(2))
    assert gradients.q_values.tolist() == pytest.approx([0.75, -0.5])
