"""The gradient's variance as log keys."""

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_cv.batches import PolicyInput, map_tensors, select_rows
from sb3_cv.diagnostics.estimators import compute_policy_gradient, create_frozen_adapter
from sb3_cv.diagnostics.report import compute_moments
from sb3_cv.estimators.surrogate import Correction
from sb3_cv.rollout.buffers import flatten_steps, read_policy_inputs
from sb3_cv.rollout.vector_env import find_reset_steps
from sb3_cv.validation import make_integer_constraint, validate_arguments

# The inputs, actions and advantages of a rollout.
type _Samples = tuple[PolicyInput, th.Tensor, th.Tensor]


class GradientNoiseCallback(BaseCallback):
    """Logs the variance of each update's gradient, for any on-policy model, without changing the training.

    It needs no environment steps: the rollout is split into blocks of consecutive steps, which approximate independent
    rollouts if they are much longer than 1 / (1 − γλ) steps. The keys are ``cv/gae_variance`` and ``cv/gae_snr`` and,
    with a critic, ``cv/gradient_variance``, ``cv/gradient_snr`` and ``cv/variance_reduction``. Variances are those of
    the whole rollout's gradient.

    :param n_blocks: The number of blocks.
    :param every: The number of rollouts between measurements.
    """

    model: OnPolicyAlgorithm

    def __init__(self, n_blocks: int = 8, every: int = 1) -> None:
        super().__init__()
        constraints = {"n_blocks": make_integer_constraint(2), "every": make_integer_constraint(1)}
        arguments = validate_arguments({"n_blocks": n_blocks, "every": every}, constraints)
        self.n_blocks = arguments["n_blocks"]
        self.every = arguments["every"]
        self.rollout_count = 0
        self.reset_masks: list[np.ndarray] = []  # [env] for each step of the current rollout
        self.pending_samples: _Samples | None = None

    def _init_callback(self) -> None:
        if not isinstance(self.model, OnPolicyAlgorithm):
            raise ValueError("GradientNoiseCallback needs an on-policy algorithm")
        self.adapter = create_frozen_adapter(self.model)

    def _on_step(self) -> bool:
        self.reset_masks[self.locals["n_steps"] :] = [find_reset_steps(self.locals["dones"], self.locals["infos"])]
        return True

    def _on_rollout_end(self) -> None:
        self.rollout_count += 1
        if self.rollout_count % self.every:
            return
        buffer = self.model.rollout_buffer
        self.adapter.policy.load_state_dict(self.model.policy.state_dict())
        inputs = map_tensors(
            self._upload_rows, read_policy_inputs(buffer, map_tensors(flatten_steps, buffer.observations))
        )
        actions = self._upload_column(buffer.actions).float()
        self.pending_samples = (inputs, actions, self._upload_column(buffer.advantages))

    def _on_rollout_start(self) -> None:
        """Measure the previous rollout, whose correction is known now that its update is complete."""
        samples = self.pending_samples
        self.pending_samples = None
        if samples is None or len(samples[1]) < self.n_blocks:
            return
        gae_variance = self._record_variance("gae", samples, None)
        if (correction := getattr(self.model, "last_correction", None)) is not None:
            gradient_variance = self._record_variance("gradient", samples, correction)
            if gae_variance > 0 and gradient_variance > 0:
                self.logger.record("cv/variance_reduction", gae_variance / gradient_variance)

    _on_training_end = _on_rollout_start

    def _upload_column(self, column: np.ndarray) -> th.Tensor:
        return self._upload_rows(flatten_steps(column))

    def _upload_rows(self, rows: np.ndarray | th.Tensor) -> th.Tensor:
        """Return the samples, without the steps that only reset a ``VectorEnv``."""
        is_sample = ~flatten_steps(np.array(self.reset_masks))
        return th.as_tensor(rows[is_sample], device=self.model.device)

    def _record_variance(self, name: str, samples: _Samples, correction: Correction | None) -> float:
        """Log and return the variance of the whole rollout's gradient."""
        inputs, actions, advantages = samples
        block_gradients = []
        for indices in th.arange(len(actions), device=self.model.device).tensor_split(self.n_blocks):
            gradient = compute_policy_gradient(
                self.adapter,
                select_rows(inputs, indices),
                actions[indices],
                advantages[indices],
                select_rows(correction, indices),
            )
            block_gradients.append(th.cat([part.flatten() for part in gradient.values()]))
        _, block_variance, squared_norm = compute_moments(th.stack(block_gradients).cpu().double().numpy())
        variance = block_variance / self.n_blocks
        if variance > 0:
            self.logger.record(f"cv/{name}_variance", variance)
            self.logger.record(f"cv/{name}_snr", squared_norm / variance)
        return variance
