"""The critic's network: encoders, a head and PopArt."""

from typing import Any

import torch as th
from torch import nn

from sb3_cv.batches import PolicyInput, select_rows, split_rows
from sb3_cv.config import Options
from sb3_cv.critic.budget import EPOCHS_PER_EXPENSIVE_REFRESH, EPOCHS_PER_REFRESH, NetworkSizes
from sb3_cv.critic.custom_head import CustomHead
from sb3_cv.critic.encoders import ActionEncoder, ObservationEncoder, PolicyFeatureEncoder
from sb3_cv.critic.extractors import (
    ConcatenatingExtractor,
    CriticExtractor,
    count_policy_multiplications,
    create_critic_extractor,
)
from sb3_cv.critic.heads import AdditiveHead, MlpHead, QHead, QuadraticHead
from sb3_cv.critic.moments import PopArt, Standardizer
from sb3_cv.policies.adapters import PolicyAdapter
from sb3_cv.policies.stock import STOCK_POLICY_CLASSES
from sb3_cv.rollout.history import SLOT_COUNT

# Per row. With a larger extractor, the budget would leave a copy too few updates.
MAX_OWN_EXTRACTOR_MULTIPLICATIONS = 50_000
MAX_HISTORY_ENTRY_SIZE = 512  # of an observation and an action, which the history holds several times


