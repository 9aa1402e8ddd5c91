"""Steps per second on a CUDA device beside stock PPO: ``python -m benchmarks.cuda``.

The environments are vectorized in numpy, so that the algorithms determine the time.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnv

from sb3_cv import SteinPPO
from sb3_cv.tables import format_markdown_table

EPISODE_LENGTH = 200
REPEAT_COUNT = 3


class BatchedPendulumEnv(VecEnv):
    """Pendulums with the dynamics of Pendulum-v1, whose episodes are truncated at the same step.

    :param env_count: The number of pendulums.
    :param has_images: Whether the observation is a constant 4×84×84 image, which costs nothing to render.
    """

    def __init__(self, env_count: int, has_images: bool = False) -> None:
        self.rng = np.random.default_rng(0)
        self.images = self.rng.integers(256, size=(env_count, 4, 84, 84), dtype=np.uint8) if has_images else None
        observation_space = spaces.Box(0, 255, (4, 84, 84), np.uint8) if has_images else spaces.Box(-8, 8, (3,))
        super().__init__(env_count, observation_space, spaces.Box(-2, 2, (1,)))

    def reset(self) -> np.ndarray:
        self.angles = self.rng.uniform(-np.pi, np.pi, self.num_envs)
        self.velocities = self.rng.uniform(-1, 1, self.num_envs)
        self.step_count = 0
        return self._get_observations()

    def step_async(self, actions: np.ndarray) -> None:
        self.torques = actions[:, 0]

    def step_wait(self) -> Any:
        wrapped_angles = (self.angles + np.pi) % (2 * np.pi) - np.pi
        rewards = -(wrapped_angles**2 + 0.1 * self.velocities**2 + 0.001 * self.torques**2).astype(np.float32)
        self.velocities = (self.velocities + 0.05 * (15 * np.sin(self.angles) + 3 * self.torques)).clip(-8, 8)
        self.angles = self.angles + 0.05 * self.velocities
        self.step_count += 1
        observations = self._get_observations()
        if self.step_count < EPISODE_LENGTH:
            return observations, rewards, np.zeros(self.num_envs, bool), [{} for _ in range(self.num_envs)]
        infos = [{"TimeLimit.truncated": True, "terminal_observation": observation} for observation in observations]
        return self.reset(), rewards, np.ones(self.num_envs, bool), infos

    def get_attr(self, attr_name: str, indices: Any = None) -> list[None]:
        return [None] * self.num_envs

    def _ignore_call(self, *args: Any, **kwargs: Any) -> Any:
        return []

    set_attr = env_method = env_is_wrapped = close = _ignore_call

    def _get_observations(self) -> np.ndarray:
        if self.images is not None:
            return self.images
        return np.stack([np.cos(self.angles), np.sin(self.angles), self.velocities], 1).astype(np.float32)


# The environment factory, the policy, the arguments of both classes, and the steps of one timing.
CASES: dict[str, tuple[Callable[[], VecEnv], str, dict[str, Any], int]] = {
    "1 environment": (partial(BatchedPendulumEnv, 1), "MlpPolicy", {}, 2048),
    "1,024 environments": (
        partial(BatchedPendulumEnv, 1024),
        "MlpPolicy",
        {"n_steps": 20, "batch_size": 4096, "n_epochs": 5},
        1024 * EPISODE_LENGTH,
    ),
    "4×84×84 images, 8 environments": (
        partial(BatchedPendulumEnv, 8, has_images=True),
        "CnnPolicy",
        {"n_steps": 128, "batch_size": 256, "n_epochs": 4},
        4096,
    ),
}


def measure_case(name: str, repeat_count: int = REPEAT_COUNT, device: str = "cuda") -> list[float]:
    """Return the best steps per second of PPO, SteinPPO and SteinPPO with CUDA graphs, which take turns.

    :param name: A key of ``CASES``.
    :param repeat_count: The number of timings of each class, after one rollout that warms up the device.
    :param device: The device of both models.
    """
    make_env, policy, kwargs, step_count = CASES[name]
    algorithms = (PPO, SteinPPO, partial(SteinPPO, use_cuda_graphs=True))
    models = [algorithm(policy, make_env(), seed=0, device=device, **kwargs).learn(1) for algorithm in algorithms]
    speeds = [0.0] * len(models)
    for _ in range(repeat_count):
        for index, model in enumerate(models):
            start_time = time.perf_counter()
            model.learn(step_count)  # logging the last update waits for the device
            speeds[index] = max(speeds[index], model.num_timesteps / (time.perf_counter() - start_time))
    return speeds


if __name__ == "__main__":
    th.set_num_threads(1)
    rows = []
    for case_name in CASES:
        ppo_speed, *speeds = measure_case(case_name)
        rows.append([case_name, ppo_speed, *(speed / ppo_speed for speed in speeds)])
    print(format_markdown_table(["Case", "PPO, steps/s", "SteinPPO ÷ PPO", "With graphs ÷ PPO"], rows))
