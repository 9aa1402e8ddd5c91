"""What an algorithm's policy update receives: minibatches, and the loss on them."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch as th
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_cv.algorithms.optimization import GradientStepper
from sb3_cv.algorithms.stabilizers import ActionStabilizers, compute_log_barrier
from sb3_cv.batches import select_rows
from sb3_cv.config import Config
from sb3_cv.estimators.distributions import Distribution
from sb3_cv.estimators.surrogate import SurrogateTerms, compute_signal_variance, compute_surrogate
from sb3_cv.policies.adapters import PolicyAdapter
from sb3_cv.policies.stock import is_recordable_policy
from sb3_cv.rollout.builder import CollectionMetadata
from sb3_cv.rollout.minibatches import Minibatch, draw_minibatch_indices, iterate_custom_buffer
from sb3_cv.torch_support.cuda_graphs import MIN_STEP_COUNT, GraphRecorder, StepResults

KL_STRIDE = 7  # prime to the usual values of ``n_steps``


@dataclass(frozen=True, slots=True, kw_only=True)
class PolicyUpdate:
    """The inputs of one policy update. None of them calls the critic.

    :param adapter: The policy.
    :param config: The iteration's options.
    :param samples: All samples with their correction, or ``None`` if only a custom buffer holds them.
    :param custom_buffer: The model's rollout buffer, unless it is a stock one.
    :param metadata: The collector's result, or ``None`` if the user filled the buffer.
    :param has_supported_distribution: Whether the policy's action distribution was needed, and can be read.
    :param normalize_advantage: The parent's argument.
    :param signal_variance: The variance that normalizes the advantages, or ``None`` for each minibatch's own.
    :param stabilizers: The stabilizers of Box actions, if they apply.
    :param fixed_log_std: [A], the log σ after the update, or ``None`` if it is learned.
    :param report_fallback: Receives the reason why a minibatch gets no control variate.
    :param graph_recorder: The model's recorder of CUDA graphs.
    """

    adapter: PolicyAdapter
    config: Config
    samples: Minibatch | None
    custom_buffer: RolloutBuffer | None
    metadata: CollectionMetadata | None
    has_supported_distribution: bool
    normalize_advantage: bool
    signal_variance: float | None
    stabilizers: ActionStabilizers | None
    fixed_log_std: th.Tensor | None
    report_fallback: Callable[[str], None]
    graph_recorder: GraphRecorder

    def iterate_minibatches(self, batch_size: int | None) -> Iterator[Minibatch]:
        """Return the minibatches of one epoch, as the model's buffer would draw them.

        :param batch_size: The rows per minibatch, or ``None`` for all.
        """
        if self.custom_buffer is None:
            assert self.samples is not None
            return map(partial(select_rows, self.samples), self._draw_indices(batch_size))
        sample_rows = self.metadata.find_sample_rows() if self.metadata and self._has_reset_steps() else None
        return iterate_custom_buffer(self.custom_buffer, batch_size, self.samples, self.report_fallback, sample_rows)

    def create_epoch_function(
        self,
        step: Callable[[Minibatch], StepResults],
        batch_size: int | None,
        epoch_count: int,
        is_recordable: bool = True,
    ) -> Callable[[], Iterator[StepResults]]:
        """Return a function that applies ``step`` to one epoch's minibatches, as a CUDA graph where that is exact.

        :param step: A gradient step with the policy's optimizer, which returns detached tensors.
        :param batch_size: The rows per minibatch, or ``None`` for all.
        :param epoch_count: How often the result will be called.
        :param is_recordable: False if ``step`` reads from the device or has an effect on the host.
        """
        samples = self.samples
        if (
            not (is_recordable and self.config["use_cuda_graphs"])
            or samples is None
            or not samples.actions.is_cuda
            or self.custom_buffer is not None
            or epoch_count * (len(samples) // (batch_size or len(samples))) < MIN_STEP_COUNT
            or not is_recordable_policy(self.adapter.policy)
        ):
            return lambda: map(step, self.iterate_minibatches(batch_size))
        run_step = self.graph_recorder.accelerate_step(lambda indices: step(select_rows(samples, indices)))
        return lambda: map(run_step, self._draw_indices(batch_size))

    def compute_policy_loss(
        self,
        minibatch: Minibatch,
        log_probs: th.Tensor,
        distribution: Distribution | None,
        clip_range: float | None = None,
        reweighting_actions: th.Tensor | None = None,
    ) -> tuple[th.Tensor, SurrogateTerms]:
        """Return the negative surrogate plus the stabilizers' penalty, and the surrogate's terms.

        :param minibatch: N samples.
        :param log_probs: [N], of their actions under the current policy.
        :param distribution: The current policy at their states.
        :param clip_range: As for ``compute_surrogate``.
        :param reweighting_actions: As for ``compute_surrogate``.
        """
        scale = self._compute_advantage_scale(minibatch)
        terms = compute_surrogate(
            log_probs - minibatch.old_log_probs,
            distribution,
            minibatch.advantages,
            minibatch.correction,
            scale=scale,
            clip_range=clip_range,
            reweighting_actions=reweighting_actions,
        )
        penalty = None
        if self.stabilizers is not None and self.has_supported_distribution:
            penalty = self.stabilizers.compute_bound_penalty(distribution)
        elif self.config["stabilize"] and minibatch.correction is not None:
            penalty = compute_log_barrier(distribution, self.config["log_barrier"] * minibatch.correction.critic_weight)
            if penalty is not None and scale is None:  # the objective is then in the units of the rewards
                variance = (
                    compute_signal_variance(minibatch.advantages, minibatch.correction) if len(minibatch) > 1 else 0
                )
                penalty = penalty * variance**0.5
        if penalty is None:
            return -terms.objective, terms
        return penalty - terms.objective, terms

    def constrain_std(self) -> AbstractContextManager[None]:
        """Return a context that applies the stabilizers' constraints on σ after the enclosed update."""
        if self.stabilizers is None:
            return nullcontext()
        if self.fixed_log_std is not None:
            return self.stabilizers.override_std(self.fixed_log_std)
        samples = self.samples if self.has_supported_distribution else None
        return self.stabilizers.constrain_std(samples, self.signal_variance)

    def compute_current_distribution(self) -> Distribution:
        """Return the current policy at all samples, without gradients."""
        assert self.samples is not None
        return self.adapter.compute_detached_distribution(self.samples.inputs, self.samples.actions)

    def measure_kl(self, old_distribution: Distribution) -> th.Tensor:
        """Return the mean of KL(old ‖ current) at every ``KL_STRIDE``-th sample, which spares most of a forward pass.

        :param old_distribution: The policy at all samples.
        """
        assert self.samples is not None
        rows = slice(None, None, KL_STRIDE)
        inputs = select_rows(self.samples.inputs, rows)
        distribution = self.adapter.compute_detached_distribution(inputs, self.samples.actions[rows])
        return old_distribution[rows].compute_kl(distribution).mean()

    def create_gradient_stepper(self, max_grad_norm: float) -> GradientStepper:
        """Return the stepper of all the policy's parameters.

        With the stabilizers, the actor's gradient is clipped separately from the value function's. Under raw rewards
        the latter is thousands of times larger, and joint clipping would shrink the former below Adam's epsilon.

        :param max_grad_norm: The parent's argument.
        """
        policy = self.adapter.policy
        if not self.config["stabilize"]:
            return GradientStepper(policy.optimizer, [list(policy.parameters())], max_grad_norm)
        groups = self.adapter.get_parameter_groups()
        return GradientStepper(policy.optimizer, [groups.actor, groups.value], max_grad_norm)

    def _has_reset_steps(self) -> bool:
        return self.metadata is not None and bool(self.metadata.is_reset_step.any())

    def _draw_indices(self, batch_size: int | None) -> tuple[th.Tensor, ...]:
        assert self.samples is not None
        if self._has_reset_steps() and batch_size is not None:  # avoid a last minibatch of a few rows
            batch_size = math.ceil(len(self.samples) / math.ceil(len(self.samples) / batch_size))
        return draw_minibatch_indices(self.samples, batch_size)

    def _compute_advantage_scale(self, minibatch: Minibatch) -> th.Tensor | float | None:
        if not self.normalize_advantage or len(minibatch) < 2:
            return None
        if self.signal_variance is not None:
            return self.signal_variance**0.5 + 1e-8
        return compute_signal_variance(minibatch.advantages, minibatch.correction).sqrt() + 1e-8
