"""The stabilizers of Box actions: the σ floor, which a high noise cost disables, and the bound penalty."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_cv import QPropPG, SteinPPO
from sb3_cv.algorithms.stabilizers import ActionStabilizers
from sb3_cv.estimators.distributions import DiagonalGaussian
from sb3_cv.policies.factory import create_policy_adapter

from envs import NoisyRewardEnv, TargetActionEnv, make_box, make_small_model, make_test_vec_env


@pytest.mark.parametrize("reward_noise, is_floor_kept", [(0.0, False), (2.0, True)])
def test_floor_is_disabled_only_if_the_actions_noise_dominates_the_returns(reward_noise, is_floor_kept):
    env = make_test_vec_env(NoisyRewardEnv, 16, action_space=make_box(-1, 1, (1,)), reward_noise=reward_noise)
    options = {"critic_batch_size": 128, "critic_weight": 1.0, "n_epochs": 10, "learning_rate": 3e-3}
    std = make_small_model(SteinPPO, env, n_steps=16, gamma=0.0, **options).learn(5000).policy.log_std.exp().item()
    assert 0.28 < std < 0.4 if is_floor_kept else std < 0.15


@pytest.mark.parametrize("reward_noise, is_floor_kept", [(0.0, False), (2.0, True)])
def test_floor_of_a_linear_control_variate_reads_the_critics_curvature(reward_noise, is_floor_kept):
    env = make_test_vec_env(NoisyRewardEnv, 16, action_space=make_box(-1, 1, (1,)), reward_noise=reward_noise)
    options = {"critic_batch_size": 128, "critic_weight": 1.0, "learning_rate": 5e-2}
    std = make_small_model(QPropPG, env, n_steps=8, gamma=0.0, **options).learn(10_000).policy.log_std.exp().item()
    assert 0.28 < std < 0.5 if is_floor_kept else std < 0.15


def test_floor_is_disabled_by_the_total_cost_of_many_coordinates():
    """Each coordinate's cost is below the limit."""
    env = make_test_vec_env(NoisyRewardEnv, 16, action_space=make_box(-1, 1, (8,)), reward_noise=2.0)
    options = {"critic_batch_size": 128, "critic_weight": 1.0, "n_epochs": 10, "learning_rate": 3e-3}
    model = make_small_model(SteinPPO, env, n_steps=16, gamma=0.0, **options).learn(5000)
    assert model.policy.log_std.exp().mean() < 0.25


def collect_update(model):
    model.learn(0).collect_rollouts(model.env, model._init_callback(None), model.rollout_buffer, model.n_steps)
    return model._prepare_update()[0]


def compute_sde_std(update):
    """Return the root mean square of σ over the update's samples, by coordinate."""
    return update.compute_current_distribution().std.square().mean(0).sqrt()


@pytest.mark.parametrize(
    "cls, policy_kwargs, expected_stds",
    [
        (SteinPPO, {}, [0.1, 0.5]),
        (SteinPPO, {"net_arch": [256, 256], "activation_fn": th.nn.ReLU}, [0.1, 0.5]),
        (SteinPPO, {"squash_output": True}, [0.5, 0.5]),
        (SteinPPO, {"full_std": False}, [0.05**0.5] * 2),
        (QPropPG, {}, [0.15, 0.75]),
    ],
)
def test_first_update_lowers_gsde_noise_to_the_initial_std(cls, policy_kwargs, expected_stds):
    env = make_test_vec_env(action_space=spaces.Box(np.float32([-0.2, -1]), np.float32([0.2, 1])))
    model = cls("MlpPolicy", env, n_steps=256, use_sde=True, learning_rate=0.0, policy_kwargs=policy_kwargs, seed=0)
    stds = compute_sde_std(collect_update(model.learn(1)))
    th.testing.assert_close(stds, th.tensor(expected_stds), rtol=0.2, atol=0)


@pytest.mark.parametrize("case", ["explicit", "assigned", "small features"])
def test_first_update_keeps_other_gsde_noise(case):
    policy_kwargs = {"log_std_init": 0.0} if case == "explicit" else {}
    model = SteinPPO(
        "MlpPolicy", make_test_vec_env(), n_steps=64, use_sde=True, learning_rate=0.0, policy_kwargs=policy_kwargs
    )
    if case == "assigned":
        model.policy.log_std.data.fill_(0.1)
    if case == "small features":
        model.policy.mlp_extractor.policy_net[0].weight.data *= 0.01
    expected = model.policy.log_std.detach().clone()
    assert th.equal(model.learn(1).policy.log_std, expected)


def test_gsde_mean_starts_inside_bounds_that_exclude_zero():
    model = SteinPPO("MlpPolicy", make_test_vec_env(action_space=make_box(2, 4, (1,))), use_sde=True)
    assert model.policy.action_net.bias.item() == 2.5


@pytest.mark.parametrize("full_std, control_variate", [(True, "mlp"), (False, "mlp"), (True, None)])
@pytest.mark.parametrize("std_ratio, expected_factor", [(2.0, 0.5), (0.5, 1.0)])
def test_gsde_noise_falls_to_the_floor_and_no_further(full_std, control_variate, std_ratio, expected_factor):
    arguments = {"policy_kwargs": {"full_std": full_std}, "control_variate": control_variate, "stabilize": True}
    update = collect_update(make_small_model(SteinPPO, make_test_vec_env(), use_sde=True, **arguments))
    initial_std = compute_sde_std(update)
    stabilizers = update.stabilizers
    std_floor = (initial_std / stabilizers.half_range).log().mean().exp().item() / std_ratio
    stabilizers.config = update.config | {"std_floor": std_floor}
    with stabilizers.constrain_std(update.samples, None), th.no_grad():
        update.adapter.policy.log_std -= 5
    th.testing.assert_close(compute_sde_std(update), expected_factor * initial_std, rtol=0.01, atol=0)


def test_bound_penalty_has_the_documented_value_and_gradient():
    model = make_small_model(SteinPPO, make_test_vec_env(TargetActionEnv, action_space=make_box(-2, 2, (1,))))
    stabilizers = ActionStabilizers(create_policy_adapter(model.policy), model._resolve_config())
    mean = th.tensor([[5.0], [1.0]], requires_grad=True)
    penalty = stabilizers.compute_bound_penalty(DiagonalGaussian(mean, th.zeros(1)))
    expected = 0.1 * ((mean - mean.clamp(-2, 2)) / 2).square().mean()
    th.testing.assert_close((penalty, th.autograd.grad(penalty, mean)), (expected, th.autograd.grad(expected, mean)))
