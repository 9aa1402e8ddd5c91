"""Assign a job to one of the free machines. A mask shows which are free, and only memory shows which suit the job."""

import sys

import gymnasium as gym
import numpy as np
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.env_util import make_vec_env

from sb3_cv import RecurrentSteinPPO

MACHINE_TYPE_COUNT = 3
MACHINES_PER_TYPE = 4
OPERATION_COUNT = 6


class Dispatch(gym.Env):
    """The job's type is shown with its first operation only. For each operation, one machine of each type is free.

    An operation earns 1 on a free machine of the job's type, so the best return is 6.
    """

    action_space = gym.spaces.Discrete(MACHINE_TYPE_COUNT * MACHINES_PER_TYPE)
    observation_space = gym.spaces.Box(0, 1, (MACHINE_TYPE_COUNT + 1,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.job_type = self.np_random.integers(MACHINE_TYPE_COUNT)
        self.operation_index = 0
        return self.start_operation(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward = float(self.is_free[action] and action // MACHINES_PER_TYPE == self.job_type)
        self.operation_index += 1
        return self.start_operation(), reward, self.operation_index == OPERATION_COUNT, False, {}

    def action_masks(self) -> np.ndarray:
        return self.is_free

    def start_operation(self) -> np.ndarray:
        """Choose the free machines, and return the observation."""
        free_indices = self.np_random.integers(MACHINES_PER_TYPE, size=MACHINE_TYPE_COUNT)
        self.is_free = np.eye(MACHINES_PER_TYPE, dtype=bool)[free_indices].ravel()
        job_type = np.eye(MACHINE_TYPE_COUNT)[self.job_type] * (self.operation_index == 0)
        return np.append(job_type, self.operation_index / OPERATION_COUNT).astype(np.float32)


if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 12_000
    policy_kwargs = {"lstm_hidden_size": 32}
    model = RecurrentSteinPPO("MlpLstmPolicy", make_vec_env(Dispatch, 8), policy_kwargs=policy_kwargs, seed=0)
    model.learn(steps)
    mean_return, _ = evaluate_policy(model, make_vec_env(Dispatch, 8), n_eval_episodes=200)
    print(f"Mean return: {mean_return:.2f} of {OPERATION_COUNT}")
