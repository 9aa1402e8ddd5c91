"""REINFORCE and its textbook refinements."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch as th
from gymnasium.vector import VectorEnv
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_cv.algorithms.a2c_base import LEARNING_RATE, A2CBase
from sb3_cv.algorithms.policy_update import PolicyUpdate
from sb3_cv.batches import select_rows
from sb3_cv.estimators.baselines import (
    RETURN_CONSTRAINTS,
    Baseline,
    ReturnEstimator,
    Returns,
    ReturnSettings,
    get_default_returns,
)
from sb3_cv.rollout.builder import build_trajectories
from sb3_cv.rollout.minibatches import Minibatch
from sb3_cv.serialization.model_state import restore_return_estimator, serialize_return_estimator
from sb3_cv.validation import NONE, Constraint, make_integer_constraint


class VanillaPG(A2CBase):
    """The policy gradient without a critic. Its other parameters are those of ``A2CBase``, without the options.

    :param returns: The factor of each action's score: the ``"total"`` discounted return of its episode, the
        ``"reward_to_go"``, or the ``"gae"`` advantage.
    :param baseline: ``"none"``; the mean return of other episodes at that step (``"time"``); the ``"value"`` function;
        or a value function that also depends on the episode's remaining steps (``"horizon"``).
    :param discount_weighting: Whether step t has the weight γ^t, as in the exact gradient of the discounted return.
    :param n_episodes: Learn from batches of this many complete episodes in place of ``n_steps``. A time limit then
        terminates an episode, and the gradient is the sum over each episode, averaged over the episodes.
    """

    algorithm_name = "VanillaPG"
    option_defaults: ClassVar[Mapping[str, Any]] = {**A2CBase.option_defaults, "control_variate": None}
    argument_constraints: ClassVar[dict[str, Constraint]] = {
        **A2CBase.argument_constraints,
        **RETURN_CONSTRAINTS,
        "n_episodes": make_integer_constraint(1) | NONE,
    }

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
        *,
        returns: Returns | None = None,
        baseline: Baseline = "value",
        discount_weighting: bool = False,
        n_episodes: int | None = None,
    ) -> None:
        self.returns = get_default_returns(baseline) if returns is None else returns
        self.baseline = baseline
        self.discount_weighting = discount_weighting
        self.n_episodes = n_episodes
        self._return_estimator = ReturnEstimator()
        super().__init__(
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

    def _set_options(self, options: Mapping[str, Any]) -> None:
        """This class has no options, so it stores none."""

    def _validate_attributes(self) -> None:
        super()._validate_attributes()
        self._get_return_settings()
        buffer_module = getattr(self.rollout_buffer_class, "__module__", RolloutBuffer.__module__)
        if self.n_episodes is not None and buffer_module != RolloutBuffer.__module__:
            raise ValueError("n_episodes resizes the buffer: remove rollout_buffer_class")

    def _get_return_settings(self) -> ReturnSettings:
        return ReturnSettings(self.returns, self.baseline, self.discount_weighting)

    def _adjust_minibatch(self, update: PolicyUpdate, minibatch: Minibatch) -> tuple[Minibatch, float]:
        indices = minibatch.sample_indices
        is_plain_gae = self.returns == "gae" and not self.discount_weighting and self.n_episodes is None
        if is_plain_gae:
            return minibatch, 1.0
        if update.metadata is None or update.samples is None or indices is None:
            update.report_fallback("returns, baseline and n_episodes need the samples of the last collect_rollouts")
            return minibatch, 1.0
        trajectories = build_trajectories(update.metadata, self.device)
        advantages = self._return_estimator.compute_advantages(
            trajectories,
            self._get_return_settings(),
            partial(update.adapter.extract_value_features, update.samples.inputs),
            is_independent=self.n_episodes is not None,
        )
        advantage_edits = minibatch.advantages - trajectories.advantages[indices]  # by callbacks or a custom buffer
        minibatch = replace(minibatch, advantages=advantages[indices] + advantage_edits)
        if self.n_episodes is None:
            return minibatch, 1.0
        minibatch = select_rows(minibatch, trajectories.loss_mask[indices].nonzero()[:, 0])
        return minibatch, len(minibatch) / self.n_episodes

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_return_estimator"]

    def _serialize_state(self) -> dict[str, Any]:
        return serialize_return_estimator(self._return_estimator)

    def _restore_state(self, state: dict[str, Any]) -> None:
        if "time" in state:
            restore_return_estimator(self._return_estimator, state)
