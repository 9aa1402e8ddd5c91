"""Steps per second and peak memory beside the parent, on large inputs: ``python -m benchmarks.throughput [PATTERN]``.

Each model trains in a new process with one thread. Its CPU time is measured after a warm-up.
"""

import re
import resource
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces

from benchmarks.publish import publish_section
from benchmarks.workloads import WORKLOADS, Workload, create_minatar_workload, create_parallel_workload
from sb3_cv.experiments import Variant
from sb3_cv.tables import format_markdown_table

EPISODE_LENGTH = 100
VECTOR = spaces.Box(-1, 1, (17,))
IMAGE = spaces.Box(0, 255, (4, 84, 84), np.uint8)
ATARI_SIZES = {"n_steps": 128, "batch_size": 256, "n_epochs": 4}


class SyntheticEnv(gym.Env):
    """Repeats one episode of random observations and rewards, so that only the algorithm is timed."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.observation_space = observation_space
        self.action_space = action_space
        self.observations = [observation_space.sample() for _ in range(EPISODE_LENGTH + 1)]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.step_count = 0
        return self.observations[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.step_count += 1
        return self.observations[self.step_count], self.np_random.normal(), self.step_count == EPISODE_LENGTH, False, {}


def create_synthetic_workload(
    observation_space: spaces.Space, action_space: spaces.Space, variant: Variant | None = None, steps: int = 4096
) -> Workload:
    """Return a ``SyntheticEnv``.

    :param observation_space: Its observations.
    :param action_space: Its actions.
    :param variant: By default SteinPPO with one environment and no arguments.
    :param steps: The steps that are timed.
    """
    task = partial(SyntheticEnv, observation_space, action_space)
    return Workload(task, steps, replace(variant or Variant("stein_ppo"), normalize=False))


# Half as many steps as are timed come first, as the warm-up.
CASES = {
    "Pendulum, 512 environments": replace(WORKLOADS["Pendulum, 512 environments"], steps=13 * 2**13),
    "Pendulum, 5,120 environments": create_parallel_workload("Pendulum-v1", 5120, 4 * 5120 * 8, n_steps=8),
    "MinAtar Breakout, CNN": replace(WORKLOADS["MinAtar Breakout, CNN"], steps=20_480),
    "MinAtar Breakout, MLP": replace(create_minatar_workload("breakout", has_cnn=False), steps=20_480),
    "MountainCar, Zoo": replace(WORKLOADS["MountainCar, Zoo"], steps=20_480),
    "5,000 observed floats": create_synthetic_workload(spaces.Box(-1, 1, (5000,)), spaces.Box(-1, 1, (6,))),
    "200 continuous actions": create_synthetic_workload(VECTOR, spaces.Box(-1, 1, (200,))),
    "Discrete(5000)": create_synthetic_workload(VECTOR, spaces.Discrete(5000)),
    "4×84×84 images, Atari sizes": create_synthetic_workload(
        IMAGE, spaces.Discrete(6), Variant("stein_ppo", ATARI_SIZES, n_envs=8), 2048
    ),
    "4×84×84 images, QPropPG": create_synthetic_workload(IMAGE, spaces.Discrete(6), Variant("qprop", n_envs=8)),
}


def measure_model(name: str, is_parent: bool) -> tuple[float, float]:
    """Return the steps per second, and the process's peak memory in MB apart from the replayed rows.

    :param name: A key of ``CASES``.
    :param is_parent: Whether to measure the parent class.
    """
    warnings.simplefilter("ignore")
    th.set_num_threads(1)
    workload = CASES[name]
    model = workload.build_model(is_parent, seed=0).learn(workload.steps // 2)
    start_step = model.num_timesteps
    start_time = time.process_time()
    model.learn(workload.steps, reset_num_timesteps=False)
    speed = (model.num_timesteps - start_step) / (time.process_time() - start_time)
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if not is_parent:
        replay_buffer = model.replay_buffer
        peak_bytes -= replay_buffer.byte_count * len(replay_buffer) / replay_buffer.capacity
    return speed, peak_bytes / 1e6


def main(pattern: str = "") -> None:
    rows = []
    for name in filter(partial(re.search, pattern), CASES):
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
            (parent_speed, parent_memory), (speed, memory) = pool.map(partial(measure_model, name), (True, False))
        rows.append([name, parent_speed, speed / parent_speed, parent_memory, memory / parent_memory])
    table = format_markdown_table(["Case", "Parent, steps/s", "Ratio", "Parent, peak MB", "Ratio"], rows)
    if pattern:
        print(table)
    else:
        publish_section("throughput", table)


if __name__ == "__main__":
    main(*sys.argv[1:])
