"""The Zoo's experiment manager, extended with this package's configs and with defaults that follow the environment."""

import argparse
import contextlib
import copy
import io
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import gymnasium as gym
import rl_zoo3
import rl_zoo3.import_envs
from rl_zoo3 import exp_manager
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER
from rl_zoo3.utils import SimpleLinearSchedule
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_cv import MaskableSteinPPO, QPropPG, RecurrentSteinPPO, SteinPPO, SteinTRPO, VanillaPG
from sb3_cv.environments import (
    Wrapper,
    apply_wrappers,
    declare_float_observations,
    get_normalization_defaults,
    resolve_env_id,
    select_policy,
)
from sb3_cv.yaml_loader import read_yaml
from sb3_cv.zoo.evaluation import limit_episode_steps
from sb3_cv.zoo.masks import evaluate_policy
from sb3_cv.zoo.samplers import PARENT_SAMPLERS, sample_params

ALGORITHM_CLASSES: dict[str, Any] = {
    "vanilla_pg": VanillaPG,
    "qprop": QPropPG,
    "stein_ppo": SteinPPO,
    "stein_trpo": SteinTRPO,
    "maskable_stein_ppo": MaskableSteinPPO,
    "recurrent_stein_ppo": RecurrentSteinPPO,
}
SHARED_CONFIG_PATH = Path(__file__).parent / "hyperparams.yml"
EVALUATION_FUNCTION_PATH = "stable_baselines3.common.callbacks.evaluate_policy"


class ZooManager(ExperimentManager):
    """Takes the arguments of ``ExperimentManager``."""

    def __init__(self, *args: Any, config: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, config=config, **kwargs)  # type: ignore[misc]
        self.model_class: Any = rl_zoo3.ALGOS.get(self.algo)
        if config is None and self.algo in ALGORITHM_CLASSES:
            self.config = str(SHARED_CONFIG_PATH)

    def setup_experiment(self) -> tuple[BaseAlgorithm, dict[str, Any]] | None:
        result = super().setup_experiment()
        if result is not None and not self.continue_training and "gamma" not in self.normalize_kwargs:
            _copy_gamma_to_normalizer(result[0])
        return result

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        if self.trial_id == 0 and self.storage and self.study_name:  # the Zoo treats trial 0 as no trial
            trial_params = self.load_trial(self.storage, self.study_name, 0)
            self.custom_hyperparams = trial_params | (self.custom_hyperparams or {})
        # The Zoo has no hook for its parser, which reads 3e-4 as a string and drops duplicate keys.
        with patch.object(exp_manager, "yaml", SimpleNamespace(safe_load=lambda _: _read_config(self.config))):
            hyperparams, saved_hyperparams = super().read_hyperparameters()
        if "n_timesteps" not in hyperparams:
            raise ValueError(f"The entry for {self.env_name.gym_id} in {self.config} lacks n_timesteps")
        return hyperparams, saved_hyperparams

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        if not eval_env:
            return super().create_envs(n_envs, eval_env, no_log)
        manager = copy.copy(self)  # trials call this from several threads
        manager.eval_env_kwargs = self._eval_env_kwargs_args or self.env_kwargs  # the Zoo omits those of the config
        wrap_env = self.env_wrapper or (lambda env: env)
        if not self._is_atari:  # the emulator has its own limit, which the spec does not declare
            manager.env_wrapper = lambda env: limit_episode_steps(wrap_env(env))
        return ExperimentManager.create_envs(manager, n_envs, eval_env, no_log)

    def learn(self, model: BaseAlgorithm) -> None:
        with patch(EVALUATION_FUNCTION_PATH, evaluate_policy):
            super().learn(model)

    def hyperparameters_optimization(self) -> None:
        samplers: dict[str, Any] = {}
        if self.algo in PARENT_SAMPLERS:
            samplers[self.algo] = partial(sample_params, self.algo, self._hyperparams)
        if not isinstance(self.specified_callbacks, list):
            self.specified_callbacks = [self.specified_callbacks]
        self.specified_callbacks = [*filter(None, self.specified_callbacks), f"{__name__}.NormalizerGammaCallback"]
        with patch.dict(HYPERPARAMS_SAMPLER, samplers), patch(EVALUATION_FUNCTION_PATH, evaluate_policy):
            super().hyperparameters_optimization()

    @staticmethod
    def _preprocess_schedules(hyperparams: dict[str, Any]) -> dict[str, Any]:
        learning_rate = hyperparams.get("critic_learning_rate")
        if isinstance(learning_rate, str) and learning_rate.startswith("lin_"):
            hyperparams["critic_learning_rate"] = SimpleLinearSchedule(float(learning_rate.removeprefix("lin_")))
        return ExperimentManager._preprocess_schedules(hyperparams)

    def _preprocess_action_noise(
        self, hyperparams: dict[str, Any], saved_hyperparams: dict[str, Any], env: VecEnv
    ) -> dict[str, Any]:
        """Also select the policy: this is the Zoo's only hook that receives the environment."""
        policy = hyperparams.get("policy")
        is_dict_space = isinstance(env.observation_space, gym.spaces.Dict)
        if self.model_class is RecurrentSteinPPO and policy == "CnnPolicy":  # the shared config serves all classes
            policy = None
        if policy is None or (is_dict_space and policy in ("MlpPolicy", "MlpLstmPolicy")):
            hyperparams["policy"] = select_policy(self.model_class, env.observation_space)
            saved_hyperparams["policy"] = hyperparams["policy"]
        return super()._preprocess_action_noise(hyperparams, saved_hyperparams, env)

    def _maybe_normalize(self, env: VecEnv, eval_env: bool) -> VecEnv:
        space = env.observation_space
        if not isinstance(space, gym.spaces.Box):  # VecNormalize's own defaults raise on other spaces
            self.normalize_kwargs = get_normalization_defaults(space) | self.normalize_kwargs
        env = super()._maybe_normalize(env, eval_env)
        if isinstance(env, VecNormalize) and not self.continue_training:
            declare_float_observations(env)
        return env


