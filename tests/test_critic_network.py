"""The critic's network."""

import pytest
import torch as th

from sb3_cv import SteinPPO
from sb3_cv.critic.heads import AdditiveHead, MlpHead, QHead
from sb3_cv.critic.losses import differentiate_error_weighted_loss, differentiate_squared_loss

from custom_components import ActionValue
from envs import ACTION_SPACES, RandomObservationEnv, TargetActionEnv, make_box, make_small_model, make_test_vec_env


@pytest.mark.parametrize(
    "action_type, options",
    [
        ("box", {}),
        ("box", {"control_variate": "quadratic"}),
        ("multidiscrete", {}),
        ("box", {"critic_class": ActionValue}),
    ],
)
def test_popart_preserves_q_when_the_target_statistics_change(action_type, options):
    env = make_test_vec_env(action_space=ACTION_SPACES[action_type])
    network = make_small_model(SteinPPO, env, **options).learn(64).critic.network
    generator = th.Generator().manual_seed(0)
    features = th.randn(20, 3, generator=generator)
    actions = th.rand(2, 20, 2 if action_type == "box" else 5, generator=generator)
    expected_q = network.compute_q_values(features, actions)
    previous_variance = network.popart.variance.item()

    targets = 300 + 100 * th.randn(500, generator=generator)
    normalized_targets = network.adapt_to_targets(targets)
    assert network.popart.variance > 100 * previous_variance
    assert expected_q.std() > 0.01
    th.testing.assert_close(network.compute_q_values(features, actions), expected_q, rtol=1e-4, atol=1e-4)
    th.testing.assert_close(network.popart.denormalize_outputs(normalized_targets), targets, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("head_class", [MlpHead, AdditiveHead])
@pytest.mark.parametrize("widths", [(), (8,), (8, 5, 6)])
@pytest.mark.parametrize("loss", [differentiate_error_weighted_loss, differentiate_squared_loss])
def test_explicit_backward_pass_equals_autograd(head_class, widths, loss):
    th.manual_seed(0)
    head = head_class(4, 3, widths)
    features = th.randn(20, 4, requires_grad=True)
    arguments = (features, th.randn(20, 3), th.randn(20), loss)

    def compute_gradients(set_gradients):
        features.grad = None
        return [set_gradients(head, *arguments), features.grad, *(parameter.grad for parameter in head.parameters())]

    expected = compute_gradients(QHead.set_gradients)
    assert all(gradient.any() for gradient in expected)
    th.testing.assert_close(compute_gradients(head_class.set_gradients), expected)


@pytest.mark.parametrize("widths", [(), (8, 5)])
def test_shared_first_layer_equals_one_pass_per_action(widths):
    th.manual_seed(0)
    head = MlpHead(4, 3, widths)
    features = th.randn(20, 4)
    actions = th.randn(2, 20, 3)
    expected = th.stack([head(features, sample).q_values for sample in actions])
    th.testing.assert_close(head(features, actions).q_values, expected)


class ConstantRewardEnv(RandomObservationEnv):
    def reward(self, action):
        return 1.0


@pytest.mark.parametrize("gamma, is_centered", [(0.9999, True), (0.99, False)])
def test_first_targets_of_a_constant_reward_are_equal_if_gamma_is_near_one(gamma, is_centered):
    """An uncut trace sums to 10. PopArt's statistics are those of the only refresh."""
    model = make_small_model(SteinPPO, make_test_vec_env(ConstantRewardEnv, length=1000), gamma=gamma).learn(1)
    popart = model.critic.network.popart
    assert (popart.variance.sqrt() < 0.1) == is_centered
    assert (abs(popart.mean - 10) < 0.1) == is_centered


@pytest.mark.parametrize("gamma, length, is_centered", [(0.99, 10**6, False), (0.995, 10**6, True), (0.995, 10, False)])
def test_centering_shifts_q_without_gradient_steps_only_at_long_horizons(gamma, length, is_centered):
    """Every reward is near -1, so Q's level is far below the first targets. Every second episode terminates."""
    env = make_test_vec_env(TargetActionEnv, action_space=make_box(-1e-3, 1e-3, (1,)), target=1.0, length=length)
    model = make_small_model(SteinPPO, env, gamma=gamma, n_steps=256, critic_learning_rate=0.0).learn(1024)

    def compute_q_value():
        return model.critic.network.compute_q_values(th.zeros(1, 1), th.zeros(1, 1, 1)).item()

    previous_q_value = compute_q_value()
    model.learn(1024)
    change = compute_q_value() - previous_q_value
    assert change < -5 if is_centered else abs(change) < 0.2
