"""Invalid arguments and non-finite values raise an error that names them, and leave the model usable."""

import contextlib

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.vec_env import VecNormalize

from sb3_cv import QPropPG, SteinPPO, SteinTRPO, VanillaPG
from sb3_cv.config import OPTION_DEFAULTS

from custom_components import NegatedAdvantageBuffer, ShiftedMeanPolicy
from envs import (
    ACTION_SPACES,
    CLASSES,
    CRITIC_CLASSES,
    RandomObservationEnv,
    TargetActionEnv,
    get_weights,
    make_box,
    make_small_model,
    make_test_vec_env,
    predict_action,
)


@pytest.mark.parametrize("cls", CRITIC_CLASSES)
@pytest.mark.parametrize("option_name", OPTION_DEFAULTS)
@pytest.mark.parametrize("value", ["nonsense", -1, float("nan")])
def test_invalid_option_error_names_the_option(cls, option_name, value):
    with pytest.raises(ValueError, match=f"{option_name}=.* is not allowed: use "):
        cls("MlpPolicy", make_test_vec_env(), **{option_name: value})


@pytest.mark.parametrize(
    "cls, kwargs, expected_message",
    [
        (SteinPPO, {"gamma": 1.5}, "gamma=1.5 is not allowed: use a number from 0 to 1"),
        (SteinPPO, {"n_steps": 0}, "n_steps=0"),
        (SteinPPO, {"n_steps": "many"}, "n_steps='many'"),
        (SteinPPO, {"batch_size": 0}, "batch_size=0"),
        (SteinPPO, {"learning_rate": "3e-4"}, "learning_rate='3e-4'"),
        (SteinPPO, {"trust_region": "kl"}, "use 'clip', 'kl_penalty'"),
        (SteinPPO, {"eta": "fixed"}, "eta='fixed' needs control_variate='linear'"),
        (SteinPPO, {"critic_objective": "fitq", "trace_lambda": 0.9}, "critic_objective='fitq' fits no Q"),
        (SteinTRPO, {"target_kl": 0}, "target_kl=0"),
        (QPropPG, {"eta": "optimal", "trace_lambda": 0.9}, "eta='optimal' belongs to the one-step estimator"),
        (QPropPG, {"eta": "fixed", "control_variate": None}, "control_variate is None"),
        (VanillaPG, {"returns": "gae", "baseline": "none"}, "returns='gae' needs baseline='value'"),
        (VanillaPG, {"returns": "total", "discount_weighting": True}, "remove discount_weighting"),
        (VanillaPG, {"n_episodes": 0}, "n_episodes=0"),
        (VanillaPG, {"n_episodes": 2, "rollout_buffer_class": NegatedAdvantageBuffer}, "remove rollout_buffer_class"),
        (
            SteinPPO,
            {"replay_size": 1e13, "replay_bytes": 1e15},
            r"The replay buffer would take [\d,.]+ GB, .* lower replay_size",
        ),
        (SteinPPO, {"replay_bytes": 10}, "replay_bytes=10 is too small"),
    ],
)
def test_constructor_rejects_invalid_arguments(cls, kwargs, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        cls("MlpPolicy", make_test_vec_env(), **kwargs)


@pytest.mark.parametrize(
    "kwargs", [{"control_variate": "quadratic"}, {"critic_objective": "minvar"}, {"eta": "optimal"}]
)
def test_gaussian_only_options_reject_discrete_actions(kwargs):
    with pytest.raises(ValueError, match="needs Box actions"):
        QPropPG("MlpPolicy", make_test_vec_env(action_space=ACTION_SPACES["discrete"]), **kwargs)


@pytest.mark.parametrize("cls", CRITIC_CLASSES)
def test_unknown_option_error_suggests_closest_name(cls):
    with pytest.raises(TypeError, match="did you mean 'trace_lambda'"):
        cls("MlpPolicy", make_test_vec_env(), trace_lamda=0.5)


class NonFiniteValueEnv(RandomObservationEnv):
    """Writes ``value`` into ``field_name`` ("reward" or "observation") at step number ``fault_step``."""

    def __init__(self, field_name, value, fault_step):
        super().__init__()
        self.field_name = field_name
        self.value = value
        self.fault_step = fault_step
        self.step_count = 0

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        self.step_count += 1
        if self.step_count == self.fault_step:
            if self.field_name == "reward":
                reward = self.value
            else:
                observation[1] = self.value
        return observation, reward, terminated, truncated, info


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("wrap_env", [VecNormalize, lambda env: env], ids=["VecNormalize", "unwrapped"])
@pytest.mark.parametrize(
    "field_name, value, fault_step",
    [
        ("reward", np.nan, 40),
        ("reward", np.inf, 40),
        ("observation", np.nan, 40),
        ("observation", -np.inf, 40),
        ("observation", np.nan, 42),
    ],
)
def test_non_finite_value_raises_before_weights_change(cls, wrap_env, field_name, value, fault_step):
    env = make_test_vec_env(NonFiniteValueEnv, field_name=field_name, value=value, fault_step=fault_step)
    model = make_small_model(cls, wrap_env(env)).learn(32)
    previous_weights = get_weights(model)
    with pytest.raises(ValueError, match=f"NaN or infinite {field_name} at step {fault_step}$"):
        model.learn(64, reset_num_timesteps=False)
    assert (get_weights(model) == previous_weights).all()

    model.learn(64, reset_num_timesteps=False)
    assert np.isfinite(get_weights(model)).all()


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("policy_class", [None, ShiftedMeanPolicy])
def test_policy_is_rolled_back_on_divergence(cls, policy_class):
    model = make_small_model(cls, make_test_vec_env(), policy_class).learn(32)
    previous_weights = get_weights(model)
    original_schedule = model.lr_schedule
    model.lr_schedule = lambda _: 1e30
    with pytest.raises(ValueError, match="update at step 64 diverged"):
        model.learn(32, reset_num_timesteps=False)
    assert (get_weights(model) == previous_weights).all()

    model.lr_schedule = original_schedule
    model.learn(64)
    assert np.isfinite(get_weights(model)).all()


def test_critic_is_rolled_back_on_divergence():
    model = make_small_model(SteinPPO, make_test_vec_env()).learn(256)
    previous_state = {name: tensor.clone() for name, tensor in model.critic.network.head.state_dict().items()}
    model.critic_learning_rate = 1e30
    previous_weights = get_weights(model)
    with pytest.warns(UserWarning, match="the critic diverged"):
        model.learn(512)
    th.testing.assert_close(model.critic.network.head.state_dict(), previous_state)
    assert (get_weights(model) != previous_weights).any()

    model.critic_learning_rate = 1e-3
    model.learn(512)
    assert np.isfinite(list(model.logger.name_to_value.values())).all()


class ConstantRewardEnv(RandomObservationEnv):
    def reward(self, action):
        return self.reward_scale


@pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")
@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("reward, episode_length, n_steps", [(0.0, 7, 8), (1.0, 1, 33), (1.0, 10**6, 8), (-1e4, 1, 8)])
def test_training_stays_finite_with_constant_reward(cls, reward, episode_length, n_steps):
    env = make_test_vec_env(ConstantRewardEnv, length=episode_length, reward_scale=reward)
    # With n_steps=33, the last minibatch has one sample.
    batch_kwargs = {"batch_size": 32} if cls in (SteinPPO, SteinTRPO) else {}
    model = make_small_model(cls, env, n_steps=n_steps, **batch_kwargs).learn(400)
    assert np.isfinite(get_weights(model)).all()
    for key, value in model.logger.name_to_value.items():
        if key != "train/explained_variance":
            assert np.isfinite(value), key


@pytest.mark.parametrize("fault", ["negative_curvature", "line_search_failure"])
def test_trpo_skips_invalid_policy_step(fault, monkeypatch):
    if fault == "negative_curvature":
        model = make_small_model(SteinTRPO, make_test_vec_env())
        monkeypatch.setattr(SteinTRPO, "hessian_vector_product", lambda self, params, grad, vector: -vector)
    else:
        model = make_small_model(SteinTRPO, make_test_vec_env(), target_kl=1e6, line_search_max_iter=1)
        model.set_env(make_test_vec_env())
    actor_state = {name: tensor.clone() for name, tensor in model.policy.state_dict().items() if "value" not in name}
    model.learn(32)
    assert model.logger.name_to_value["train/is_line_search_success"] == 0
    for name, expected_tensor in actor_state.items():
        assert model.policy.state_dict()[name].equal(expected_tensor), name


def test_std_floor_scales_with_action_range_and_never_increases_std(monkeypatch):
    monkeypatch.setattr("sb3_cv.algorithms.stabilizers.MAX_NOISE_COST", np.inf)  # the floor would yield on this task

    def train_and_get_std(action_bound, **kwargs):
        action_space = make_box(-action_bound, action_bound, (1,))
        env = make_test_vec_env(TargetActionEnv, 4, action_space=action_space, target=0.0)
        model = make_small_model(SteinPPO, env, learning_rate=3e-3, n_epochs=10, decay_steps=None, gamma=0.0, **kwargs)
        model.learn(6000)
        return model.policy.log_std.exp().item()

    assert train_and_get_std(1.0) == pytest.approx(0.3, rel=0.03)
    assert train_and_get_std(0.2) == pytest.approx(0.06, rel=0.03)
    assert train_and_get_std(1.0, policy_kwargs={"log_std_init": -3}) < 0.06
    assert train_and_get_std(1.0, std_floor=0.0) < 0.2


@pytest.mark.parametrize("bound_penalty, should_converge", [(0.1, True), (0.0, False)])
def test_bound_penalty_moves_out_of_bounds_mean_into_action_range(bound_penalty, should_converge):
    env = make_test_vec_env(TargetActionEnv, 4, action_space=make_box(-1, 1, (1,)), target=0.0)
    model = make_small_model(SteinPPO, env, n_epochs=10, gamma=0.0, bound_penalty=bound_penalty)
    model.policy.action_net.bias.data.fill_(5.0)
    model.learn(3000)
    has_converged = abs(predict_action(model).item()) < 0.5
    assert has_converged == should_converge


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:.*the critic diverged")
@pytest.mark.parametrize("cls", CRITIC_CLASSES)
def test_training_recovers_from_a_reward_that_overflows(cls):
    model = make_small_model(cls, make_test_vec_env()).learn(64)
    env = model.get_env().envs[0].unwrapped
    env.reward_scale = 1e37
    with contextlib.suppress(ValueError):
        model.learn(32)
    env.reward_scale = 1.0
    model.save("model")
    for recovered_model in (model, cls.load("model", make_test_vec_env())):
        recovered_model.learn(512)
        assert recovered_model.critic.network.popart.variance < 1e3
        assert recovered_model.logger.name_to_value["cv/residual_std"] < 1e2
        assert recovered_model.signal_variance < 1e3


def test_n_episodes_rejects_an_episode_that_does_not_end():
    model = make_small_model(VanillaPG, make_test_vec_env(TargetActionEnv, length=10**9), n_episodes=1)
    with pytest.raises(ValueError, match="has not ended after 10,000 steps"):
        model.learn(100)
    assert model.num_timesteps == 10_000
