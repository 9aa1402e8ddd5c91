"""sb3-contrib's recurrent policies. Padding stays inside their adapter, so that no other code needs a loss mask."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch as th
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from torch import nn

from sb3_cv.batches import Memory, Observations, PolicyInput, map_tensors
from sb3_cv.estimators.distributions import Distribution
from sb3_cv.policies.adapters import ParameterGroups, PolicyAdapter, PolicyOutput
from sb3_cv.policies.masks import apply_action_masks
from sb3_cv.policies.numpy_sampler import ActionSample
from sb3_cv.policies.stock import is_stock_recurrent_policy


def convert_lstm_states(lstm_states: RNNStates, episode_starts: np.ndarray) -> Memory:
    """Return sb3-contrib's states of N environments with the environment as the first axis.

    :param lstm_states: Tensors of shape [layer, N, H].
    :param episode_starts: [N].
    """
    actor_states, value_states = (th.stack(pair).permute(2, 0, 1, 3) for pair in lstm_states)
    starts = th.as_tensor(episode_starts, dtype=th.bool, device=actor_states.device)
    return Memory(actor_states=actor_states, value_states=value_states, episode_starts=starts)


class PaddedSequences(NamedTuple):
    """N rows as S sequences of length L, in the layout that a recurrent policy takes.

    :ivar positions: [N], the index of each row among the S · L padded ones.
    :ivar lstm_states: At the start of each sequence, [layer, S, H].
    :ivar episode_starts: [S · L].
    """

    positions: th.Tensor
    lstm_states: RNNStates
    episode_starts: th.Tensor

    def pad_rows(self, batch: Observations, value: float = 0) -> Any:
        """Return S · L rows.

        :param batch: N rows, as for ``map_tensors``.
        :param value: The entries of the other rows.
        """
        row_count = len(self.positions)
        source_rows = self.positions.new_full((len(self.episode_starts),), row_count)
        source_rows[self.positions] = th.arange(row_count, device=source_rows.device)

        def pad_column(column: th.Tensor) -> th.Tensor:
            padded = th.cat([column, column.new_full((1, *column.shape[1:]), value)])
            return padded.index_select(0, source_rows)  # ``index_copy`` lacks some unsigned dtypes

        return map_tensors(pad_column, batch)


def build_sequences(memory: Memory, resets_states: bool) -> PaddedSequences:
    """Return the layout of the rows, in which a sequence ends with each episode and each gap in ``step_ids``.

    :param memory: N rows.
    :param resets_states: Whether to zero the states at the episodes' starts here, and not in the policy. A stock policy
        then runs its LSTM once, and not once per time step.
    """
    row_indices = th.arange(len(memory.episode_starts), device=memory.episode_starts.device)
    is_first = th.ones_like(memory.episode_starts)
    if memory.step_ids is not None:
        is_first[1:] = memory.episode_starts[1:] | (memory.step_ids.diff() != 1)
    first_rows = row_indices[is_first]
    sequence_indices = is_first.cumsum(0) - 1
    time_indices = row_indices - first_rows[sequence_indices]
    length = int(time_indices.max()) + 1
    starts = memory.episode_starts[first_rows].float()  # [S]
    padded_starts = starts.new_zeros(len(starts), length)
    if not resets_states:
        padded_starts[:, 0] = starts

    def select_initial_states(states: th.Tensor | None) -> tuple[th.Tensor, ...]:
        if states is None:  # only the actor's output is used
            states = memory.actor_states
        initial_states = states[first_rows]  # [S, 2, layer, H]
        if resets_states:
            initial_states = initial_states * (1 - starts)[:, None, None, None]
        return initial_states.permute(1, 2, 0, 3).contiguous().unbind()

    lstm_states = RNNStates(select_initial_states(memory.actor_states), select_initial_states(memory.value_states))
    return PaddedSequences(sequence_indices * length + time_indices, lstm_states, padded_starts.flatten())


class RecurrentAdapter(PolicyAdapter):
    """A ``RecurrentActorCriticPolicy``. Its action masks are applied to the output of ``action_net``.

    :param policy: The policy.
    """

    def __init__(self, policy: Any) -> None:
        super().__init__(policy)
        self.is_stock = is_stock_recurrent_policy(policy)
        self.supports_masks = bool(self._category_counts)

    def evaluate_actions(self, inputs: PolicyInput, actions: th.Tensor) -> PolicyOutput:
        policy: Any = self.policy
        sequences = self._build_sequences(inputs)
        padded_actions = self._format_actions(sequences.pad_rows(actions))
        with apply_action_masks(policy, sequences.pad_rows(inputs.action_masks, True)):
            values, log_probs, entropy = policy.evaluate_actions(
                sequences.pad_rows(inputs.observations), padded_actions, sequences.lstm_states, sequences.episode_starts
            )
        distribution = self._convert_distribution(policy.action_dist, len(padded_actions))
        rows = sequences.positions
        return PolicyOutput(
            values=values.flatten()[rows],
            log_probs=log_probs[rows],
            entropy=(-log_probs if entropy is None else entropy)[rows],
            distribution=None if distribution is None else distribution[rows],
        )

    def compute_distribution(self, inputs: PolicyInput, actions: th.Tensor) -> Distribution:
        if self.is_stock:
            return self._reuse_features(inputs, actions, self._extract_actor_features(inputs))
        return super().compute_distribution(inputs, actions)

    def predict_values(self, inputs: PolicyInput) -> th.Tensor:
        policy: Any = self.policy
        sequences = self._build_sequences(inputs)
        observations = sequences.pad_rows(inputs.observations)
        values = policy.predict_values(observations, sequences.lstm_states.vf, sequences.episode_starts)
        return values.flatten()[sequences.positions]

    def has_supported_distribution(self, inputs: PolicyInput, actions: th.Tensor) -> bool:
        return self.is_stock or super().has_supported_distribution(inputs.split_sequences(), actions)

    @th.no_grad()
    def has_finite_outputs(self, inputs: PolicyInput) -> bool:
        """Test the features, which need no recurrent state."""
        return bool(super()._extract_actor_features(inputs).isfinite().all())

    def get_parameter_groups(self) -> ParameterGroups:
        groups = super().get_parameter_groups()
        value_layers = [getattr(self.policy, name) for name in ("lstm_critic", "critic")]
        parameters = (parameter for layer in value_layers if layer is not None for parameter in layer.parameters())
        value_parameters = dict.fromkeys([*groups.value, *parameters])
        actor = [parameter for parameter in groups.actor if parameter not in value_parameters]
        return replace(groups, actor=actor, value=list(value_parameters))

    def create_empty_memory(self) -> Memory:
        lstm: Any = self.policy.lstm_actor
        actor_states = th.zeros(0, 2, lstm.num_layers, lstm.hidden_size)
        return Memory(actor_states=actor_states, episode_starts=th.zeros(0, dtype=th.bool))

    def get_mean_bias(self) -> nn.Parameter | None:
        return getattr(self.policy.action_net, "bias", None) if self.is_stock else None

    def _build_sequences(self, inputs: PolicyInput) -> PaddedSequences:
        assert inputs.memory is not None
        return build_sequences(inputs.memory, resets_states=self.is_stock)

    def _extract_actor_features(self, inputs: PolicyInput) -> th.Tensor:
        """Return the output of the actor's LSTM."""
        policy: Any = self.policy
        sequences = self._build_sequences(inputs)
        features = sequences.pad_rows(super()._extract_actor_features(inputs))
        latent, _ = policy._process_sequence(
            features, sequences.lstm_states.pi, sequences.episode_starts, policy.lstm_actor
        )
        return latent[sequences.positions]

    def _reuse_features(self, inputs: PolicyInput, actions: th.Tensor, features: th.Tensor) -> Distribution:
        if not self.is_stock:
            return self.compute_distribution(inputs, actions)
        policy = self.policy
        with apply_action_masks(policy, inputs.action_masks):
            action_dist = policy._get_action_dist_from_latent(policy.mlp_extractor.forward_actor(features))
        distribution = self._convert_distribution(action_dist, len(features))
        assert distribution is not None
        return distribution

    @th.no_grad()
    def _sample_actions(self, inputs: PolicyInput) -> ActionSample:
        sequences = self._build_sequences(inputs)
        with apply_action_masks(self.policy, inputs.action_masks):
            actions, *outputs = self.policy(inputs.observations, sequences.lstm_states, sequences.episode_starts)
        return ActionSample(actions.cpu().numpy(), *outputs)
