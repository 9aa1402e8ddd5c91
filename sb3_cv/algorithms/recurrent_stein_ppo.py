"""RecurrentPPO with a control variate, and with action masks."""

from types import EllipsisType
from typing import Any, ClassVar, Self, Unpack

import numpy as np
import torch as th
from gymnasium.vector import VectorEnv
from sb3_contrib import RecurrentPPO
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_cv.algorithms.ppo_update import PPOAlgorithm, TrustRegion
from sb3_cv.algorithms.stein_ppo import LEARNING_RATE
from sb3_cv.batches import Observations
from sb3_cv.config import Options
from sb3_cv.policies.factory import create_policy_adapter
from sb3_cv.policies.masks import apply_action_masks
from sb3_cv.rollout.buffers import is_stock_buffer
from sb3_cv.rollout.extra_inputs import has_action_masks
from sb3_cv.validation import NONE, Constraint, make_integer_constraint

PARENT_N_STEPS = 128
MINIBATCH_COST_RATIO = 10  # the parent calls its LSTMs once per time step, which makes a minibatch this much slower


class RecurrentSteinPPO(PPOAlgorithm, RecurrentPPO):
    """``RecurrentPPO`` with an off-policy critic as a control variate, and with the defaults of ``SteinPPO``.

    It applies the environment's ``action_masks()``, if there are any.

    :param n_steps: By default the environments share a rollout of 1,024 steps, with at least the parent's 128 each.
    :param batch_size: As in the parent, ``None`` is the whole rollout.
    :param trust_region: As in ``SteinPPO``.
    :param options: The control variate's options, listed in ``Options``.
    """

    algorithm_name = "RecurrentSteinPPO"
    parent_name = "RecurrentPPO"
    argument_constraints: ClassVar[dict[str, Constraint]] = PPOAlgorithm.argument_constraints | {
        "batch_size": make_integer_constraint(1) | NONE
    }

    _use_masking = True
    _has_used_masks = False

    def __init__(
        self,
        policy: str | type[RecurrentActorCriticPolicy],
        env: GymEnv | VectorEnv | str,
        learning_rate: float | Schedule = LEARNING_RATE,
        n_steps: int | None = None,
        batch_size: int | EllipsisType | None = ...,
        n_epochs: int = 10,
        gamma: float = 0.995,
        gae_lambda: float = 0.95,
        clip_range: float | Schedule = 0.2,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        target_kl: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        trust_region: TrustRegion = "clip",
        **options: Unpack[Options],
    ) -> None:
        n_steps, batch_size = self._resolve_rollout_sizes(env, n_steps, batch_size, n_epochs, min_steps=PARENT_N_STEPS)
        self._set_options(options)
        self.trust_region = trust_region
        arguments = self._validate_arguments(
            policy=policy,
            env=env,
            learning_rate=learning_rate,
            n_steps=n_steps,
            batch_size=batch_size,
            n_epochs=n_epochs,
            gamma=gamma,
            gae_lambda=gae_lambda,
            clip_range=clip_range,
            clip_range_vf=clip_range_vf,
            normalize_advantage=normalize_advantage,
            ent_coef=ent_coef,
            vf_coef=vf_coef,
            max_grad_norm=max_grad_norm,
            use_sde=use_sde,
            sde_sample_freq=sde_sample_freq,
            target_kl=target_kl,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=_init_setup_model,
        )
        super().__init__(**arguments)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | EllipsisType = ...,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        use_masking: bool = True,
    ) -> Self:
        """Train as the parent does.

        :param total_timesteps: The minimum number of environment steps.
        :param callback: As in SB3.
        :param log_interval: The number of rollouts between log outputs. The default is the parent's.
        :param tb_log_name: The name of the TensorBoard run. The default is the name of this algorithm.
        :param reset_num_timesteps: Whether to restart the step count, or to continue the previous call.
        :param progress_bar: Whether to show a progress bar.
        :param use_masking: Whether to apply the environment's ``action_masks()``, if it has that method.
        """
        self._use_masking = use_masking
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """Fill the buffer as the parent does. Return ``False`` if the callback stops the training.

        :param env: The training environment.
        :param callback: Called at each step and around the rollout.
        :param rollout_buffer: The buffer to fill.
        :param n_rollout_steps: The number of steps per environment.
        """
        use_masking = self._use_masking and has_action_masks(env)
        self._has_used_masks = use_masking
        if is_stock_buffer(rollout_buffer):
            return self._collect_rollout(env, callback, rollout_buffer, n_rollout_steps, use_masking)
        if use_masking:
            raise ValueError(f"Action masks need sb3-contrib's own rollout buffer, not {type(rollout_buffer).__name__}")
        return RecurrentPPO.collect_rollouts(self, env, callback, rollout_buffer, n_rollout_steps)

    def train(self) -> None:
        """Update the critic and the policy on the contents of the rollout buffer."""
        if is_stock_buffer(self.rollout_buffer):
            super().train()
        else:
            self._report_fallback(f"the sequences of {type(self.rollout_buffer).__name__} are unknown")
            RecurrentPPO.train(self)

    def predict(
        self,
        observation: Observations,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return the actions and the next recurrent state.

        :param observation: One observation, or one for each environment.
        :param state: The state from the previous call.
        :param episode_start: Whether each observation is the first of its episode.
        :param deterministic: Whether to return the most likely actions.
        :param action_masks: As for ``MaskablePPO.predict``.
        """
        masks = None
        if action_masks is None and self._has_used_masks:
            self._warn_once(
                "This model was trained with action masks, and predict got none, so it may return invalid actions: "
                "pass action_masks, or use sb3-contrib's maskable evaluate_policy and MaskableEvalCallback"
            )
        if action_masks is not None:
            adapter = create_policy_adapter(self.policy)
            if not adapter.supports_masks:
                raise ValueError(f"action_masks need discrete actions, not {self.action_space}")
            masks = th.as_tensor(action_masks, dtype=th.bool, device=self.device)
            if masks.numel() % adapter.encoded_action_size:
                raise ValueError(f"action_masks needs {adapter.encoded_action_size} entries per row, not {masks.shape}")
            masks = masks.reshape(-1, adapter.encoded_action_size)
        with apply_action_masks(self.policy, masks):
            return super().predict(observation, state, episode_start, deterministic)

    def _count_parent_passes(self) -> tuple[float, float]:
        epoch_count, minibatches_per_sample = super()._count_parent_passes()
        return epoch_count, MINIBATCH_COST_RATIO * minibatches_per_sample

    def _warn_about_ignored_masks(self) -> None:
        """No mask is ignored without ``use_masking=False``."""
