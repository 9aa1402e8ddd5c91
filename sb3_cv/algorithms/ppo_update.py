"""PPO's epoch loop on the shared surrogate."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import torch as th
from torch.nn import functional as F

from sb3_cv.algorithms.base import ControlVariateAlgorithm
from sb3_cv.algorithms.defaults import PPO_BATCH_SIZE, compute_default_batch_size, resolve_n_steps
from sb3_cv.algorithms.policy_update import PolicyUpdate
from sb3_cv.batches import Metrics
from sb3_cv.estimators.distributions import Distribution
from sb3_cv.rollout.minibatches import Minibatch
from sb3_cv.torch_support.cuda_graphs import StepResults
from sb3_cv.validation import (
    NONE,
    NUMBER,
    POSITIVE,
    SCHEDULE,
    Constraint,
    make_choice_constraint,
    make_integer_constraint,
)

TrustRegion = Literal["clip", "kl_penalty"]

ROLLOUT_SIZE = 1024  # by default, of all environments together
DEFAULT_PENALTY_TARGET_KL = 0.01
KL_WEIGHT_FACTOR = 1.5
# The bounds let the weight recover after many adaptations in one direction.
MIN_KL_WEIGHT = 1e-4
MAX_KL_WEIGHT = 1e4


class PPOAlgorithm(ControlVariateAlgorithm):
    """The policy update of PPO, with clipping or with the adaptive KL penalty of Liu et al. (2018).

    :ivar kl_weight: The coefficient of that penalty. The name is a stored key.
    """

    argument_constraints: ClassVar[dict[str, Constraint]] = ControlVariateAlgorithm.argument_constraints | {
        "batch_size": make_integer_constraint(1),
        "n_epochs": make_integer_constraint(1),
        "clip_range": SCHEDULE,
        "clip_range_vf": SCHEDULE | NONE,
        "ent_coef": NUMBER,
        "max_grad_norm": POSITIVE | make_choice_constraint(math.inf),
        "target_kl": POSITIVE | NONE,
        "trust_region": make_choice_constraint("clip", "kl_penalty"),
    }

    batch_size: Any  # an integer, or ``None`` for the whole rollout where the parent allows that
    n_epochs: int
    clip_range: float | Callable[[float], float]
    clip_range_vf: float | Callable[[float], float] | None
    target_kl: float | None
    trust_region: TrustRegion
    kl_weight = 1.0

    def _resolve_rollout_sizes(
        self, env: Any, n_steps: int | None, batch_size: Any, n_epochs: int, min_steps: int = 32
    ) -> tuple[int, Any]:
        """Return ``n_steps`` and ``batch_size``, of which ``None`` and ``...`` respectively stand for the defaults."""
        n_steps = resolve_n_steps(n_steps, env, rollout_size=ROLLOUT_SIZE, minimum=min_steps, batch_size=batch_size)
        self.has_default_batch_size = batch_size is ...
        if self.has_default_batch_size:
            batch_size = compute_default_batch_size(n_steps, env, n_epochs)
        return n_steps, batch_size

    def _count_parent_passes(self) -> tuple[float, float]:
        batch_size = PPO_BATCH_SIZE if self.has_default_batch_size else self.batch_size
        return self.n_epochs, self.n_epochs / min(batch_size or math.inf, self.n_envs * self.n_steps)

    def _needs_distribution(self) -> bool:
        return self.trust_region == "kl_penalty"

    def _update_policy(self, update: PolicyUpdate) -> Metrics:
        clip_range = self._resolve_schedule(self.clip_range)
        clip_range_vf = None if self.clip_range_vf is None else self._resolve_schedule(self.clip_range_vf)
        penalty_reference = None
        if self.trust_region == "kl_penalty":
            if not update.has_supported_distribution:
                raise ValueError("trust_region='kl_penalty' needs one of SB3's action distributions")
            penalty_reference = update.compute_current_distribution()
        stepper = update.create_gradient_stepper(self.max_grad_norm)
        history: dict[str, list[th.Tensor]] = defaultdict(list)
        has_stopped_early = False

        def train_on_minibatch(minibatch: Minibatch) -> StepResults:
            nonlocal has_stopped_early
            loss, results = self._compute_loss(update, minibatch, clip_range, clip_range_vf, penalty_reference)
            has_stopped_early = penalty_reference is None and self._exceeds_target_kl(results["log_ratios"], epoch)
            if not has_stopped_early:
                stepper.take_step(loss)
            return results

        run_epoch = update.create_epoch_function(
            train_on_minibatch, self.batch_size, self.n_epochs, is_recordable=self.target_kl is None
        )
        for epoch in range(self.n_epochs):  # noqa: B007
            epoch_start = len(history["log_ratios"])
            for results in run_epoch():
                for name, value in results.items():
                    history[name].append(value)
                if has_stopped_early:
                    break
            self._n_updates += 1
            if has_stopped_early:
                break

        def is_clipped(log_ratios: th.Tensor) -> th.Tensor:
            return (log_ratios.expm1().abs() > clip_range).float()

        metrics: Metrics = {
            "train/entropy_loss": -_average_minibatches(history["entropy"]),
            "train/policy_gradient_loss": -_average_minibatches(history["score_objectives"]),
            "train/value_loss": _average_minibatches(history["value_loss"]),
            "train/approx_kl": _average_minibatches(history["log_ratios"][epoch_start:], _estimate_kl),
            "train/clip_fraction": _average_minibatches(history["log_ratios"], is_clipped),
            "train/loss": history["loss"][-1],
            "train/clip_range": clip_range,
        }
        if clip_range_vf is not None:
            metrics["train/clip_range_vf"] = clip_range_vf
        if penalty_reference is not None:
            self._adapt_kl_weight(penalty_reference.compute_kl(update.compute_current_distribution()).mean().item())
            metrics["cv/kl_weight"] = self.kl_weight
        return metrics

    def _compute_loss(
        self,
        update: PolicyUpdate,
        minibatch: Minibatch,
        clip_range: float,
        clip_range_vf: float | None,
        penalty_reference: Distribution | None,
    ) -> tuple[th.Tensor, StepResults]:
        """Return the loss of one minibatch, and the tensors from which the log values are computed."""
        output = update.adapter.evaluate_actions(minibatch.inputs, minibatch.actions)
        if penalty_reference is None:
            loss, terms = update.compute_policy_loss(minibatch, output.log_probs, output.distribution, clip_range)
        else:
            is_one_step = update.config["trace_lambda"] is None
            actions = update.adapter.encode_actions(minibatch.actions) if is_one_step else None
            loss, terms = update.compute_policy_loss(
                minibatch, output.log_probs, output.distribution, reweighting_actions=actions
            )
            if minibatch.sample_indices is None:
                raise ValueError("trust_region='kl_penalty' needs a buffer whose get calls _get_samples once a batch")
            kl = penalty_reference[minibatch.sample_indices].compute_kl(output.distribution)
            loss = loss + self.kl_weight * kl.mean()
        if self.ent_coef:
            loss = loss - self.ent_coef * output.entropy.mean()
        values = output.values
        if clip_range_vf is not None:
            values = minibatch.old_values + (values - minibatch.old_values).clamp(-clip_range_vf, clip_range_vf)
        value_loss = F.mse_loss(values, minibatch.returns)
        loss = loss.add(value_loss, alpha=self.vf_coef)
        results = {
            "score_objectives": terms.score_objectives,
            "log_ratios": terms.log_ratios,
            "entropy": output.entropy.detach(),
            "value_loss": value_loss.detach(),
            "loss": loss.detach(),
        }
        return loss, results

    def _exceeds_target_kl(self, log_ratios: th.Tensor, epoch: int) -> bool:
        if self.target_kl is None:
            return False
        approx_kl = _estimate_kl(log_ratios).mean().item()
        is_exceeded = approx_kl > 1.5 * self.target_kl
        if is_exceeded and self.verbose >= 1:
            print(f"Early stopping at step {epoch} due to reaching max kl: {approx_kl:.2f}")
        return is_exceeded

    def _adapt_kl_weight(self, kl: float) -> None:
        target_kl = self.target_kl or DEFAULT_PENALTY_TARGET_KL
        if kl > 2 * target_kl:
            self.kl_weight = min(self.kl_weight * KL_WEIGHT_FACTOR, MAX_KL_WEIGHT)
        elif kl < target_kl / 2:
            self.kl_weight = max(self.kl_weight / KL_WEIGHT_FACTOR, MIN_KL_WEIGHT)


def _estimate_kl(log_ratios: th.Tensor) -> th.Tensor:
    return log_ratios.expm1() - log_ratios


def _average_minibatches(
    minibatch_values: list[th.Tensor], transform: Callable[[th.Tensor], th.Tensor] = th.detach
) -> th.Tensor:
    """Return the mean of an elementwise transform, in which each minibatch has the same weight, as in SB3's logs."""
    groups = defaultdict(list)
    for values in minibatch_values:
        groups[values.shape].append(values)
    sums = [transform(th.stack(group)).mean() * len(group) for group in groups.values()]
    return th.stack(sums).sum() / len(minibatch_values)
