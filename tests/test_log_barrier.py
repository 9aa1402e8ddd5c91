"""The stabilizer that keeps discrete actions from vanishing."""

import pytest
import torch as th
from gymnasium import spaces

from sb3_cv import QPropPG, SteinPPO, SteinTRPO
from sb3_cv.algorithms.stabilizers import compute_log_barrier
from sb3_cv.estimators.distributions import MultiCategorical

from envs import NoisyRewardEnv, TargetActionEnv, make_small_model, make_test_vec_env


def test_gradient_does_not_vanish_with_the_probability_and_ignores_masked_actions():
    logits = th.tensor([[0.0, -15.0, 0.0, 0.0]], requires_grad=True)
    log_probs = (logits + th.tensor([0.0, 0.0, -1e3, -1e8])).log_softmax(-1)
    penalty = compute_log_barrier(MultiCategorical(log_probs), 0.4)
    penalty.backward()
    assert penalty.item() == pytest.approx(0.4 * (0 + 15 + 30 + 30) / 4)
    assert logits.grad[0].tolist() == pytest.approx([0.1, -0.1, 0, 0], abs=1e-6)


@pytest.mark.parametrize(
    "kwargs, has_barrier",
    [({}, True), ({"log_barrier": 0}, False), ({"stabilize": False}, False), ({"critic_weight": 0.0}, False)],
)
def test_barrier_raises_a_vanished_probability(kwargs, has_barrier):
    """All actions have the same reward, so nothing else moves the policy."""
    env = make_test_vec_env(TargetActionEnv, action_space=spaces.Discrete(2), reward_scale=0.0)
    model = make_small_model(SteinPPO, env, **({"critic_weight": 1.0} | kwargs))
    with th.no_grad():
        model.policy.action_net.bias[1] = -20.0
    model.learn(320)
    assert (model.policy.action_net.bias[1] > -19.99) == has_barrier


def test_barrier_follows_the_scale_of_unnormalized_advantages():
    env = make_test_vec_env(TargetActionEnv, 8, action_space=spaces.Discrete(3), target=0, reward_scale=0.01)
    model = make_small_model(SteinPPO, env, gamma=0.0, normalize_advantage=False, critic_weight=1.0, n_epochs=8)
    assert model.learn(2560).policy.get_distribution(th.ones(1, 1)).distribution.probs[0, 0] > 0.8


@pytest.mark.parametrize("cls, kwargs", [(SteinTRPO, {}), (QPropPG, {"learning_rate": 0.02})])
def test_barrier_persists_after_the_policy_has_converged(cls, kwargs):
    env = make_test_vec_env(NoisyRewardEnv, 8, action_space=spaces.Discrete(2))
    model = make_small_model(cls, env, n_steps=8, gamma=0.0, critic_weight=1.0, **kwargs).learn(4000)
    assert 1e-3 < model.policy.get_distribution(th.ones(1, 1)).distribution.probs[0, 1] < 0.1
