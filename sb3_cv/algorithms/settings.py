"""A model's settings as attributes: their validation, and their values in the current iteration."""

import warnings
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Unpack, cast

import torch as th
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import update_learning_rate
from stable_baselines3.common.vec_env import VecEnv

from sb3_cv.config import (
    OPTION_CONSTRAINTS,
    OPTION_DEFAULTS,
    Config,
    DecayingDefault,
    Options,
    Schedule,
    compute_decay_factor,
    resolve_config,
    resolve_schedule,
    validate_option_names,
    validate_options,
)
from sb3_cv.critic.budget import ParentWork
from sb3_cv.critic.control_variate import ControlVariate, get_critic_structure
from sb3_cv.rollout.vector_env import adapt_vector_env
from sb3_cv.validation import FRACTION, NON_NEGATIVE, SCHEDULE, Constraint, make_integer_constraint, validate_arguments

_STRUCTURAL_OPTIONS = frozenset(get_critic_structure(cast(Options, OPTION_DEFAULTS)))


class ConfiguredAlgorithm(OnPolicyAlgorithm):
    """Stores each option as an attribute, which is where SB3 saves and loads settings and where users assign them.

    :ivar critic: The critic, or ``None`` without a control variate.
    :ivar trained_steps: The steps trained on since construction. Unlike ``num_timesteps`` and the remaining progress,
        it does not depend on how the training is split into ``learn`` calls. The name is a stored key.
    :ivar signal_variance: The variance of the residual plus that of φ, over about the last ``scale_steps`` steps.
        The name is a stored key.
    :ivar has_default_batch_size: Whether the constructor chose the size of the policy's minibatches, so that the parent
        would have used its own smaller default. The name is a stored key.
    """

    option_defaults: ClassVar[Mapping[str, Any]] = OPTION_DEFAULTS
    # Of the constructor's arguments that are not options.
    argument_constraints: ClassVar[dict[str, Constraint]] = {
        "learning_rate": SCHEDULE,
        "n_steps": make_integer_constraint(1),
        "gamma": FRACTION,
        "gae_lambda": FRACTION,
        "vf_coef": NON_NEGATIVE,
    }

    critic: ControlVariate | None
    trained_steps = 0
    has_default_batch_size = True
    signal_variance: float | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _STRUCTURAL_OPTIONS and "critic" in vars(self):
            self._check_critic_structure(name, value)
        super().__setattr__(name, value)

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        """Also accept a Gymnasium ``VectorEnv``, in the constructor, ``load`` and ``set_env``."""
        return OnPolicyAlgorithm._wrap_env(adapt_vector_env(env), verbose, monitor_wrapper)

    def _warn_once(self, message: str) -> None:
        issued_warnings = vars(self).setdefault("_issued_warnings", set())
        if message not in issued_warnings:
            issued_warnings.add(message)
            warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parent.parent),))

    def _set_options(self, options: Mapping[str, Any]) -> None:
        """Store every option on the instance, so that a saved model keeps its values if a default changes."""
        validate_option_names(options, type(self).__name__)
        vars(self).update(self.option_defaults, **options)

    def _get_option_values(self) -> dict[str, Any]:
        return {name: getattr(self, name, default) for name, default in self.option_defaults.items()}

    def _get_options(self) -> Options:
        return validate_options(self._get_option_values(), self.action_space)

    def _validate_arguments(self, **arguments: Any) -> dict[str, Any]:
        """Return the parent's constructor arguments, validated before it computes with them."""
        return validate_arguments(arguments, self.argument_constraints)

    def _validate_attributes(self) -> None:
        """Validate all settings, which ``load`` and assignments change without the constructor."""
        attributes = validate_arguments(vars(self), self.argument_constraints)
        options: Mapping[str, Any] = self._get_options()
        vars(self).update(attributes, **{name: value for name, value in options.items() if name in attributes})

    def _check_critic_structure(self, name: str, value: Any) -> None:
        options = cast(Options, self._get_option_values() | validate_arguments({name: value}, OPTION_CONSTRAINTS))
        if self.critic is None:
            is_compatible = name != "control_variate" or value is None
        else:
            disables_critic = name == "control_variate" and value is None
            is_compatible = disables_critic or get_critic_structure(options)[name] == self.critic.structure[name]
        if not is_compatible:
            raise ValueError(
                f"{name}={value!r} cannot be assigned after construction, because it needs a new critic: "
                "pass it to the constructor"
            )

    def _resolve_config(self, **overrides: Unpack[Options]) -> Config:
        options = self._get_options() | overrides
        critic_budget = (0.0, 0)
        if self.critic is not None:
            critic_budget = self.critic.resolve_budget(options, self._describe_parent_work())
        return resolve_config(
            options,
            gae_lambda=self.gae_lambda,
            action_space=self.action_space,
            critic_budget=critic_budget,
            progress_remaining=self._current_progress_remaining,
            trained_steps=self.trained_steps,
        )

    def _describe_parent_work(self) -> ParentWork:
        epoch_count, minibatches_per_sample = self._count_parent_passes()
        return ParentWork(
            env_count=self.n_envs,
            rollout_size=self.n_envs * self.n_steps,
            epoch_count=epoch_count,
            minibatches_per_sample=minibatches_per_sample,
        )

    @abstractmethod
    def _count_parent_passes(self) -> tuple[float, float]:
        """Return the parent's passes over each sample and its gradient steps per sample, given the same arguments."""

    def _resolve_schedule(self, schedule: float | Schedule) -> float:
        return resolve_schedule(schedule, self._current_progress_remaining, self._compute_decay_factor())

    def _compute_decay_factor(self) -> float:
        return compute_decay_factor(cast(Options, self._get_option_values()), self.trained_steps)

    def _setup_lr_schedule(self) -> None:
        """As in SB3, ``lr_schedule`` alone sets the learning rate afterwards, and users may replace it."""
        super()._setup_lr_schedule()
        self._decaying_schedule = self.lr_schedule if isinstance(self.learning_rate, DecayingDefault) else None

    def _update_learning_rate(self, optimizers: list[th.optim.Optimizer] | th.optim.Optimizer) -> None:
        learning_rate = self._resolve_schedule(self.lr_schedule)
        if self.lr_schedule is self._decaying_schedule:
            learning_rate *= self._compute_decay_factor()
        self.logger.record("train/learning_rate", learning_rate)
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            update_learning_rate(optimizer, learning_rate)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "critic", "_decaying_schedule", "_issued_warnings"]
