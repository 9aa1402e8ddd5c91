"""σ before a sparse reward is first found."""

from collections import deque
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_cv import QPropPG, RecurrentSteinPPO, SteinPPO, SteinTRPO
from sb3_cv.algorithms import sparse_rewards
from sb3_cv.algorithms.sparse_rewards import is_action_cost

from envs import make_box, make_small_model

EPISODE_LENGTH = 80
INITIAL_STD = 0.25
EXPLORATION_STD = 0.75


@pytest.fixture(autouse=True)
def shorten_delay(monkeypatch):
    monkeypatch.setattr(sparse_rewards, "MIN_DELAY_STEPS", 96)
    monkeypatch.setattr(sparse_rewards, "DELAY_STEPS_PER_ENV", 40)


def compute_quadratic_cost(action):
    return -np.square(action).sum()


class SparseEnv(gym.Env):
    """Has only a time limit and a cost of the action, apart from one bonus or termination at ``event_step``."""

    observation_space = make_box(-1, 1, (2,))
    action_space = make_box(-0.5, 0.5, (2,))

    def __init__(self, compute_reward=compute_quadratic_cost, event_step=None, bonus=0.0):
        self.compute_reward = compute_reward
        self.event_step = event_step
        self.bonus = bonus
        self.step_count = 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.step_count += 1
        is_event = self.step_count == self.event_step
        observation = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        reward = self.compute_reward(action) + is_event * self.bonus
        return observation, float(reward), is_event and not self.bonus, self.step_count % EPISODE_LENGTH == 0, {}


class CustomPolicy(ActorCriticPolicy):
    pass


def make_env(env_count=1, **kwargs):
    return make_vec_env(partial(SparseEnv, **kwargs), env_count, seed=0)


def record_stds(model, rollout_count):
    """Return the mean σ after each rollout of 32 steps."""
    return [model.learn(32, reset_num_timesteps=False).policy.log_std.exp().mean().item() for _ in range(rollout_count)]


@pytest.mark.parametrize("is_normalized", [False, True])
@pytest.mark.parametrize(
    "compute_reward", [compute_quadratic_cost, lambda action: -1 - np.abs(action).sum(), lambda _: 0, lambda _: -1]
)
def test_std_is_constant_during_the_delay_and_then_high(compute_reward, is_normalized):
    env = make_env(compute_reward=compute_reward)
    model = make_small_model(SteinPPO, VecNormalize(env) if is_normalized else env)
    assert record_stds(model, 6) == pytest.approx([INITIAL_STD] * 2 + [EXPLORATION_STD] * 4)


@pytest.mark.parametrize(
    "cls, policy",
    [(SteinTRPO, "MlpPolicy"), (QPropPG, "MlpPolicy"), (RecurrentSteinPPO, "MlpLstmPolicy"), (SteinPPO, CustomPolicy)],
)
def test_other_classes_and_policies_explore(cls, policy):
    assert record_stds(make_small_model(cls, make_env(), policy), 4)[-1] == pytest.approx(EXPLORATION_STD)


@pytest.mark.parametrize("is_assigned, expected_std", [(False, EXPLORATION_STD), (True, INITIAL_STD)])
def test_mean_with_a_large_spread_is_pretrained_only_if_it_was_assigned(monkeypatch, is_assigned, expected_std):
    monkeypatch.setattr(sparse_rewards, "MAX_UNTRAINED_MEAN_SPREAD", 0.01)
    models = [make_small_model(SteinPPO, make_env(), policy_kwargs={"ortho_init": False}, seed=seed) for seed in (0, 1)]
    if is_assigned:
        models[0].policy.load_state_dict(models[1].policy.state_dict())
    assert record_stds(models[0], 4)[-1] == pytest.approx(expected_std, rel=0.05)


def test_policy_with_lazy_parameters_explores():
    class LazyExtractor(FlattenExtractor):
        def __init__(self, observation_space):
            super().__init__(observation_space)
            self.flatten = th.nn.LazyLinear(self.features_dim)

    policy_kwargs = {"features_extractor_class": LazyExtractor, "ortho_init": False}
    model = make_small_model(SteinPPO, make_env(), policy_kwargs=policy_kwargs)
    assert record_stds(model, 4)[-1] == pytest.approx(EXPLORATION_STD)


def test_stock_policy_from_a_factory_explores():
    model = make_small_model(SteinPPO, make_env(), lambda *args, **kwargs: ActorCriticPolicy(*args, **kwargs))
    assert record_stds(model, 4) == pytest.approx([1.0] * 2 + [EXPLORATION_STD] * 2)


@pytest.mark.parametrize("bonus", [0.0, 0.1])
@pytest.mark.parametrize("event_step, expected_std", [(10, INITIAL_STD), (97, EXPLORATION_STD)])
def test_one_event_ends_the_exploration_permanently(bonus, event_step, expected_std):
    stds = record_stds(make_small_model(SteinPPO, make_env(event_step=event_step, bonus=bonus)), 8)
    assert stds[-1] == pytest.approx(expected_std, rel=0.05)
    assert len(set(stds[-4:])) == 4


def test_exploration_continues_after_loading_and_ends_at_its_step_limit(tmp_path):
    make_small_model(SteinPPO, make_env()).learn(96).save(tmp_path / "model")
    model = SteinPPO.load(tmp_path / "model", make_env())
    assert record_stds(model, 1) == pytest.approx([EXPLORATION_STD])
    model.trained_steps = 20 * 96 - 32
    stds = record_stds(model, 3)
    assert stds[0] == pytest.approx(INITIAL_STD)
    assert stds[-1] < 0.999 * INITIAL_STD


