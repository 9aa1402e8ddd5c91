"""The critic's encoders of observations and actions. They share no parameter with the policy."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space, preprocess_obs
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn
from torch.nn import functional as F

from sb3_cv.batches import Observations, PolicyInput, join_observations, split_observations
from sb3_cv.critic.extractors import ConcatenatingExtractor, CriticExtractor
from sb3_cv.critic.moments import Standardizer

# An action affects Q less than the state does. A smaller input scale leaves less noise in the action gradient.
ACTION_SCALE = 0.5
MAX_APPENDED_VECTOR_SIZE = 512  # a larger Box is probably a grid or a point cloud, which the extractor is for


class VectorStandardizers(nn.ModuleList):
    """One ``Standardizer`` for each of some parts of an observation.

    :param shapes: By key, the shape of one row of the result.
    """

    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        super().__init__(map(Standardizer, shapes.values()))
        self.shapes = shapes

    def update_statistics(self, observations: Observations) -> None:
        """Add observations to the statistics.

        :param observations: N rows.
        """
        for _, standardizer, vectors in self._iterate_parts(observations):
            standardizer.update_statistics(vectors)

    def standardize_parts(self, observations: Observations) -> dict[str, th.Tensor]:
        """Return the standardized parts by key.

        :param observations: N rows.
        """
        parts = self._iterate_parts(observations)
        return {key: standardizer.standardize_in_place(vectors) for key, standardizer, vectors in parts}

    def _iterate_parts(self, observations: Observations) -> Iterator[tuple[str, Any, th.Tensor]]:
        parts = split_observations(observations)
        for (key, shape), standardizer in zip(self.shapes.items(), self, strict=True):
            yield key, standardizer, _zero_non_finite(parts[key].reshape(len(parts[key]), *shape).float())


class ObservationEncoder(nn.Module):
    """Standardizes vector observations, and applies a copy of the policy's features extractor.

    ``preprocess_inputs`` does all work that has no parameters, so that a gradient step repeats only ``forward``.

    :param policy: The policy whose observation space and extractor are used.
    :param extractor: The copy.
    """

    def __init__(self, policy: ActorCriticPolicy, extractor: CriticExtractor) -> None:
        super().__init__()
        space = policy.observation_space
        self.observation_space = space
        self.normalize_images = policy.normalize_images
        self.extractor, self.feature_size, self.multiplication_count = extractor
        self.has_learned_features = any(True for _ in self.extractor.parameters())
        part_spaces = dict(space.spaces) if isinstance(space, spaces.Dict) else {"": space}
        shapes = {}
        # A custom extractor may depend on the exact values, as an embedding does.
        if type(self.extractor) in (FlattenExtractor, CombinedExtractor, ConcatenatingExtractor):
            shapes = {key: part.shape or () for key, part in part_spaces.items() if _is_vector_space(part)}
        self.standardizers = VectorStandardizers(shapes)

    def update_statistics(self, inputs: PolicyInput) -> None:
        """Add states to the standardization statistics.

        :param inputs: N states.
        """
        self.standardizers.update_statistics(inputs.observations)

    def preprocess_inputs(self, inputs: PolicyInput, policy_features: th.Tensor | None = None) -> Observations:
        """Return the argument of ``forward``: features [N, F], or observations if the extractor has parameters.

        :param inputs: N states.
        :param policy_features: Unused.
        """
        parts = split_observations(inputs.observations) | self.standardizers.standardize_parts(inputs.observations)
        observations = join_observations(parts, inputs.observations)
        if self.has_learned_features:
            return observations
        features = self._extract_features(observations)
        return features if self.standardizers else _zero_non_finite(features)

    def forward(self, preprocessed: Observations) -> th.Tensor:
        """Return the features, [N, F].

        :param preprocessed: Rows of the result of ``preprocess_inputs``.
        """
        return self._extract_features(preprocessed) if self.has_learned_features else preprocessed

    def _extract_features(self, observations: Observations) -> th.Tensor:
        return self.extractor(preprocess_obs(observations, self.observation_space, self.normalize_images)).flatten(1)


class PolicyFeatureEncoder(nn.Module):
    """Reads the detached output of the policy's own features extractor, which the action distribution needs anyway.

    It has the methods of ``ObservationEncoder``. The vector parts of a Dict observation are appended, standardized.

    :param space: The observation space.
    :param policy_feature_size: The width of that output.
    """

    has_learned_features = False
    multiplication_count = 0

    def __init__(self, space: spaces.Space, policy_feature_size: int) -> None:
        super().__init__()
        part_spaces = dict(space.spaces) if isinstance(space, spaces.Dict) else {}
        sizes = {key: get_flattened_obs_dim(part) for key, part in part_spaces.items() if _is_vector_space(part)}
        sizes = {key: size for key, size in sizes.items() if size <= MAX_APPENDED_VECTOR_SIZE}
        self.standardizers = VectorStandardizers({key: (size,) for key, size in sizes.items()})
        self.feature_size = policy_feature_size + sum(sizes.values())

    def update_statistics(self, inputs: PolicyInput) -> None:
        """Add states to the statistics of the vector parts. Those of the features would change with each update.

        :param inputs: N states.
        """
        self.standardizers.update_statistics(inputs.observations)

    def preprocess_inputs(self, inputs: PolicyInput, policy_features: th.Tensor | None = None) -> th.Tensor:
        """Return the features, [N, F]. The policy's get a root mean square of 1 in each row.

        :param inputs: N states.
        :param policy_features: At those states.
        """
        assert policy_features is not None
        features = F.normalize(_zero_non_finite(policy_features), eps=1e-6).mul_(policy_features.shape[1] ** 0.5)
        return th.cat([features, *self.standardizers.standardize_parts(inputs.observations).values()], 1)

    def forward(self, preprocessed: th.Tensor) -> th.Tensor:
        """Return the argument.

        :param preprocessed: Rows of the result of ``preprocess_inputs``.
        """
        return preprocessed


class ActionEncoder(nn.Module):
    """Clips or squashes Box actions as the environment receives them, and standardizes them.

    Clipping inside the critic gives both terms of the estimator the same function. One-hot actions pass unchanged.

    :param policy: The policy whose action space and squashing are used.
    """

    low: th.Tensor
    high: th.Tensor

    def __init__(self, policy: ActorCriticPolicy) -> None:
        super().__init__()
        space = policy.action_space
        self.is_squashed = policy.squash_output
        self.is_discrete = not isinstance(space, spaces.Box)
        if isinstance(space, spaces.Box):
            self.register_buffer("low", th.tensor(np.ravel(space.low), dtype=th.float32), persistent=False)
            self.register_buffer("high", th.tensor(np.ravel(space.high), dtype=th.float32), persistent=False)
            self.standardizer = Standardizer(self.low.shape)

    def update_statistics(self, actions: th.Tensor) -> None:
        """Add actions to the standardization statistics.

        :param actions: [N, A], encoded.
        """
        if not self.is_discrete:
            self.standardizer.update_statistics(self._apply_bounds(actions))

    def forward(self, actions: th.Tensor) -> th.Tensor:
        """Return the action inputs of the head.

        :param actions: [..., A], encoded.
        """
        if self.is_discrete:
            return actions
        return ACTION_SCALE * self.standardizer(self._apply_bounds(actions))

    def _apply_bounds(self, actions: th.Tensor) -> th.Tensor:
        return actions.tanh() if self.is_squashed else actions.clamp(self.low, self.high)


def _is_vector_space(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and not is_image_space(space) and get_flattened_obs_dim(space) > 0


def _zero_non_finite(values: th.Tensor) -> th.Tensor:
    """Remove padding that a custom policy removes only after its features extractor."""
    return values.nan_to_num(0.0, 0.0, 0.0)
