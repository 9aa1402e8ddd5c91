"""Tasks with settings that work for the parent class. Both classes of a comparison get the same settings."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
lazy from minatar.gym import BaseEnv as MinAtarEnv

from sb3_cv.environments import Task, resolve_env_id
from sb3_cv.experiments import Variant
from sb3_cv.experiments.runs import Run

PARENTS = {
    "stein_ppo": "ppo",
    "stein_trpo": "trpo",
    "qprop": "a2c",
    "maskable_stein_ppo": "maskable_ppo",
    "recurrent_stein_ppo": "ppo_lstm",
}


@dataclass(frozen=True)
class Workload:
    """A task and the arguments with which it is trained.

    :param task: As in ``Run``.
    :param steps: The parent's step budget.
    :param variant: This package's algorithm with the settings. ``zoo=True`` stands for the Zoo's config of the parent.
    :param is_tuning_task: Whether the task took part in choosing the defaults.
    """

    task: Task
    steps: int
    variant: Variant = field(default_factory=lambda: Variant("stein_ppo", zoo=True))
    is_tuning_task: bool = False

    @property
    def is_evaluated(self) -> bool:
        """Whether evaluations replace the training return.

        With hundreds of environments that return lags far behind the policy, and Pendulum's depends on the first state.
        """
        return self.variant.n_envs > 64 or self.task == "Pendulum-v1"

    def get_model_class(self, is_parent: bool) -> type:
        """Return the class that ``build_model`` constructs.

        :param is_parent: Whether to return the parent class.
        """
        algorithm = self.variant.algorithm
        return Variant(PARENTS[algorithm] if is_parent else algorithm).model_class

    def build_model(self, is_parent: bool, seed: int) -> BaseAlgorithm:
        """Return an untrained model.

        :param is_parent: Whether to build the parent class.
        :param seed: The seed of the model and the environments.
        """
        algorithm = self.variant.algorithm
        variant = replace(self.variant, algorithm=PARENTS[algorithm])
        if variant.zoo:  # the Zoo has MuJoCo configs for v4 only
            variant = variant.resolve_for_task(resolve_env_id(str(self.task)).replace("-v5", "-v4"))
        if not is_parent:
            variant = replace(variant, algorithm=algorithm)
        return Run(self.task, variant, self.steps, seed).build_model()[0]


class MinAtarCnn(BaseFeaturesExtractor):
    """One convolution of 16 3×3 filters and one layer of 128 units."""

    def __init__(self, observation_space: gym.spaces.Box) -> None:
        super().__init__(observation_space, 128)
        convolution = nn.Conv2d(observation_space.shape[0], 16, 3)
        self.layers = nn.Sequential(convolution, nn.ReLU(), nn.Flatten(), nn.Linear(16 * 8 * 8, 128), nn.ReLU())

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.layers(observations)


def make_minatar_env(game: str) -> gym.Env:
    """Return a MinAtar game with its minimal action set and channel-first observations.

    :param game: The name of the game.
    """
    env = gym.wrappers.TimeLimit(MinAtarEnv(game, use_minimal_action_set=True), 2000)
    space = gym.spaces.Box(0, 1, (env.observation_space.shape[2], 10, 10), np.float32)
    return gym.wrappers.TransformObservation(env, lambda grid: grid.transpose(2, 0, 1).astype(np.float32), space)


def create_minatar_workload(game: str, has_cnn: bool = True, is_tuning_task: bool = False) -> Workload:
    """Return a MinAtar game with the sizes of the Zoo's Atari config.

    :param game: The name of the game.
    :param has_cnn: Whether the policy has a ``MinAtarCnn``, or is the default MLP.
    :param is_tuning_task: As in ``Workload``.
    """
    kwargs: dict[str, Any] = {"n_steps": 128, "batch_size": 256, "n_epochs": 4, "ent_coef": 0.01}
    kwargs |= {"learning_rate": 1e-3, "gamma": 0.99}
    if has_cnn:
        kwargs["policy_kwargs"] = {"features_extractor_class": MinAtarCnn, "net_arch": []}
    variant = Variant("stein_ppo", kwargs, normalize=False, n_envs=8)
    return Workload(partial(make_minatar_env, game), 400_000, variant, is_tuning_task)


def create_parallel_workload(
    task: str, env_count: int, steps: int, *, is_tuning_task: bool = False, **kwargs: Any
) -> Workload:
    """Return a task under ``VecNormalize``, with four minibatches per epoch.

    :param task: A Gymnasium id.
    :param env_count: The number of environments.
    :param steps: As in ``Workload``.
    :param is_tuning_task: As in ``Workload``.
    :param kwargs: Arguments of both classes, which include ``n_steps``.
    """
    defaults = {"batch_size": env_count * kwargs["n_steps"] // 4, "n_epochs": 5, "learning_rate": 3e-3, "gamma": 0.95}
    return Workload(task, steps, Variant("stein_ppo", defaults | kwargs, n_envs=env_count), is_tuning_task)


WORKLOADS = {
    "Pendulum, 8 environments": create_parallel_workload(
        "Pendulum-v1", 8, 120_000, n_steps=128, learning_rate=1e-3, n_epochs=10, is_tuning_task=True
    ),
    "Pendulum, 64 environments": create_parallel_workload(
        "Pendulum-v1", 64, 256_000, n_steps=32, learning_rate=1e-3, n_epochs=10, is_tuning_task=True
    ),
    "Pendulum, 512 environments": create_parallel_workload(
        "Pendulum-v1", 512, 20 * 2**15, n_steps=16, is_tuning_task=True
    ),
    "Pendulum, 4,096 environments": create_parallel_workload(
        "Pendulum-v1", 4096, 20 * 2**17, n_steps=8, is_tuning_task=True
    ),
    "Walker2d, 8 environments": create_parallel_workload(
        "Walker2d-v5", 8, 300_000, n_steps=256, learning_rate=1e-3, gamma=0.99, is_tuning_task=True
    ),
    "HalfCheetah, 64 environments": create_parallel_workload(
        "HalfCheetah-v5", 64, 640_000, n_steps=32, learning_rate=1e-3, gamma=0.98, is_tuning_task=True
    ),
    "Reacher, 512 environments": create_parallel_workload(
        "Reacher-v5", 512, 20 * 2**15, n_steps=16, is_tuning_task=True
    ),
    "MinAtar Breakout, CNN": create_minatar_workload("breakout", is_tuning_task=True),
    "MinAtar Space Invaders, CNN": create_minatar_workload("space_invaders", is_tuning_task=True),
    "MiniGrid DoorKey-5x5, Zoo": Workload("minigrid:MiniGrid-DoorKey-5x5-v0", 60_000, is_tuning_task=True),
    "Acrobot, Zoo": Workload("Acrobot-v1", 200_000, is_tuning_task=True),
    "MountainCar, Zoo": Workload("MountainCar-v0", 500_000, is_tuning_task=True),
    "LunarLander, Zoo": Workload("LunarLander-v3", 800_000),
    "Hopper, Zoo": Workload("Hopper-v5", 150_000),
    "HalfCheetah, Zoo": Workload("HalfCheetah-v5", 150_000),
    "SteinTRPO, Pendulum, 8 environments": Workload(
        "Pendulum-v1", 150_000, Variant("stein_trpo", {"n_steps": 128, "gamma": 0.95}, n_envs=8), True
    ),
    "SteinTRPO, Reacher, 64 environments": Workload(
        "Reacher-v5", 300_000, Variant("stein_trpo", {"n_steps": 32, "gamma": 0.95}, n_envs=64)
    ),
    "QPropPG, Hopper, 8 environments": Workload("Hopper-v5", 80_000, Variant("qprop", {"gamma": 0.99}, n_envs=8), True),
    "QPropPG, Hopper, 64 environments": Workload(
        "Hopper-v5", 250_000, Variant("qprop", {"gamma": 0.99}, n_envs=64), True
    ),
    "QPropPG, Reacher, 8 environments": Workload(
        "Reacher-v5", 200_000, Variant("qprop", {"gamma": 0.95}, n_envs=8), True
    ),
    "QPropPG, Reacher, 64 environments": Workload(
        "Reacher-v5", 600_000, Variant("qprop", {"gamma": 0.95}, n_envs=64), True
    ),
}
