"""The ``Rollout``: the form in which the critic reads a collected rollout."""

from dataclasses import dataclass, replace

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_cv.batches import Observations, PolicyInput, Trajectories, Transitions, map_tensors, select_rows
from sb3_cv.estimators.distributions import Distribution
from sb3_cv.estimators.returns import compute_gae
from sb3_cv.policies.adapters import PolicyAdapter
from sb3_cv.rollout.buffers import flatten_steps, read_column
from sb3_cv.rollout.minibatches import Minibatch
from sb3_cv.rollout.normalization import NormalizationHistory, Normalizer

# Of the mean absolute difference from the log-probabilities at collection. It permits a slow annealing by a callback.
COLLECTION_LOG_PROB_TOLERANCE = 0.05


@dataclass(frozen=True, slots=True, kw_only=True)
class Truncation:
    """An episode that reached a time limit.

    :param step_index: The step within the rollout.
    :param env_index: The environment.
    :param observation: The final state as a batch of one, or ``None`` if the environment did not report it.
    :param bootstrap: γ V(final state), which SB3 adds to the reward.
    """

    step_index: int
    env_index: int
    observation: Observations | None = None
    bootstrap: float = 0.0


@dataclass(frozen=True, slots=True, kw_only=True)
class CollectionMetadata:
    """What the collector knows about a rollout beyond the contents of the buffer.

    :param buffer: The model's rollout buffer if it is a stock one, else a stock buffer that was filled alongside.
    :param model_buffer: The buffer that the collector was asked to fill.
    :param actions: [step, env, action_dim], a copy, which shows whether the user has refilled the buffer.
    :param rewards: [step, env], including the bootstraps, before ``on_rollout_end``.
    :param advantages: [N], GAE of those rewards.
    :param normalization: The statistics at each step.
    :param truncations: The episodes that reached a time limit.
    :param is_first_observation_stale: Whether the environments may have been stepped after the first observation.
    :param critic_inputs: What only the critic reads, for each row of the flattened buffer.
    :param final_inputs: The states that follow ``final_steps``, on the CPU.
    :param final_steps: The step and the environment before each state that needs a row of its own.
    :param last_values: [env], the value function after the last step.
    :param dones: [step, env].
    :param episode_steps: [step, env], the index of each step within its episode.
    :param loss_mask: [step, env], false for steps beyond an environment's quota of complete episodes.
    :param is_reset_step: [step, env], true for steps that only reset a ``VectorEnv``. They are not samples.
    """

    buffer: RolloutBuffer
    model_buffer: RolloutBuffer
    actions: np.ndarray
    rewards: np.ndarray
    advantages: np.ndarray
    normalization: NormalizationHistory
    truncations: list[Truncation]
    is_first_observation_stale: bool
    critic_inputs: PolicyInput
    final_inputs: PolicyInput
    final_steps: tuple[np.ndarray, np.ndarray]
    last_values: np.ndarray
    dones: np.ndarray
    episode_steps: np.ndarray
    loss_mask: np.ndarray
    is_reset_step: np.ndarray

    def find_sample_rows(self) -> np.ndarray:
        """Return the row of each sample in the flattened buffer, [N]."""
        return np.flatnonzero(~flatten_steps(self.is_reset_step))

    def drop_reset_steps(self, rows: Minibatch) -> Minibatch:
        """Return the N samples, numbered consecutively.

        :param rows: All rows of the buffer.
        """
        if not self.is_reset_step.any():
            return rows
        samples = select_rows(rows, th.as_tensor(self.find_sample_rows(), device=rows.actions.device))
        return replace(samples, sample_indices=th.arange(len(samples), device=rows.actions.device))

    def describes_buffer(self, buffer: RolloutBuffer) -> bool:
        """Return whether a buffer still holds the collected rollout.

        :param buffer: The buffer that the model trains on.
        """
        if buffer is not self.model_buffer:
            return False
        return np.array_equal(read_column(self.buffer, "actions"), flatten_steps(self.actions).ravel())

    def has_edited_advantages(self) -> bool:
        """Return whether the model's buffer may have other advantages than GAE of the collected rewards."""
        is_custom = self.buffer is not self.model_buffer
        return is_custom or not np.array_equal(read_column(self.buffer, "advantages"), self.advantages)

    def get_training_rewards(self) -> np.ndarray:
        """Return the rewards, [step, env], with the user's edits if these have reached the advantages."""
        rewards = getattr(self.model_buffer, "rewards", None)
        if self.has_edited_advantages() and isinstance(rewards, np.ndarray) and rewards.shape == self.rewards.shape:
            return rewards.astype(np.float32)
        return self.rewards.copy()