class QNetwork(nn.Module):
    """Q in raw reward units. It is zero until it has seen targets.

    :param adapter: The policy, whose spaces and extractor the network uses.
    :param options: The options that determine its structure.
    :ivar uses_policy_features: Whether the head reads the policy's features, and not those of its own extractor.
    :ivar history_size: The width of the history that it reads, or 0.
    :ivar privileged_sizes: The width of each part of the privileged state that it reads.
    :ivar sizes: What determines the cost of training it.
    """

    def __init__(self, adapter: PolicyAdapter, options: Options) -> None:
        super().__init__()
        policy = adapter.policy
        extractor = create_critic_extractor(policy)
        memory = adapter.create_empty_memory()
        self.uses_policy_features = _selects_policy_features(options["critic_features"], adapter, extractor)
        self.observation_encoder: ObservationEncoder | PolicyFeatureEncoder
        self.history_size = 0
        if self.uses_policy_features:
            feature_size = extractor.feature_size if memory is None else memory.actor_states.shape[-1]
            self.observation_encoder = PolicyFeatureEncoder(policy.observation_space, feature_size)
        else:
            self.observation_encoder = ObservationEncoder(policy, extractor)
            if memory is not None:
                self.history_size = SLOT_COUNT * (adapter.flat_observation_size + adapter.encoded_action_size)
        self.action_encoder = ActionEncoder(policy)
        self.privileged_sizes = dict(sorted((options["privileged_info"] or {}).items()))
        extra_size = self.history_size + sum(self.privileged_sizes.values())
        self.extra_standardizer = Standardizer((extra_size,)) if extra_size else None
        self.head = self._create_head(self.observation_encoder.feature_size + extra_size, adapter, options)
        self.popart = PopArt()
        head_weight_count = sum(parameter.numel() for parameter in self.head.parameters())
        self.sizes = NetworkSizes(
            policy_multiplications=count_policy_multiplications(policy, extractor),
            critic_multiplications=self.observation_encoder.multiplication_count + head_weight_count,
            observation_size=adapter.flat_observation_size + extra_size,
            epochs_per_refresh=EPOCHS_PER_EXPENSIVE_REFRESH if self.uses_policy_features else EPOCHS_PER_REFRESH,
        )

    def update_statistics(self, inputs: PolicyInput, actions: th.Tensor) -> None:
        """Add samples to the standardization statistics.

        :param inputs: N states.
        :param actions: [N, A], encoded.
        """
        self.observation_encoder.update_statistics(inputs)
        self.action_encoder.update_statistics(actions)
        if self.extra_standardizer is not None:
            self.extra_standardizer.update_statistics(self._concatenate_extra_inputs(inputs))

    def preprocess_inputs(self, inputs: PolicyInput, policy_features: th.Tensor | None = None) -> Any:
        """Do all work without parameters, and return the argument of ``encode_inputs``, as for ``select_rows``.

        :param inputs: N states, as the policy observes them.
        :param policy_features: The policy's features at those states, if ``uses_policy_features``.
        """
        parts = {"observations": self.observation_encoder.preprocess_inputs(inputs, policy_features)}
        if self.extra_standardizer is not None:
            parts["extra"] = self.extra_standardizer.standardize_in_place(self._concatenate_extra_inputs(inputs))
        return parts if self.observation_encoder.has_learned_features else self._encode_parts(parts)

    def encode_inputs(self, preprocessed: Any) -> th.Tensor:
        """Return the features, [N, F].

        :param preprocessed: Rows of the result of ``preprocess_inputs``.
        """
        return self._encode_parts(preprocessed) if self.observation_encoder.has_learned_features else preprocessed

    @th.no_grad()
    def encode_detached_inputs(self, preprocessed: Any) -> th.Tensor:
        """Return the features, [N, F], without gradients and with bounded memory.

        :param preprocessed: The result of ``preprocess_inputs``.
        """
        if not self.observation_encoder.has_learned_features:
            return preprocessed
        return th.cat([self._encode_parts(select_rows(preprocessed, rows)) for rows in split_rows(preprocessed)])

    def compute_features(self, inputs: PolicyInput, policy_features: th.Tensor | None = None) -> th.Tensor:
        """Return the features, [N, F], without gradients.

        :param inputs: As for ``preprocess_inputs``.
        :param policy_features: As for ``preprocess_inputs``.
        """
        return self.encode_detached_inputs(self.preprocess_inputs(inputs, policy_features))

    def compute_normalized_q(self, features: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """The ``QFunction`` in PopArt's normalized units.

        :param features: [N, F].
        :param actions: [K, N, A], encoded.
        """
        return self.head.forward(features, self.action_encoder.forward(actions)).q_values

    def compute_q_values(self, features: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """The ``QFunction`` in raw reward units.

        :param features: [N, F].
        :param actions: [K, N, A], encoded.
        """
        return self.popart.denormalize_outputs(self.compute_normalized_q(features, actions))

    @th.no_grad()
    def adapt_to_targets(self, targets: th.Tensor) -> th.Tensor:
        """Update PopArt's statistics while preserving Q, and return the targets in the new normalized units.

        :param targets: [N], raw.
        """
        self.head.rescale_output(*self.popart.update_statistics(targets))
        return self.popart.normalize_targets(targets)

    def _create_head(self, feature_size: int, adapter: PolicyAdapter, options: Options) -> QHead:
        sizes = (feature_size, adapter.encoded_action_size)
        is_discrete = self.action_encoder.is_discrete
        if options["critic_class"] is not None:
            return CustomHead(options["critic_class"], options["critic_kwargs"] or {}, *sizes, is_discrete)
        if is_discrete:
            return AdditiveHead(*sizes, options["critic_arch"])
        head_class = QuadraticHead if options["control_variate"] == "quadratic" else MlpHead
        return head_class(*sizes, options["critic_arch"])

    def _concatenate_extra_inputs(self, inputs: PolicyInput) -> th.Tensor:
        parts = [inputs.privileged_state[key] for key in self.privileged_sizes]
        return th.cat([*parts, inputs.history] if self.history_size else parts, 1)

    def _encode_parts(self, parts: dict[str, Any]) -> th.Tensor:
        features = self.observation_encoder.forward(parts["observations"])
        return th.cat([features, parts["extra"]], 1) if "extra" in parts else features


def _selects_policy_features(features: str, adapter: PolicyAdapter, extractor: CriticExtractor) -> bool:
    """Return whether the option ``critic_features`` means ``"policy"``, or raise if its value is impossible."""
    entry_size = adapter.flat_observation_size + adapter.encoded_action_size
    has_large_history = adapter.create_empty_memory() is not None and entry_size > MAX_HISTORY_ENTRY_SIZE
    if features == "policy" and isinstance(extractor.module, ConcatenatingExtractor):
        raise ValueError(
            "critic_features='policy' needs a features extractor that can be copied and returns one tensor"
        )
    if features == "own" and has_large_history:
        raise ValueError(
            f"critic_features='own' keeps a history of at most {MAX_HISTORY_ENTRY_SIZE} values per step for a "
            f"recurrent policy, and these observations and actions have {entry_size}: use 'policy'"
        )
    if features != "auto":
        return features == "policy"
    is_expensive = extractor.multiplication_count > MAX_OWN_EXTRACTOR_MULTIPLICATIONS
    return has_large_history or (is_expensive and type(adapter.policy) in STOCK_POLICY_CLASSES)
