"""One gradient step per rollout, as in A2C: the base of ``VanillaPG`` and ``QPropPG``."""

import math
from dataclasses import replace
from typing import Any, ClassVar, Unpack

import torch as th
from gymnasium.vector import VectorEnv
from stable_baselines3 import A2C
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from torch.nn import functional as F

from sb3_cv.algorithms.base import ControlVariateAlgorithm
from sb3_cv.algorithms.defaults import A2C_N_STEPS, compute_learning_rate_factor, resolve_n_steps
from sb3_cv.algorithms.policy_update import PolicyUpdate
from sb3_cv.batches import Metrics
from sb3_cv.config import DecayingDefault, Options
from sb3_cv.rollout.minibatches import Minibatch
from sb3_cv.validation import NUMBER, POSITIVE, Constraint, make_choice_constraint

LEARNING_RATE = DecayingDefault(1e-3)


class A2CBase(ControlVariateAlgorithm, A2C):
    """Takes A2C's parameters. The defaults of these differ:

    :param learning_rate: For Adam, which is the optimizer unless ``use_rms_prop`` or ``policy_kwargs`` selects another.
    :param n_steps: By default the environments share ``default_rollout_size`` steps, with at least 16 each.
    :param gamma: By default ``default_gamma``.
    :param gae_lambda: By default PPO's 0.95.
    :param max_grad_norm: ``float("inf")`` disables the clipping.
    :param normalize_advantage: By default enabled only with a control variate.
    :param options: The control variate's options, listed in ``Options``.
    """

    parent_name = "A2C"
    argument_constraints: ClassVar[dict[str, Constraint]] = ControlVariateAlgorithm.argument_constraints | {
        "ent_coef": NUMBER,
        "max_grad_norm": POSITIVE | make_choice_constraint(math.inf),
    }
    default_log_interval = 100
    default_rollout_size: ClassVar[int] = 64
    default_gamma: ClassVar[float] = 0.99
    scales_learning_rate: ClassVar[bool] = False  # whether its default grows with the number of environments

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | VectorEnv | str,
        learning_rate: float | Schedule = LEARNING_RATE,
        n_steps: int | None = None,
        gamma: float | None = None,
        gae_lambda: float = 0.95,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        rms_prop_eps: float = 1e-5,
        use_rms_prop: bool = False,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        **options: Unpack[Options],
    ) -> None:
        self._set_options(options)
        self.has_default_batch_size = n_steps is None
        n_steps = resolve_n_steps(n_steps, env, rollout_size=self.default_rollout_size, minimum=16)
        if learning_rate is LEARNING_RATE and self.scales_learning_rate:
            learning_rate = DecayingDefault(LEARNING_RATE * compute_learning_rate_factor(env))
        if gamma is None:
            gamma = self.default_gamma
        if normalize_advantage is None:
            normalize_advantage = self._get_option_values()["control_variate"] is not None
        policy_kwargs = dict(policy_kwargs or {})  # A2C writes its optimizer into the caller's dictionary
        arguments = self._validate_arguments(
            policy=policy,
            env=env,
            learning_rate=learning_rate,
            n_steps=n_steps,
            gamma=gamma,
            gae_lambda=gae_lambda,
            ent_coef=ent_coef,
            vf_coef=vf_coef,
            max_grad_norm=max_grad_norm,
            rms_prop_eps=rms_prop_eps,
            use_rms_prop=use_rms_prop,
            use_sde=use_sde,
            sde_sample_freq=sde_sample_freq,
            rollout_buffer_class=rollout_buffer_class,
            rollout_buffer_kwargs=rollout_buffer_kwargs,
            normalize_advantage=normalize_advantage,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=_init_setup_model,
        )
        super().__init__(**arguments)

    def _count_parent_passes(self) -> tuple[float, float]:
        n_steps = A2C_N_STEPS if self.has_default_batch_size else self.n_steps
        return 1, 1 / (n_steps * self.n_envs)

    def _adjust_minibatch(self, update: PolicyUpdate, minibatch: Minibatch) -> tuple[Minibatch, float]:
        """Return the samples to learn from, and the factor of their mean gradient."""
        return minibatch, 1.0

    def _update_policy(self, update: PolicyUpdate) -> Metrics:
        stepper = update.create_gradient_stepper(self.max_grad_norm)
        for full_batch in update.iterate_minibatches(None):
            minibatch, loss_factor = self._adjust_minibatch(update, full_batch)
            output = update.adapter.evaluate_actions(minibatch.inputs, minibatch.actions)
            log_probs = output.log_probs.detach()
            minibatch = replace(minibatch, old_log_probs=log_probs)  # the ratio is 1, even with dropout
            policy_loss, terms = update.compute_policy_loss(minibatch, output.log_probs, output.distribution)
            entropy = output.entropy.mean()
            if self.ent_coef:
                policy_loss = policy_loss - self.ent_coef * entropy
            value_loss = F.mse_loss(output.values, minibatch.returns)
            stepper.take_step(loss_factor * policy_loss + self.vf_coef * value_loss)
        self._n_updates += 1
        return {
            "train/entropy_loss": -entropy.detach(),
            "train/policy_loss": -loss_factor * (terms.residuals * log_probs).mean(),
            "train/value_loss": value_loss.detach(),
        }