@dataclass(frozen=True, slots=True, kw_only=True)
class Rollout:
    """A rollout on the model's device. It has N samples, and M rows including the final states.

    :param transitions: M rows, with the observations as the policy got them and clipped raw rewards.
    :param raw_transitions: The same rows before normalization and clipping, for the replay buffer.
    :param encoded_actions: [M, A].
    :param old_distribution: The policy that collected the rollout, at the M rows.
    :param policy_features: [M, F], the output of its features extractor, if that was requested.
    :param sample_indices: [N], the row of each sample.
    :param trajectories: The on-policy signals of the N samples.
    :param normalizer: The statistics of ``VecNormalize`` at the end of the rollout.
    """

    transitions: Transitions
    raw_transitions: Transitions
    encoded_actions: th.Tensor
    old_distribution: Distribution
    policy_features: th.Tensor | None
    sample_indices: th.Tensor
    trajectories: Trajectories
    normalizer: Normalizer

    def select_samples[Batch](self, batch: Batch) -> Batch:
        """Return the N rows that are samples.

        :param batch: A batch of M rows.
        """
        return select_rows(batch, self.sample_indices)


def find_final_states(
    buffer: RolloutBuffer, last_observations: Observations, last_dones: np.ndarray, truncations: list[Truncation]
) -> tuple[Observations, tuple[np.ndarray, np.ndarray]]:
    """Return the observations that follow a step and are not in the buffer, and each one's step and environment.

    :param buffer: The full stock buffer, before it is flattened.
    :param last_observations: [env, ...], after the last step.
    :param last_dones: [env], of that step.
    :param truncations: The episodes that reached a time limit.
    """
    unfinished_envs = np.flatnonzero(~last_dones)
    truncations = [truncation for truncation in truncations if truncation.observation is not None]
    step_indices = [buffer.buffer_size - 1] * len(unfinished_envs) + [each.step_index for each in truncations]
    env_indices = unfinished_envs.tolist() + [each.env_index for each in truncations]

    def concatenate_rows(template: np.ndarray, *batches: np.ndarray) -> np.ndarray:
        rows = np.concatenate([batch.reshape(len(batch), *template.shape[2:]) for batch in batches])
        return rows.astype(np.float32 if template.dtype.kind == "f" else template.dtype)

    observations = map_tensors(
        concatenate_rows,
        buffer.observations,
        select_rows(last_observations, unfinished_envs),
        *[truncation.observation for truncation in truncations],
    )
    return observations, (np.array(step_indices, int), np.array(env_indices, int))


def compute_buffer_gae(
    buffer: RolloutBuffer, rewards: np.ndarray, dones: np.ndarray, last_values: np.ndarray
) -> tuple[th.Tensor, th.Tensor, th.Tensor, th.Tensor]:
    """Return the ``rewards``, ``values``, ``continues`` and ``advantages`` of ``Trajectories`` on the CPU.

    :param buffer: A full stock buffer, which supplies the values, γ and λ.
    :param rewards: [step, env], including the bootstraps at truncations.
    :param dones: [step, env].
    :param last_values: [env], the value function after the last step.
    """
    rewards = rewards.copy()
    rewards[-1] += buffer.gamma * last_values * ~dones[-1]
    continues = ~dones
    continues[-1] = False
    sample_rewards = th.from_numpy(flatten_steps(rewards))
    sample_continues = th.from_numpy(flatten_steps(continues))
    values = th.from_numpy(read_column(buffer, "values"))
    advantages = compute_gae(sample_rewards, values, sample_continues, gamma=buffer.gamma, gae_lambda=buffer.gae_lambda)
    return sample_rewards, values, sample_continues, advantages


def build_trajectories(metadata: CollectionMetadata, device: th.device | str) -> Trajectories:
    """Return the on-policy signals of the rewards that the model trains on.

    :param metadata: The collector's result.
    :param device: The device of the result.
    """
    rewards, values, continues, advantages = compute_buffer_gae(
        metadata.buffer, metadata.get_training_rewards(), metadata.dones, metadata.last_values
    )
    trajectories = Trajectories(
        rewards=rewards,
        values=values,
        advantages=advantages,
        continues=continues,
        episode_steps=th.from_numpy(flatten_steps(metadata.episode_steps)),
        loss_mask=th.from_numpy(flatten_steps(metadata.loss_mask)),
        gamma=float(metadata.buffer.gamma),
    )
    trajectories = select_rows(trajectories, th.from_numpy(metadata.find_sample_rows()))
    return map_tensors(lambda column: column.to(device), trajectories)


