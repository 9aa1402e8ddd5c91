"""Optuna search spaces: the Zoo's own for the parent class, and the options of the critic."""

from collections.abc import Mapping
from typing import Any

from optuna import Trial
from rl_zoo3.hyperparams_opt import sample_a2c_params, sample_ppo_params, sample_trpo_params

from sb3_cv.config import is_stabilized

PARENT_SAMPLERS: dict[str, Any] = {
    "vanilla_pg": sample_a2c_params,
    "qprop": sample_a2c_params,
    "stein_ppo": sample_ppo_params,
    "stein_trpo": sample_trpo_params,
    "maskable_stein_ppo": sample_ppo_params,
    "recurrent_stein_ppo": sample_ppo_params,
}


def sample_params(algorithm: str, config: Mapping[str, Any], trial: Trial, *context: Any) -> dict[str, Any]:
    """Sample the parent's hyperparameters, and those options that have an effect under ``config``.

    :param algorithm: A key of ``PARENT_SAMPLERS``.
    :param config: The fixed arguments of the class, which select the estimator.
    :param trial: The Optuna trial.
    :param context: The remaining arguments of the Zoo's samplers.
    """
    params = PARENT_SAMPLERS[algorithm](trial, *context)
    if algorithm == "vanilla_pg":
        return params
    has_critic = config.get("control_variate", "mlp") is not None
    has_td_critic = has_critic and config.get("critic_objective", "td") == "td"
    if has_td_critic and config.get("eta") is None and config.get("trace_lambda", "auto") is not None:
        params["trace_lambda"] = trial.suggest_float("trace_lambda", 0.5, 0.97)
    if has_critic:
        params["critic_learning_rate"] = trial.suggest_float("critic_learning_rate", 3e-4, 6e-3, log=True)
        params["critic_updates_per_step"] = trial.suggest_float("critic_updates_per_step", 0.03, 0.5, log=True)
    if has_td_critic:
        params["critic_lambda"] = trial.suggest_float("critic_lambda", 0.5, 1.0)
    if is_stabilized(config):
        params["std_floor"] = trial.suggest_float("std_floor", 0.05, 0.5)
    return params
