"""Compare the estimators with the exact gradient of a two-state, three-step MDP, for each type of space."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_cv import VanillaPG
from sb3_cv.diagnostics import measure_variance

from envs import ACTION_SPACES, get_policy_name, make_box, make_test_vec_env
from exact import (
    SMALL_CRITIC_OPTIONS,
    TRAJECTORY_ESTIMATOR,
    compute_total_variance,
    inject_correction_bias,
    is_unbiased,
)


class ObservationEncoding(NamedTuple):
    space: spaces.Space
    encode_state: Callable


HORIZON = 3
OBSERVATION_ENCODINGS = {
    "box": ObservationEncoding(make_box(0, 1, (2,)), lambda state, time: np.array([state, time / 2], np.float32)),
    "image": ObservationEncoding(
        make_box(0, 255, (1, 2, 2), np.uint8),
        lambda state, time: np.uint8([[[255 * state, 100 * time], [50, 9]]]),
    ),
    "dict": ObservationEncoding(
        spaces.Dict(state=spaces.Discrete(2), time=make_box(0, 1, (1,))),
        lambda state, time: {"state": state, "time": np.float32([time / 2])},
    ),
}


def compute_dynamics(state, actions):
    """Return the reward and the probability that the next state is 1, for ``actions`` of shape [..., dimension]."""
    # The product makes the result non-additive in the action dimensions.
    control_input = actions.sum(-1) + 0.3 * actions[..., 0] * actions[..., -1]
    reward = 2 * state + (1 - 1.5 * state) * control_input - 0.2 * control_input**2
    transition_probability = 1 / (1 + np.exp(2 - 4 * control_input))
    return reward, transition_probability


class TwoStateEnv(gym.Env):
    def __init__(self, action_space, encoding):
        self.action_space = action_space
        self.observation_space = encoding.space
        self.encode_state = encoding.encode_state

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        self.time = 0
        return self.encode_state(0, 0), {}

    def step(self, action):
        reward, transition_probability = compute_dynamics(self.state, np.ravel(action).astype(float))
        self.state = int(self.np_random.random() < transition_probability)
        self.time += 1
        observation = self.encode_state(self.state, min(self.time, 2))
        return observation, reward, self.time == HORIZON, False, {}


class SingleLayerCnn(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 4)
        self.network = th.nn.Sequential(th.nn.Conv2d(1, 4, 2), th.nn.Tanh(), th.nn.Flatten())

    def forward(self, images):
        return self.network(images)


def enumerate_actions(policy, observation):
    """Return the [action, dimension] actions that the environment receives, and their probabilities under SB3.

    A Box space is discretized on a grid with spacing 1e-3.
    """
    observation_tensor, _ = policy.obs_to_tensor(observation)
    distribution = policy.get_distribution(observation_tensor)
    space = policy.action_space
    if isinstance(space, spaces.Box):
        grid = th.linspace(-7, 7, 14001)[:, None]
        probabilities = distribution.distribution.log_prob(grid).exp()[:, 0] * 1e-3
        actions = grid.tanh() if policy.squash_output else grid.clamp(-1, 1)
        return actions.numpy(), probabilities

    if isinstance(space, spaces.MultiBinary):
        category_counts = [2] * space.n
    elif isinstance(space, spaces.MultiDiscrete):
        category_counts = space.nvec
    else:
        category_counts = [space.n]
    actions = th.tensor(list(itertools.product(*map(range, category_counts)))).float()
    log_probs = distribution.log_prob(actions if space.shape else actions[:, 0])
    return actions.numpy(), log_probs.exp()


def compute_exact_gradient(policy, encoding, normalize_observation=None, reward_std=1.0):
    """Return the gradient of the expected reward per step by parameter name, computed by dynamic programming."""
    next_values = [0.0, 0.0]
    for time in reversed(range(HORIZON)):
        values = []
        for state in (0, 1):
            observation = encoding.encode_state(state, time)
            if normalize_observation is not None:
                observation = normalize_observation(observation)
            actions, action_probabilities = enumerate_actions(policy, observation)
            rewards, transition_probabilities = map(th.as_tensor, compute_dynamics(state, actions))
            q_values = (
                rewards + transition_probabilities * next_values[1] + (1 - transition_probabilities) * next_values[0]
            )
            values.append((action_probabilities * q_values).sum())
        next_values = values
    names, parameters = zip(*policy.named_parameters(), strict=True)
    gradients = th.autograd.grad(values[0] / HORIZON / reward_std, parameters, allow_unused=True)
    return {name: gradient.numpy() for name, gradient in zip(names, gradients, strict=True) if gradient is not None}


SCALAR_BOX = make_box(-1, 1, (1,))
GSDE_KWARGS = {"use_sde": True, "sde_sample_freq": 1}
# Each value is (action space, key of OBSERVATION_ENCODINGS, model kwargs, policy kwargs).
CASES = {
    "discrete": (ACTION_SPACES["discrete"], "box", {}, {}),
    "multidiscrete": (ACTION_SPACES["multidiscrete"], "box", {}, {}),
    "multibinary": (ACTION_SPACES["multibinary"], "box", {}, {}),
    "clipped_box": (SCALAR_BOX, "box", {}, {}),
    "gsde": (SCALAR_BOX, "dict", GSDE_KWARGS, {"log_std_init": -0.5}),
    "squashed_gsde": (SCALAR_BOX, "dict", GSDE_KWARGS, {"log_std_init": -0.5, "squash_output": True}),
    "dict": (SCALAR_BOX, "dict", {}, {}),
    "image": (ACTION_SPACES["discrete"], "image", {}, {"features_extractor_class": SingleLayerCnn}),
}


def measure_gradients(case_name, use_vec_normalize=False):
    """Return the variance report of three estimators, with the exact gradient as its reference."""
    action_space, encoding_name, model_kwargs, policy_kwargs = CASES[case_name]
    encoding = OBSERVATION_ENCODINGS[encoding_name]
    env = make_test_vec_env(TwoStateEnv, 16, action_space=action_space, encoding=encoding)
    normalization_kwargs = {}
    if use_vec_normalize:
        env = VecNormalize(env)
        env.obs_rms.mean = np.array([0.3, 0.5])
        env.obs_rms.var = np.array([0.2, 0.3])
        env.ret_rms.var = np.array(9.0)
        normalization_kwargs = {"normalize_observation": env.normalize_obs, "reward_std": 3.0}
    model = VanillaPG(
        get_policy_name(env.observation_space),
        env,
        gamma=1,
        gae_lambda=1,
        policy_kwargs=policy_kwargs | {"net_arch": {"pi": [], "vf": [16]}},
        seed=0,
        **model_kwargs,
    )
    exact_gradient = compute_exact_gradient(model.policy, encoding, **normalization_kwargs)
    estimators = {
        "value_baseline": {"returns": "gae"},
        "trajectory": TRAJECTORY_ESTIMATOR,
        "one_step": {"trace_lambda": None, "fit_critic": "after"} | SMALL_CRITIC_OPTIONS,
    }
    if encoding_name == "image":
        estimators["policy_features"] = TRAJECTORY_ESTIMATOR | {"critic_features": "policy"}
    sample_sizes = {"n_rollouts": 150, "rollout_steps": 192, "fit_steps": 4800, "fit_updates": 300}
    return measure_variance(model, estimators, exact_gradient=exact_gradient, **sample_sizes)


@pytest.mark.parametrize("case_name, use_vec_normalize", [*((name, False) for name in CASES), ("clipped_box", True)])
def test_estimators_are_unbiased_and_critic_reduces_variance(case_name, use_vec_normalize):
    report = measure_gradients(case_name, use_vec_normalize)
    assert [is_unbiased(report, name) for name in report.gradients] == [True] * len(report.gradients)
    assert compute_total_variance(report, "trajectory") < 0.8 * compute_total_variance(report, "value_baseline")


@pytest.mark.parametrize("case_name", ["multidiscrete", "squashed_gsde"])
def test_injected_bias_is_detected(case_name, monkeypatch):
    inject_correction_bias(monkeypatch, mean_gradient=1.3)
    assert not is_unbiased(measure_gradients(case_name), "trajectory")
