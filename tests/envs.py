"""Small environments with known optimal policies, and factories for test models."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from sb3_contrib import TRPO
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_cv import QPropPG, SteinPPO, SteinTRPO, VanillaPG

CRITIC_CLASSES = [SteinPPO, SteinTRPO, QPropPG]
CLASSES = [*CRITIC_CLASSES, VanillaPG]
PARENT_CLASSES = {SteinPPO: PPO, SteinTRPO: TRPO, QPropPG: A2C, VanillaPG: A2C}


def make_box(low, high, shape, dtype=np.float32):
    return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), dtype=dtype)


ACTION_SPACES = {
    "box": make_box(-1, 1, (2,)),
    "discrete": spaces.Discrete(3),
    "multidiscrete": spaces.MultiDiscrete([2, 3]),
    "multibinary": spaces.MultiBinary(3),
}
OBSERVATION_SPACES = {
    "box": make_box(-5, 5, (3,)),
    "discrete": spaces.Discrete(4),
    "multidiscrete": spaces.MultiDiscrete([2, 3]),
    "multibinary": spaces.MultiBinary([2, 2]),
    "image": make_box(0, 255, (36, 36, 1), np.uint8),
    "dict": spaces.Dict(
        vector=make_box(-5, 5, (2,)), flag=spaces.Discrete(2), image=make_box(0, 255, (36, 36, 1), np.uint8)
    ),
}


def get_policy_name(space):
    if isinstance(space, spaces.Dict):
        return "MultiInputPolicy"
    return "CnnPolicy" if len(space.shape) == 3 else "MlpPolicy"


def make_small_model(cls, env, policy=None, **kwargs):
    """Return a seeded CPU model with short rollouts and a small critic. ``kwargs`` override these settings."""
    settings = {"n_steps": 32, "seed": 0, "device": "cpu"}
    if cls in CRITIC_CLASSES:
        settings |= {"critic_arch": [16], "critic_batch_size": 16, "replay_size": 2000}
    if cls is SteinPPO:
        settings |= {"n_epochs": 2}
    return cls(policy or get_policy_name(env.observation_space), env, **(settings | kwargs))


def get_weights(model):
    return model.policy.parameters_to_vector()


def predict_action(model, observation_size=1):
    """Return the deterministic action for an observation of ones, the only observation of ``TargetActionEnv``."""
    action, _ = model.predict(np.ones(observation_size), deterministic=True)
    return action


class RandomObservationEnv(gym.Env):
    """Observations are random, and the reward is ``reward_scale`` times the sum of the action.

    After ``length`` steps, odd-numbered episodes terminate and even-numbered episodes are truncated.
    """

    def __init__(self, observation_space=None, action_space=None, length=7, reward_scale=1.0):
        self.observation_space = OBSERVATION_SPACES["box"] if observation_space is None else observation_space
        self.action_space = ACTION_SPACES["box"] if action_space is None else action_space
        self.length = length
        self.reward_scale = reward_scale
        self.episode = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.episode += 1
        return self.observe(), {}

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def reward(self, action):
        return self.reward_scale * float(np.sum(action))

    def step(self, action):
        assert self.action_space.contains(np.asarray(action).astype(self.action_space.dtype)), action
        self.time += 1
        is_last_step = self.time == self.length
        terminated = is_last_step and self.episode % 2 == 1
        truncated = is_last_step and self.episode % 2 == 0
        return self.observe(), self.reward(action), terminated, truncated, {}


class StepCounterEnv(RandomObservationEnv):
    """The observation is (episode, time) and the reward is 100 · episode + time, which identify each stored row."""

    def __init__(self, length=7):
        super().__init__(make_box(0, 1e4, (2,)), length=length)

    def observe(self):
        return np.array([self.episode, self.time], np.float32)

    def reward(self, action):
        return 100.0 * self.episode + self.time


class TargetActionEnv(RandomObservationEnv):
    """The observation is constant, and the reward is -``reward_scale`` · ‖action - ``target``‖²."""

    def __init__(self, action_space=None, target=0.5, reward_scale=1.0, length=1):
        super().__init__(make_box(0, 1, (1,)), action_space, length, reward_scale)
        self.target = target

    def observe(self):
        return np.ones(1, np.float32)

    def reward(self, action):
        return -self.reward_scale * float(np.square(action - self.target).sum())


class NoisyRewardEnv(TargetActionEnv):
    def __init__(self, action_space, reward_noise=1.0):
        super().__init__(action_space, target=0)
        self.reward_noise = reward_noise

    def reward(self, action):
        return super().reward(action) + self.reward_noise * self.np_random.normal()


def make_test_vec_env(env_class=RandomObservationEnv, n_envs=1, vec_env_cls=None, **kwargs):
    return make_vec_env(env_class, n_envs, seed=0, env_kwargs=kwargs, vec_env_cls=vec_env_cls)
