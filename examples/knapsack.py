"""Pack the most value into a knapsack. A mask excludes the items that are packed or do not fit."""

import sys

import gymnasium as gym
import numpy as np
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.env_util import make_vec_env

from sb3_cv import MaskableSteinPPO


class Knapsack(gym.Env):
    """Each episode has new weights and values. The observation has those of the valid items, and the capacity."""

    def __init__(self, item_count: int = 12) -> None:
        self.action_space = gym.spaces.Discrete(item_count)
        self.observation_space = gym.spaces.Box(0, item_count, (2 * item_count + 1,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.weights, self.values = self.np_random.uniform(0.1, 1, (2, self.action_space.n))
        self.is_packed = np.zeros(self.action_space.n, bool)
        self.capacity = self.action_space.n / 6
        return self.get_observation(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        assert self.action_masks()[action]
        self.is_packed[action] = True
        self.capacity -= self.weights[action]
        return self.get_observation(), self.values[action], not self.action_masks().any(), False, {}

    def action_masks(self) -> np.ndarray:
        return ~self.is_packed & (self.weights <= self.capacity)

    def get_observation(self) -> np.ndarray:
        return np.append(np.stack([self.weights, self.values]) * self.action_masks(), self.capacity).astype(np.float32)


if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 40_000
    model = MaskableSteinPPO("MlpPolicy", make_vec_env(Knapsack, 8), seed=0).learn(steps)
    mean_value, _ = evaluate_policy(model, make_vec_env(Knapsack, 8), n_eval_episodes=200)
    print(f"Mean packed value: {mean_value:.2f}")