@pytest.mark.parametrize("n_steps", [32, 96])
def test_each_cycle_ends_with_two_low_stds(n_steps):
    model = make_small_model(SteinPPO, make_env(), n_steps=n_steps).learn(96)
    assert record_stds(model, 9) == pytest.approx([EXPLORATION_STD] * 5 + [0.125, 0.05] + [EXPLORATION_STD] * 2)


def test_reward_that_needs_low_noise_is_found_and_keeps_the_std_low():
    recent_actions = deque([np.ones(2)], maxlen=10)

    def compute_reward(action):
        recent_actions.append(action)
        return (np.std(recent_actions, axis=0).max() < 0.07) + compute_quadratic_cost(action)

    stds = record_stds(make_small_model(SteinPPO, make_env(compute_reward=compute_reward), learning_rate=1e-5), 13)
    assert max(stds) == pytest.approx(EXPLORATION_STD)
    assert stds[-1] < 0.15


def test_weights_that_are_assigned_after_an_update_end_the_exploration():
    model = make_small_model(SteinPPO, make_env()).learn(32)
    model.policy.action_net.weight.data *= 100
    assert record_stds(model, 4)[-1] == pytest.approx(INITIAL_STD, rel=0.05)


@pytest.mark.parametrize("trained_steps, expected_std", [(0, INITIAL_STD), (32, EXPLORATION_STD)])
def test_loaded_policy_is_tested_for_pretraining_only_before_its_first_update(
    tmp_path, monkeypatch, trained_steps, expected_std
):
    model = make_small_model(SteinPPO, make_env()).learn(trained_steps)
    model.policy.action_net.weight.data *= 2
    model.save(tmp_path / "model")
    monkeypatch.setattr(sparse_rewards, "MAX_UNTRAINED_MEAN_SPREAD", 0.0)
    stds = record_stds(SteinPPO.load(tmp_path / "model", make_env()), 4)
    assert stds[-1] == pytest.approx(expected_std, rel=0.05)


@pytest.mark.parametrize("case", ["log_std_init", "assigned", "frozen", "stabilize", "pretrained", "is_exploring"])
def test_users_std_is_not_replaced(case):
    arguments = {"log_std_init": {"policy_kwargs": {"log_std_init": 0.0}}, "stabilize": {"stabilize": False}}
    model = make_small_model(SteinPPO, make_env(), **arguments.get(case, {}))
    if case == "assigned":
        model.policy.log_std.data.fill_(np.log(0.125))  # also a value of the cycle
    if case == "pretrained":
        model.policy.action_net.weight.data *= 100
    model.is_exploring = case != "is_exploring"
    model.policy.log_std.requires_grad_(case != "frozen")
    expected_std = model.policy.log_std.exp().mean().item()
    assert record_stds(model, 4)[-1] == pytest.approx(expected_std, rel=0.05)


def test_edited_advantages_end_the_exploration():
    class BonusCallback(BaseCallback):
        def _on_step(self):
            return True

        def _on_rollout_end(self):
            self.model.rollout_buffer.advantages += self.model.rollout_buffer.observations[..., 0]

    model = make_small_model(SteinPPO, make_env()).learn(128, BonusCallback())
    assert model.policy.log_std.exp().mean().item() == pytest.approx(INITIAL_STD, rel=0.05)


def test_delay_grows_with_the_number_of_environments():
    assert record_stds(make_small_model(SteinPPO, make_env(8)), 2) == pytest.approx([INITIAL_STD, EXPLORATION_STD])


def test_exploration_does_not_resume_at_an_unchanged_std_after_loading(tmp_path):
    model = make_small_model(SteinPPO, make_env(event_step=10, bonus=1.0), learning_rate=0.0)
    model.learn(32).save(tmp_path / "model")
    assert record_stds(SteinPPO.load(tmp_path / "model", make_env()), 4) == pytest.approx([INITIAL_STD] * 4)


def test_log_key_is_present_only_during_the_exploration():
    models = [make_small_model(SteinPPO, make_env(event_step=step)).learn(32) for step in (None, 10)]
    assert [model.logger.name_to_value.get("cv/is_exploring") for model in models] == [1, None]


@pytest.mark.parametrize("low, action_size", [(-1, 1), (-1, 3), (0, 1), (0, 3)])
@pytest.mark.parametrize(
    "compute_rewards, expected",
    [
        (lambda actions: -1 - actions**2 @ np.arange(1, actions.shape[1] + 1), True),
        (lambda actions: -np.linalg.norm(actions, axis=1), True),
        (lambda actions: np.ones(len(actions)), False),  # a survival bonus
        (lambda actions: -np.square(actions - 0.8).sum(1), False),
        (lambda actions: np.eye(len(actions))[5] - 2000, False),
    ],
)
def test_only_costs_of_the_actions_magnitude_are_action_costs(low, action_size, compute_rewards, expected):
    actions = np.random.default_rng(0).uniform(low, 1, (32, action_size)).astype(np.float32)
    assert is_action_cost(compute_rewards(actions).astype(np.float32), actions) is expected
    assert not is_action_cost(compute_rewards(actions)[:3], actions[:3])
