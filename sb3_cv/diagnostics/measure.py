"""The variance and the bias of gradient estimators on a frozen policy."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from gymnasium.vector import VectorEnv
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_cv.algorithms.base import ControlVariateAlgorithm
from sb3_cv.config import OPTION_DEFAULTS
from sb3_cv.diagnostics.estimators import GradientEstimator, Specification
from sb3_cv.diagnostics.frozen_policy import FrozenPolicy
from sb3_cv.diagnostics.report import VarianceReport
from sb3_cv.rollout.extra_inputs import CriticInputs
from sb3_cv.rollout.vector_env import adapt_vector_env
from sb3_cv.validation import make_integer_constraint, validate_arguments

CALIBRATION_ROLLOUT_COUNT = 8  # on which each critic's weight and optimal η are measured
MONTE_CARLO: Specification = {"returns": "reward_to_go", "baseline": "value"}
_MINIMUM_SIZES = {"n_rollouts": 4, "rollout_steps": 1, "fit_steps": 4, "fit_updates": 0, "reference_rollouts": 4}


def measure_variance(
    model: OnPolicyAlgorithm,
    estimators: Mapping[str, Specification] | None = None,
    env: GymEnv | VectorEnv | None = None,
    *,
    n_rollouts: int = 64,
    rollout_steps: int = 1024,
    fit_steps: int = 50_000,
    fit_updates: int = 5_000,
    reference_rollouts: int = 256,
    exact_gradient: Mapping[str, np.ndarray] | None = None,
    seed: int = 0,
    progress: bool = True,
) -> VarianceReport:
    """Freeze a model's policy, and compare gradient estimators on the same independent rollouts.

    A copy of the value function and each estimator's critic are first fitted to the frozen policy on separate data.
    The model's weights, its normalization statistics and the global random generators are not changed.

    :param model: A model of this package, or of one of their parents.
    :param estimators: By name, the arguments that select each (see ``GradientEstimator``). The others are compared
        with the first. The default is GAE, the one-step estimators, and the model's own or SteinPPO's.
    :param env: To use in place of the model's, which is otherwise reset before the model's next ``learn``.
        If it lacks the model's ``VecNormalize``, it gets a copy.
    :param n_rollouts: The number of rollouts to measure. Each starts with a reset.
    :param rollout_steps: Steps in each, shared between the environments.
    :param fit_steps: Steps collected for the fitting.
    :param fit_updates: Gradient steps of the value function and of each critic.
    :param reference_rollouts: Further rollouts for the reference: the reward to go minus the value.
    :param exact_gradient: By parameter name, to serve as the reference instead.
    :param seed: The seed of the environment, the actions and the critics.
    :param progress: Whether to display a progress bar for each phase, if tqdm is installed.
    """
    if not isinstance(model, OnPolicyAlgorithm):
        raise ValueError(f"{type(model).__name__} is not an on-policy algorithm")
    sizes = {
        "n_rollouts": n_rollouts,
        "rollout_steps": rollout_steps,
        "fit_steps": fit_steps,
        "fit_updates": fit_updates,
        "reference_rollouts": reference_rollouts,
    }
    sizes = validate_arguments(sizes, {name: make_integer_constraint(size) for name, size in _MINIMUM_SIZES.items()})
    specifications = _get_default_estimators(model) if estimators is None else dict(estimators)
    if not specifications:
        raise ValueError("estimators is empty")

    cuda_devices = [model.device] if model.device.type == "cuda" else []
    with th.random.fork_rng(devices=cuda_devices), _freeze_normalization(model, env) as vec_env:
        th.manual_seed(seed)
        vec_env.seed(seed)
        policy = FrozenPolicy(model, vec_env)
        instances = {
            name: GradientEstimator(specification, policy.adapter, model.gae_lambda, seed)
            for name, specification in specifications.items()
        }
        required_inputs = [each.critic.required_inputs for each in instances.values() if each.critic is not None]
        policy.critic_inputs = CriticInputs(
            privileged_sizes={key: size for each in required_inputs for key, size in each.privileged_sizes.items()},
            has_history=any(each.has_history for each in required_inputs),
        )
        with _track_progress("Fitting the value function", 2, "phase", progress) as advance:
            rollout = policy.collect_rollout(sizes["fit_steps"])
            advance()
            rollout = policy.fit_value_function(rollout, sizes["fit_updates"])
            advance()
        shapes = policy.get_actor_shapes(rollout)
        if exact_gradient is not None and not shapes.keys() <= exact_gradient.keys():
            raise ValueError(f"exact_gradient needs the keys {list(shapes)}")
        with _track_progress("Fitting the critics", len(instances), "estimator", progress) as advance:
            for estimator in instances.values():
                estimator.fit_rollout(rollout, sizes["fit_updates"])
                advance()
            rollout = policy.collect_rollout(sizes["rollout_steps"])
            for _ in range(CALIBRATION_ROLLOUT_COUNT):
                for estimator in instances.values():
                    estimator.fit_rollout(rollout, 0)
                rollout = policy.collect_rollout(sizes["rollout_steps"])

        def sample_gradients(
            estimators: dict[str, GradientEstimator], rollout_count: int, description: str
        ) -> dict[str, np.ndarray]:
            """Return each estimator's gradients, [rollout, parameter]."""
            rows: dict[str, list[np.ndarray]] = {name: [] for name in estimators}
            with _track_progress(description, rollout_count, "rollout", progress) as advance:
                for index in range(rollout_count):
                    rollout = policy.collect_rollout(sizes["rollout_steps"])
                    for name, estimator in estimators.items():
                        gradient = estimator.estimate_gradient(rollout, seed + index + 1)
                        rows[name].append(_flatten_gradient(gradient, shapes))
                    advance()
            return {name: np.array(gradients) for name, gradients in rows.items()}

        gradients = sample_gradients(instances, sizes["n_rollouts"], "Measuring the estimators")
        if exact_gradient is None:
            monte_carlo = GradientEstimator(MONTE_CARLO, policy.adapter, 1.0, seed)
            (reference,) = sample_gradients(
                {"": monte_carlo}, sizes["reference_rollouts"], "Measuring the reference"
            ).values()
        else:
            reference = _flatten_gradient(exact_gradient, shapes)[None]
    return VarianceReport(gradients, reference, shapes, len(rollout.sample_indices))