def build_rollout(
    samples: Minibatch, metadata: CollectionMetadata, adapter: PolicyAdapter, keeps_features: bool = False
) -> Rollout:
    """Return the rollout, with a row inserted for each final state that a bootstrap needs.

    :param samples: All samples of ``metadata.buffer``, on the device, without reset steps.
    :param metadata: The collector's result.
    :param adapter: The policy that collected the samples, with a supported distribution.
    :param keeps_features: Whether to fill ``policy_features``.
    """
    device = samples.actions.device
    step_count = len(metadata.dones)
    sample_rows = _build_sample_rows(samples, metadata)
    final_rows, preceding_samples = _build_final_rows(sample_rows, metadata)

    # A stable sort places each final row directly after the sample that precedes it.
    source_samples = np.concatenate([metadata.find_sample_rows(), preceding_samples])
    order = np.argsort(source_samples, kind="stable")
    is_final = order >= len(samples)
    env_indices, step_indices = np.divmod(source_samples[order], step_count)
    ends_episode = is_final & metadata.dones[step_indices, env_indices]
    rows = map_tensors(lambda first, second: th.cat([first, second]), sample_rows, final_rows)
    rows = select_rows(rows, th.as_tensor(order, device=device))

    encoded_actions = adapter.encode_actions(rows.actions)
    old_distribution, policy_features = adapter.compute_detached_outputs(
        rows.inputs.split_sequences(), rows.actions, keeps_features
    )
    rows = replace(rows, log_probs=old_distribution.compute_log_probs(encoded_actions))
    normalizer = metadata.normalization.create_normalizer(rows.inputs.observations)
    raw_observations = metadata.normalization.denormalize_observations(
        rows.inputs.observations, step_indices + is_final, env_indices, ends_episode
    )
    return Rollout(
        transitions=replace(rows, rewards=normalizer.clip_rewards(rows.rewards)),
        raw_transitions=replace(rows, inputs=replace(rows.inputs, observations=raw_observations)),
        encoded_actions=encoded_actions,
        old_distribution=old_distribution,
        policy_features=policy_features,
        sample_indices=th.as_tensor(np.flatnonzero(~is_final), device=device),
        trajectories=build_trajectories(metadata, device),
        normalizer=normalizer,
    )


def matches_collection(rollout: Rollout, samples: Minibatch, adapter: PolicyAdapter) -> bool:
    """Return whether the policy still gives the actions the log-probabilities that they had when they were sampled.

    It does not if a callback has edited the policy or the actions, or if ``forward`` samples from another distribution.

    :param rollout: The rollout, with the policy's current distribution.
    :param samples: Its samples.
    :param adapter: The policy.
    """
    log_probs = adapter.compute_log_probs(rollout.select_samples(rollout.old_distribution), samples.actions)
    return bool((log_probs - samples.old_log_probs).abs().mean() <= COLLECTION_LOG_PROB_TOLERANCE)


def _build_sample_rows(samples: Minibatch, metadata: CollectionMetadata) -> Transitions:
    rewards = metadata.get_training_rewards()
    terminated = metadata.dones.copy()
    is_transition = np.ones_like(terminated)
    is_transition[0] = not metadata.is_first_observation_stale
    for truncation in metadata.truncations:
        step_env_index = (truncation.step_index, truncation.env_index)
        rewards[step_env_index] -= truncation.bootstrap
        terminated[step_env_index] = False
        is_transition[step_env_index] &= truncation.observation is not None
    raw_rewards, reward_offsets = metadata.normalization.split_rewards(rewards)
    buffer_rows = metadata.find_sample_rows()

    def upload_column(column: np.ndarray, dtype: type) -> th.Tensor:
        return th.as_tensor(flatten_steps(column)[buffer_rows].astype(dtype), device=samples.actions.device)

    critic_inputs = map_tensors(
        lambda column: th.as_tensor(column[buffer_rows], device=samples.actions.device), metadata.critic_inputs
    )
    inputs = replace(samples.inputs, privileged_state=critic_inputs.privileged_state, history=critic_inputs.history)
    return Transitions(
        inputs=map_tensors(lambda part: part.float() if part.is_floating_point() else part, inputs),
        actions=samples.actions,
        log_probs=samples.old_log_probs,
        rewards=upload_column(raw_rewards, np.float32),
        reward_offsets=upload_column(reward_offsets, np.float32),
        is_transition=upload_column(is_transition, bool),
        terminated=upload_column(terminated, bool),
    )


def _build_final_rows(sample_rows: Transitions, metadata: CollectionMetadata) -> tuple[Transitions, np.ndarray]:
    """Return a row for each final state, and the buffer row of the sample that precedes each."""
    step_indices, env_indices = metadata.final_steps
    inputs = map_tensors(
        lambda template, rows: th.as_tensor(rows).to(template), sample_rows.inputs, metadata.final_inputs
    )
    zero_rows = map_tensors(lambda column: column.new_zeros(len(env_indices), *column.shape[1:]), sample_rows)
    return replace(zero_rows, inputs=inputs), env_indices * len(metadata.dones) + step_indices
