"""TRPO with a control variate."""

import math
from functools import partial
from typing import Any, ClassVar, Unpack

import torch as th
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from sb3_contrib import TRPO
from sb3_contrib.common.utils import conjugate_gradient_solver, flat_grad
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from torch import nn
from torch.nn import functional as F

from sb3_cv.algorithms.base import ControlVariateAlgorithm
from sb3_cv.algorithms.defaults import TRPO_BATCH_SIZE, compute_default_batch_size, resolve_n_steps
from sb3_cv.algorithms.optimization import GradientStepper
from sb3_cv.algorithms.policy_update import PolicyUpdate
from sb3_cv.batches import Metrics, select_rows
from sb3_cv.config import DecayingDefault, Options
from sb3_cv.estimators.distributions import Distribution
from sb3_cv.rollout.minibatches import Minibatch
from sb3_cv.torch_support.cuda_graphs import StepResults
from sb3_cv.validation import FRACTION, NON_NEGATIVE, POSITIVE, Constraint, make_integer_constraint

TARGET_KL = DecayingDefault(0.02)


class SteinTRPO(ControlVariateAlgorithm, TRPO):
    """``TRPO`` with an off-policy critic as a control variate. Its other parameters are TRPO's.

    :param n_steps: By default the environments share a rollout of 1,024 steps, with at least 32 each.
    :param batch_size: By default a quarter of such a rollout, or less with fewer than 4 ``n_critic_updates``.
    :param gamma: The discount factor. The default differs from TRPO's.
    :param cg_max_steps: The iterations of the conjugate gradient method. The default differs from TRPO's.
    :param n_critic_updates: As in TRPO, the epochs of the value function. The default differs from TRPO's.
    :param target_kl: The default decays with ``decay_steps``. An explicit value does not.
    :param options: The control variate's options, listed in ``Options``.
    """

    algorithm_name = "SteinTRPO"
    parent_name = "TRPO"
    uses_get_distribution = True
    argument_constraints: ClassVar[dict[str, Constraint]] = ControlVariateAlgorithm.argument_constraints | {
        "batch_size": make_integer_constraint(1),
        "cg_max_steps": make_integer_constraint(1),
        "cg_damping": NON_NEGATIVE,
        "line_search_shrinking_factor": FRACTION,
        "line_search_max_iter": make_integer_constraint(1),
        "n_critic_updates": make_integer_constraint(0),
        "target_kl": POSITIVE,
        "sub_sampling_factor": make_integer_constraint(1),
    }

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | VectorEnv | str,
        learning_rate: float | Schedule = 1e-3,
        n_steps: int | None = None,
        batch_size: int | None = None,
        gamma: float = 0.995,
        cg_max_steps: int = 10,
        cg_damping: float = 0.1,
        line_search_shrinking_factor: float = 0.8,
        line_search_max_iter: int = 10,
        n_critic_updates: int = 5,
        gae_lambda: float = 0.95,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool = True,
        target_kl: float = TARGET_KL,
        sub_sampling_factor: int = 1,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        **options: Unpack[Options],
    ) -> None:
        n_steps = resolve_n_steps(n_steps, env, rollout_size=1024, minimum=32, batch_size=batch_size)
        self.has_default_batch_size = batch_size is None
        if batch_size is None:
            batch_size = compute_default_batch_size(n_steps, env, n_critic_updates)
        self._set_options(options)
        arguments = self._validate_arguments(
            policy=policy,
            env=env,
            learning_rate=learning_rate,
            n_steps=n_steps,
            batch_size=batch_size,
            gamma=gamma,
            cg_max_steps=cg_max_steps,
            cg_damping=cg_damping,
            line_search_shrinking_factor=line_search_shrinking_factor,
            line_search_max_iter=line_search_max_iter,
            n_critic_updates=n_critic_updates,
            gae_lambda=gae_lambda,
            use_sde=use_sde,
            sde_sample_freq=sde_sample_freq,
            rollout_buffer_class=rollout_buffer_class,
            rollout_buffer_kwargs=rollout_buffer_kwargs,
            normalize_advantage=normalize_advantage,
            target_kl=target_kl,
            sub_sampling_factor=sub_sampling_factor,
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
        """Each of its steps involves either the actor or the value function, and so counts half."""
        batch_size = TRPO_BATCH_SIZE if self.has_default_batch_size else self.batch_size
        epoch_count = self.cg_max_steps / self.sub_sampling_factor + self.n_critic_updates
        return epoch_count / 2, self.n_critic_updates / batch_size / 2

    def _needs_distribution(self) -> bool:
        return True

    def _update_policy(self, update: PolicyUpdate) -> Metrics:
        if not update.has_supported_distribution:
            TRPO.train(self)
            return {}
        for minibatch in update.iterate_minibatches(None):
            if self.sub_sampling_factor > 1:
                minibatch = select_rows(minibatch, slice(None, None, self.sub_sampling_factor))
            actor_parameters, metrics = self._take_natural_gradient_step(update, minibatch)
        self._n_updates += 1
        return metrics | self._fit_value_function(update, actor_parameters)

    def _take_natural_gradient_step(
        self, update: PolicyUpdate, minibatch: Minibatch
    ) -> tuple[list[nn.Parameter], Metrics]:
        """Search along the natural gradient within the trust region. Return the actor's parameters and log values."""
        adapter = update.adapter
        target_kl = self._resolve_schedule(self.target_kl)
        # TRPO's KL is a mean over the coordinates of Box and MultiBinary actions, and a sum for the others.
        is_averaged = isinstance(self.action_space, spaces.Box | spaces.MultiBinary)
        kl_divisor = minibatch.actions.shape[1] if is_averaged else 1
        distribution = adapter.compute_distribution(minibatch.inputs, minibatch.actions)
        old_distribution = distribution.copy_detached()

        def compute_objective_and_kl(distribution: Distribution) -> tuple[th.Tensor, th.Tensor]:
            log_probs = adapter.compute_log_probs(distribution, minibatch.actions)
            loss, _ = update.compute_policy_loss(minibatch, log_probs, distribution)
            return -loss, distribution.compute_kl(old_distribution).mean() / kl_divisor

        objective, kl = compute_objective_and_kl(distribution)
        candidates = [parameter for parameter in adapter.get_parameter_groups().actor if parameter.requires_grad]
        parameters, direction, curvature = self._solve_natural_gradient(objective, kl, candidates)

        metrics: Metrics = {
            "train/policy_objective": objective.detach(),
            "train/kl_divergence_loss": 0.0,
            "train/is_line_search_success": 0.0,
        }
        if not 0 < curvature < math.inf:
            return parameters, metrics
        with th.no_grad():
            initial_weights = th.cat([parameter.flatten() for parameter in parameters])
            for attempt in range(self.line_search_max_iter):
                step_size = (2 * target_kl / curvature) ** 0.5 * self.line_search_shrinking_factor**attempt
                _assign_weights(parameters, initial_weights + step_size * direction)
                distribution = adapter.compute_distribution(minibatch.inputs, minibatch.actions)
                new_objective, new_kl = compute_objective_and_kl(distribution)
                if (new_kl < target_kl) & (new_objective > objective):
                    metrics["train/policy_objective"] = new_objective
                    metrics["train/kl_divergence_loss"] = new_kl
                    metrics["train/is_line_search_success"] = 1.0
                    break
            else:
                _assign_weights(parameters, initial_weights)
        return parameters, metrics

    def _solve_natural_gradient(
        self, objective: th.Tensor, kl: th.Tensor, candidates: list[nn.Parameter]
    ) -> tuple[list[nn.Parameter], th.Tensor, float]:
        """Return the candidates on which ``kl`` depends, their flat natural gradient, and the curvature along it."""
        kl_gradients = th.autograd.grad(kl, candidates, create_graph=True, allow_unused=True)
        gradient_pairs = zip(candidates, kl_gradients, strict=True)
        parameters = [parameter for parameter, gradient in gradient_pairs if gradient is not None]
        flat_kl_gradient = th.cat([gradient.flatten() for gradient in kl_gradients if gradient is not None])
        multiply_by_fisher = partial(self.hessian_vector_product, parameters, flat_kl_gradient)
        objective_gradient = flat_grad(objective, parameters, retain_graph=True)
        direction = conjugate_gradient_solver(multiply_by_fisher, objective_gradient, max_iter=self.cg_max_steps)
        return parameters, direction, direction.dot(multiply_by_fisher(direction)).item()

    def _fit_value_function(self, update: PolicyUpdate, actor_parameters: list[nn.Parameter]) -> Metrics:
        """As in TRPO, the value loss does not change a features extractor that the actor shares."""
        stepper = GradientStepper(self.policy.optimizer, [], frozen_parameters=actor_parameters)

        def train_on_minibatch(minibatch: Minibatch) -> StepResults:
            loss = F.mse_loss(update.adapter.predict_values(minibatch.inputs), minibatch.returns)
            stepper.take_step(loss)
            return {"loss": loss.detach()}

        run_epoch = update.create_epoch_function(train_on_minibatch, self.batch_size, self.n_critic_updates)
        losses = [results["loss"] for _ in range(self.n_critic_updates) for results in run_epoch()]
        return {"train/value_loss": th.stack(losses).mean()} if losses else {}


def _assign_weights(parameters: list[nn.Parameter], flat_weights: th.Tensor) -> None:
    sizes = [parameter.numel() for parameter in parameters]
    for parameter, weights in zip(parameters, flat_weights.split(sizes), strict=True):
        parameter.copy_(weights.view_as(parameter))
