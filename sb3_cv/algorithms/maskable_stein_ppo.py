"""MaskablePPO with a control variate."""

from types import EllipsisType
from typing import Any, ClassVar, Self, Unpack

import torch as th
from gymnasium.vector import VectorEnv
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.maskable.utils import is_masking_supported
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_cv.algorithms.ppo_update import PPOAlgorithm, TrustRegion
from sb3_cv.algorithms.stein_ppo import LEARNING_RATE
from sb3_cv.config import Options
from sb3_cv.rollout.buffers import MASKABLE_BUFFER_CLASSES
from sb3_cv.validation import NONE, Constraint, make_integer_constraint


class MaskableSteinPPO(PPOAlgorithm, MaskablePPO):
    """``MaskablePPO`` with an off-policy critic as a control variate, and with the defaults of ``SteinPPO``.

    :param batch_size: As in the parent, ``None`` is the whole rollout.
    :param trust_region: As in ``SteinPPO``.
    :param options: The control variate's options, listed in ``Options``.
    """

    algorithm_name = "MaskableSteinPPO"
    parent_name = "MaskablePPO"
    argument_constraints: ClassVar[dict[str, Constraint]] = PPOAlgorithm.argument_constraints | {
        "batch_size": make_integer_constraint(1) | NONE
    }

    def __init__(
        self,
        policy: str | type[MaskableActorCriticPolicy],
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
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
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
        n_steps, batch_size = self._resolve_rollout_sizes(env, n_steps, batch_size, n_epochs)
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
            rollout_buffer_class=rollout_buffer_class,
            rollout_buffer_kwargs=rollout_buffer_kwargs,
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

    def learn(  # type: ignore[override]
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        use_masking: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train as the parent does.

        :param total_timesteps: The minimum number of environment steps.
        :param callback: As in SB3.
        :param log_interval: The number of rollouts between log outputs.
        :param tb_log_name: The name of the TensorBoard run. The default is the name of this algorithm.
        :param reset_num_timesteps: Whether to restart the step count, or to continue the previous call.
        :param use_masking: Whether to apply the environment's ``action_masks()``.
        :param progress_bar: Whether to show a progress bar.
        """
        self._prepare_learning(reset_num_timesteps)
        tb_log_name = tb_log_name or self.algorithm_name
        return MaskablePPO.learn(
            self, total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, use_masking, progress_bar
        )

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        use_masking: bool = True,
    ) -> bool:
        """Fill the buffer as the parent does. Return ``False`` if the callback stops the training.

        :param env: The training environment.
        :param callback: Called at each step and around the rollout.
        :param rollout_buffer: The buffer to fill.
        :param n_rollout_steps: The number of steps per environment.
        :param use_masking: Whether to apply the environment's ``action_masks()``.
        """
        assert isinstance(rollout_buffer, MASKABLE_BUFFER_CLASSES), "RolloutBuffer doesn't support action masking"
        if use_masking and not is_masking_supported(env):
            raise ValueError("Environment does not support action masking. Consider using ActionMasker wrapper")
        return self._collect_rollout(env, callback, rollout_buffer, n_rollout_steps, use_masking)
