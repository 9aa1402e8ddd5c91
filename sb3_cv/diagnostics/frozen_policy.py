"""A copy of a model's policy that collects independent rollouts, and whose value function can be refitted."""

import math
from dataclasses import replace
from typing import Any, cast

import torch as th
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv
from torch.nn import functional as F

from sb3_cv.algorithms.optimization import GradientStepper
from sb3_cv.algorithms.vanilla_pg import VanillaPG
from sb3_cv.batches import select_rows, split_rows
from sb3_cv.diagnostics.estimators import compute_policy_gradient, create_frozen_adapter
from sb3_cv.estimators.returns import compute_traced_residuals
from sb3_cv.rollout.buffers import MASKABLE_BUFFER_CLASSES, PLAIN_BUFFER_CLASSES, RECURRENT_BUFFER_CLASSES
from sb3_cv.rollout.builder import Rollout, build_rollout, matches_collection
from sb3_cv.rollout.extra_inputs import CriticInputs, has_action_masks
from sb3_cv.rollout.minibatches import upload_samples

VALUE_REFRESH_COUNT = 25  # how often the value function's targets are recomputed
VALUE_LEARNING_RATE = 3e-3
VALUE_BATCH_SIZE = 256
VALUE_LAMBDA = 0.95
_COLLECTION_SETTINGS = ("gamma", "gae_lambda", "use_sde", "sde_sample_freq", "device")


class FrozenPolicy:
    """The policy on which estimators are measured.

    :param model: The model to copy it from.
    :param env: The environment to collect from.
    :ivar critic_inputs: What the rollouts hold for the critics.
    """

    def __init__(self, model: OnPolicyAlgorithm, env: VecEnv) -> None:
        settings = {name: getattr(model, name) for name in _COLLECTION_SETTINGS}
        self.env = env
        self.adapter = create_frozen_adapter(model)
        self.collecting_model = VanillaPG(cast(Any, lambda *_, **__: self.adapter.policy), env, **settings)
        self.critic_inputs = CriticInputs()
        # sb3-contrib's RecurrentPPO ignores masks.
        trains_with_masks = isinstance(model, MaskablePPO) or getattr(model, "_use_masking", False)
        self.use_masking = trains_with_masks and has_action_masks(env)

    def collect_rollout(self, step_count: int) -> Rollout:
        """Return a rollout that starts with a reset.

        :param step_count: The minimum number of steps of all environments together.
        """
        model = self.collecting_model
        buffer = self._create_buffer(math.ceil(step_count / self.env.num_envs))
        _, callback = model._setup_learn(step_count)
        metadata = model._collector.collect_rollout(
            model, self.env, callback, buffer, buffer.buffer_size, self.critic_inputs, use_masking=self.use_masking
        )
        assert metadata is not None
        samples = metadata.drop_reset_steps(upload_samples(buffer))
        if not self.adapter.has_supported_distribution(samples.inputs, samples.actions):
            raise ValueError(f"{type(model.policy).__name__} has an unsupported action distribution")
        rollout = build_rollout(samples, metadata, self.adapter)
        if not matches_collection(rollout, samples, self.adapter):
            raise ValueError(f"{type(model.policy).__name__} samples from another distribution than it evaluates")
        return rollout

    def get_actor_shapes(self, rollout: Rollout) -> dict[str, tuple[int, ...]]:
        """Return the shape of each parameter on which the action distribution depends, by name.

        :param rollout: Any rollout.
        """
        rows = select_rows(rollout.transitions, slice(2))
        gradient = compute_policy_gradient(self.adapter, rows.inputs, rows.actions, rows.rewards, None)
        return {name: tuple(part.shape) for name, part in gradient.items()}

    def fit_value_function(self, rollout: Rollout, update_count: int) -> Rollout:
        """Fit the value function by TD(λ), and return the rollout with its values. A poor V would favor any critic.

        :param rollout: The data.
        :param update_count: The number of gradient steps.
        """
        actor_names = self.get_actor_shapes(rollout)
        parameters = [
            parameter
            for name, parameter in self.adapter.policy.named_parameters()
            if name not in actor_names and not name.startswith("lstm_")  # the stored recurrent states must stay valid
        ]
        optimizer = th.optim.Adam(parameters)
        stepper = GradientStepper(optimizer, [parameters])
        sample_indices = rollout.sample_indices
        for refresh_index in range(VALUE_REFRESH_COUNT):
            optimizer.param_groups[0]["lr"] = VALUE_LEARNING_RATE * (1 - refresh_index / VALUE_REFRESH_COUNT)
            targets = th.add(*self._compute_values_and_residuals(rollout, VALUE_LAMBDA))
            step_count = len(range(refresh_index, update_count, VALUE_REFRESH_COUNT))
            draws = th.randint(len(sample_indices), (step_count, VALUE_BATCH_SIZE))
            for indices in sample_indices[draws]:
                values = self.adapter.predict_values(select_rows(rollout.transitions.inputs, indices))
                stepper.take_step(F.mse_loss(values, targets[indices]))

        values, td_errors = map(rollout.select_samples, self._compute_values_and_residuals(rollout, 0.0))
        trajectories = rollout.trajectories
        next_values = trajectories.gamma * trajectories.continues * values.roll(-1)
        rewards = td_errors + values - next_values  # with the new bootstraps
        return replace(rollout, trajectories=replace(trajectories, values=values, rewards=rewards))

    def _create_buffer(self, step_count: int) -> RolloutBuffer:
        """Return a buffer of the policy's kind. For a recurrent policy, also give the collecting model a state."""
        model = self.collecting_model
        arguments: list[Any] = [step_count, model.observation_space, model.action_space]
        classes: Any = MASKABLE_BUFFER_CLASSES if self.adapter.supports_masks else PLAIN_BUFFER_CLASSES
        if (memory := self.adapter.create_empty_memory()) is not None:
            layer_count, hidden_size = memory.actor_states.shape[2:]
            states = th.zeros(2, layer_count, model.n_envs, hidden_size, device=model.device).unbind()
            vars(model)["_last_lstm_states"] = RNNStates(states, states)
            arguments.append((step_count, *states[0].shape))
            classes = RECURRENT_BUFFER_CLASSES
        settings = {name: getattr(model, name) for name in ("device", "gae_lambda", "gamma", "n_envs")}
        return classes[isinstance(model.observation_space, spaces.Dict)](*arguments, **settings)

    @th.no_grad()
    def _compute_values_and_residuals(self, rollout: Rollout, decay: float) -> tuple[th.Tensor, th.Tensor]:
        """Return V and its traced TD errors at all M rows, in normalized units."""
        transitions = rollout.transitions
        chunks = [select_rows(transitions.inputs.split_sequences(), rows) for rows in split_rows(transitions.inputs)]
        values = th.cat([self.adapter.predict_values(inputs) for inputs in chunks])
        scale = rollout.normalizer.reward_scale
        raw_values = scale * values
        gamma = rollout.trajectories.gamma
        return values, compute_traced_residuals(raw_values, raw_values, transitions, gamma=gamma, decay=decay) / scale