class NormalizerGammaCallback(BaseCallback):
    """Gives ``VecNormalize`` the discount factor that a trial sampled, as training with ``--trial-id`` does."""

    def _on_training_start(self) -> None:
        _copy_gamma_to_normalizer(self.model)

    def _on_step(self) -> bool:
        return True


def read_entry(algorithm: str, task: str, config: str | None) -> dict[str, Any]:
    """Return the settings with which the Zoo would train.

    :param algorithm: The Zoo's name of an algorithm.
    :param task: A Gymnasium id, or ``module:Name``.
    :param config: The path of a config, or ``None`` for the algorithm's own.
    """
    manager = ZooManager(argparse.Namespace(), algorithm, _get_registered_id(task), "", config=config)
    with contextlib.redirect_stdout(io.StringIO()):
        return manager.read_hyperparameters()[0]


def build_zoo_model(
    model_class: Any,
    task: str,
    entry: dict[str, Any],
    kwargs: dict[str, Any],
    seed: int,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    env_wrappers: Sequence[Wrapper] = (),
) -> tuple[BaseAlgorithm, list[BaseCallback]]:
    """Return the model and the callbacks that the Zoo builds from a config entry. No file is written.

    :param model_class: A class with SB3's interface.
    :param task: A Gymnasium id, or ``module:Name``.
    :param entry: The result of ``read_entry``.
    :param kwargs: Arguments of the class, which override the entry.
    :param seed: The seed of the model and the environments.
    :param env_kwargs: Arguments of the environment, which override the entry.
    :param env_wrappers: Wrappers that are applied before those of the entry.
    """
    manager = ZooManager(argparse.Namespace(), "", _get_registered_id(task), "", seed=seed, verbose=0)
    manager.model_class = model_class
    entry = copy.deepcopy(entry)
    if "gamma" in kwargs:
        entry["gamma"] = kwargs["gamma"]
    hyperparams, entry_wrapper, callbacks, manager.vec_env_wrapper = manager._preprocess_hyperparams(entry)

    def wrap_env(env: gym.Env) -> gym.Env:
        env = apply_wrappers(env, env_wrappers)
        return env if entry_wrapper is None else entry_wrapper(env)

    manager.env_wrapper = wrap_env
    manager.env_kwargs = {**manager.env_kwargs, **copy.deepcopy(env_kwargs or {})}
    env = manager.create_envs(manager.n_envs, no_log=True)
    hyperparams = manager._preprocess_action_noise(hyperparams, {}, env)
    model = model_class(env=env, seed=seed, **({"device": "cpu"} | hyperparams | copy.deepcopy(kwargs)))
    if "gamma" not in manager.normalize_kwargs:
        _copy_gamma_to_normalizer(model)
    return model, callbacks


def _read_config(path: str) -> dict[str, Any]:
    config = read_yaml(path)
    for name, entry in config.items():
        if not isinstance(entry, dict):
            raise ValueError(f"{name} in {path} must map arguments to values, not be {entry!r}")
    return config


def _get_registered_id(task: str) -> str:
    return gym.spec(resolve_env_id(task)).id


def _copy_gamma_to_normalizer(model: Any) -> None:
    normalizer = model.get_vec_normalize_env()
    if normalizer is not None and hasattr(model, "gamma"):
        normalizer.gamma = model.gamma
