"""Environments with action masks and hidden state, small models of them, and their exact gradients."""

import itertools

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces

from envs import RandomObservationEnv, make_box

SMALL_CRITIC = {"critic_arch": [16], "critic_batch_size": 16, "replay_size": 2000}


def get_category_counts(space):
    if isinstance(space, spaces.MultiBinary):
        return [2] * space.n
    return list(space.nvec) if isinstance(space, spaces.MultiDiscrete) else [space.n]


class RandomMaskEnv(RandomObservationEnv):
    """Masks one random category of each component at each step, and asserts that it is not chosen."""

    def observe(self):
        self.masked_action = self.np_random.integers(get_category_counts(self.action_space))
        return super().observe()

    def action_masks(self):
        counts = get_category_counts(self.action_space)
        return np.concatenate([np.arange(n) != masked for n, masked in zip(counts, self.masked_action, strict=True)])

    def step(self, action):
        assert (np.ravel(action) != self.masked_action).all(), "a masked action was taken"
        return super().step(action)


class DiscreteMaskEnv(RandomMaskEnv):
    def __init__(self):
        super().__init__(action_space=spaces.Discrete(2))


def make_model(cls, env, policy=None, **kwargs):
    """Return a small model of a maskable or recurrent class, with the same settings for a class and its parent."""
    is_recurrent = "Recurrent" in cls.__name__
    settings = {"n_steps": 24, "batch_size": 20, "n_epochs": 2, "learning_rate": 1e-3, "gamma": 0.9}
    if "Stein" in cls.__name__:
        settings |= SMALL_CRITIC
    if is_recurrent:
        kwargs["policy_kwargs"] = {"lstm_hidden_size": 8} | kwargs.get("policy_kwargs", {})
    prefix = "MultiInput" if isinstance(env.observation_space, spaces.Dict) else "Mlp"
    policy = policy or prefix + "Lstm" * is_recurrent + "Policy"
    return cls(policy, env, seed=0, **({"device": "cpu"} | settings | kwargs))


class CueEnv(gym.Env):
    """A random cue is visible only in the first of at most three steps. Action 2 ends the episode early.

    The mask depends on the previous action, and the rewards on the cue and on the previous action.
    """

    action_space = spaces.Discrete(3)
    observation_space = make_box(-1, 1, (3,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        self.actions = ()
        return self.observe(self.cue, ()), {"cue": self.cue}

    def step(self, action):
        self.actions += (int(action),)
        observation = self.observe(self.cue, self.actions)
        reward = self.compute_reward(self.cue, self.actions)
        return observation, reward, self.is_terminal(self.actions), False, {"cue": self.cue}

    def action_masks(self):
        return self.compute_mask(self.actions)

    @staticmethod
    def observe(cue, actions):
        return np.float32([0 if actions else 2 * cue - 1, len(actions) / 3, actions[-1] / 2 if actions else 0])

    @staticmethod
    def compute_mask(actions):
        return np.arange(3) != (actions[-1] if actions else 2)

    @staticmethod
    def compute_reward(cue, actions):
        return 2.0 * (actions[-1] == cue) * (len(actions) > 1) + actions[0] - 0.5 * actions[-1]

    @staticmethod
    def is_terminal(actions):
        return len(actions) == 3 or actions[-1] == 2


def compute_exact_gradient(policy, use_masking):
    """Return the gradient of ``CueEnv``'s expected return divided by the expected episode length, by enumeration."""
    expected_return = 0
    expected_length = 0
    episodes = [actions for n in (1, 2, 3) for actions in itertools.product(range(3), repeat=n)]
    for cue, actions in itertools.product(range(2), episodes):
        if not CueEnv.is_terminal(actions) or 2 in actions[:-1]:
            continue
        prefixes = [actions[:time] for time in range(len(actions))]
        observations = th.tensor(np.array([CueEnv.observe(cue, prefix) for prefix in prefixes]))
        if hasattr(policy, "lstm_actor"):
            states = th.zeros(2, *policy.lstm_hidden_state_shape).unbind()
            distribution, _ = policy.get_distribution(observations, states, th.zeros(len(actions)))
        else:
            distribution = policy.get_distribution(observations)
        probabilities = distribution.distribution.probs
        if use_masking:
            probabilities = probabilities * th.tensor(np.array([CueEnv.compute_mask(prefix) for prefix in prefixes]))
            probabilities = probabilities / probabilities.sum(1, keepdim=True)
        probability = 0.5 * probabilities[range(len(actions)), actions].prod()
        rewards = [CueEnv.compute_reward(cue, actions[: time + 1]) for time in range(len(actions))]
        expected_return += probability * sum(rewards)
        expected_length += probability.item() * len(actions)
    names, parameters = zip(*policy.named_parameters(), strict=True)
    gradients = th.autograd.grad(expected_return / expected_length, parameters, allow_unused=True)
    return {name: gradient.numpy() for name, gradient in zip(names, gradients, strict=True) if gradient is not None}