def _get_default_estimators(model: OnPolicyAlgorithm) -> dict[str, Specification]:
    estimators: dict[str, Specification] = {
        "GAE": {"returns": "gae"},
        "Q-Prop": {"control_variate": "linear", "eta": "fixed", "fit_critic": "after"},
        "Stein, one step": {"trace_lambda": None, "fit_critic": "after"},
        "Trajectory-wise, fitted after": {"trace_lambda": model.gae_lambda, "fit_critic": "after"},
    }
    if isinstance(model, ControlVariateAlgorithm) and model.critic is not None:
        config: Mapping[str, Any] = model._resolve_config()
        options = {name: getattr(model, name) for name in OPTION_DEFAULTS}
        budget = {name: config[name] for name in ("critic_updates_per_step", "critic_batch_size")}
        return estimators | {type(model).__name__: options | budget}
    return estimators | {"SteinPPO": {}}


@contextmanager
def _freeze_normalization(model: OnPolicyAlgorithm, env: GymEnv | VectorEnv | None) -> Iterator[VecEnv]:
    """Yield the environment under the model's ``VecNormalize``, whose statistics do not change meanwhile."""
    vec_env = model.get_env() if env is None else model._wrap_env(adapt_vector_env(env))
    if vec_env is None:
        raise ValueError("The model has no environment: pass env")
    model_wrapper = model.get_vec_normalize_env()
    if model_wrapper is not None and unwrap_vec_normalize(vec_env) is None:
        wrapper_copy = copy.deepcopy(model_wrapper)
        wrapper_copy.set_venv(vec_env)
        vec_env = wrapper_copy
    check_for_correct_spaces(vec_env, model.observation_space, model.action_space)
    wrapper = unwrap_vec_normalize(vec_env)
    if wrapper is None and model._last_original_obs is not None:
        raise ValueError("The model was trained under VecNormalize, and the environment lacks it: load its statistics")
    was_training = wrapper is not None and wrapper.training
    try:
        if wrapper is not None:
            wrapper.training = False
        yield vec_env
    finally:
        if wrapper is not None:
            wrapper.training = was_training
        if vec_env is model.get_env():
            model._last_obs = None


@contextmanager
def _track_progress(description: str, total: int, unit: str, enabled: bool) -> Iterator[Callable[[], Any]]:
    """Yield the function that advances a progress bar by one unit."""
    try:
        from tqdm.auto import tqdm
    except ImportError:  # the measurement itself needs no extra
        tqdm = None
    if tqdm is None or not enabled:
        yield lambda: None
        return
    with tqdm(desc=description, total=total, unit=unit) as bar:
        yield bar.update


def _flatten_gradient(gradient: Mapping[str, Any], shapes: dict[str, tuple[int, ...]]) -> np.ndarray:
    return th.cat([th.as_tensor(gradient[name]).cpu().double().flatten() for name in shapes]).numpy()
