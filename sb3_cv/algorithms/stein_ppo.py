"""PPO with a control variate."""

from typing import Any, Unpack

import torch as th
from gymnasium.vector import VectorEnv
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_cv.algorithms.ppo_update import PPOAlgorithm, TrustRegion
from sb3_cv.config import DecayingDefault, Options

LEARNING_RATE = DecayingDefault(1e-3)


class SteinPPO(PPOAlgorithm, PPO):
    """``PPO`` with an off-policy critic as a control variate. Its other parameters are PPO's.

    A gradient with less variance permits larger, more frequent updates and a longer horizon, so some defaults differ.

    :param learning_rate: The default decays with ``decay_steps``. An explicit value does not.
    :param n_steps: By default the environments share a rollout of 1,024 steps, with at least 32 each.
    :param batch_size: By default a quarter of such a rollout, or less with fewer than 4 epochs.
    :param gamma: The discount factor.
    :param trust_region: ``"clip"``, or ``"kl_penalty"`` for Liu et al.'s adaptive penalty, which tracks ``target_kl``.
    :param options: The control variate's options, listed in ``Options``.
    """

    algorithm_name = "SteinPPO"
    parent_name = "PPO"

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | VectorEnv | str,
        learning_rate: float | Schedule = LEARNING_RATE,
        n_steps: int | None = None,
        batch_size: int | None = None,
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
        requested_batch_size = ... if batch_size is None else batch_size
        n_steps, batch_size = self._resolve_rollout_sizes(env, n_steps, requested_batch_size, n_epochs)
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
