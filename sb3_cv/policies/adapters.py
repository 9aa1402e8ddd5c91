"""An SB3 policy behind the interface that the collector, the critic and the algorithms use."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common import distributions as sb3
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, preprocess_obs
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn
from torch.nn import functional as F

from sb3_cv.batches import Memory, PolicyInput, map_tensors, select_rows, split_rows
from sb3_cv.estimators.distributions import DiagonalGaussian, Distribution, MultiCategorical
from sb3_cv.policies.masks import apply_action_masks, mask_logits
from sb3_cv.policies.numpy_sampler import ActionSample, NumpySampler, Sampler, supports_numpy_sampling
from sb3_cv.torch_support.layers import Layer, create_forward_function

LOG_PROB_TOLERANCE = 1e-3  # between a custom policy's log-probability and that of the distribution read from it
MIN_LOG_PROB = -1e4  # replaces a masked logit, whose product with a one-hot 0 would be NaN
_SQUASHING = sb3.TanhBijector()


@dataclass(frozen=True, slots=True, kw_only=True)
class PolicyOutput:
    """The policy at N states and actions.

    :param values: [N].
    :param log_probs: [N], as the rollout buffer stores them.
    :param entropy: [N], or a scalar if all states share it.
    :param distribution: ``None`` if the policy's distribution is not supported.
    """

    values: th.Tensor
    log_probs: th.Tensor
    entropy: th.Tensor
    distribution: Distribution | None


@dataclass(frozen=True, slots=True, kw_only=True)
class ParameterGroups:
    """The policy's parameters. ``actor`` includes those that the actor shares with the value function."""

    actor: list[nn.Parameter]
    value: list[nn.Parameter]


class PolicyAdapter:
    """Any actor-critic policy, through the methods that SB3 calls.

    Actions have the rollout buffer's layout, [N, action_dim], unless they are called encoded.

    :param policy: The policy.
    :ivar encoded_action_size: A, the width of an encoded action.
    :ivar supports_masks: Whether the policy's inputs have ``action_masks``.
    """

    def __init__(self, policy: Any) -> None:
        self.policy: ActorCriticPolicy = policy
        self.encoded_action_size = int(np.prod(policy.action_space.shape or ()))
        self.supports_masks = isinstance(policy, MaskableActorCriticPolicy)
        self._category_counts: list[int] = []
        self._category_offsets: th.Tensor | None = None
        if not isinstance(policy.action_space, spaces.Box):
            category_counts = _get_category_counts(policy.action_space)
            self._category_counts = category_counts.tolist()
            self.encoded_action_size = int(category_counts.sum())
            self._category_offsets = th.as_tensor(category_counts.cumsum() - category_counts, device=policy.device)

    @property
    def flat_observation_size(self) -> int:
        """The number of elements of one preprocessed observation."""
        return get_flattened_obs_dim(self.policy.observation_space)

    def create_sampler(self, env_count: int, is_observed: bool = True) -> Sampler:
        """Return the fastest function that samples actions exactly as the policy's ``forward`` does.

        :param env_count: The number of rows in each call.
        :param is_observed: Whether user code may read or modify the policy between the calls.
        """
        return self._sample_actions

    def encode_actions(self, actions: th.Tensor) -> th.Tensor:
        """Return actions as ``Distribution`` takes them, [N, A]: one-hot, or Gaussian before any squashing.

        :param actions: [N, action_dim].
        """
        if self._category_offsets is not None:
            columns = actions.long().reshape(len(actions), -1) + self._category_offsets
            return th.zeros(len(actions), self.encoded_action_size, device=actions.device).scatter_(1, columns, 1.0)
        if self.policy.squash_output:
            return _SQUASHING.inverse(actions)
        return actions

    def evaluate_actions(self, inputs: PolicyInput, actions: th.Tensor) -> PolicyOutput:
        """Return the result of the policy's ``evaluate_actions``, with its distribution.

        :param inputs: N states.
        :param actions: [N, action_dim].
        """
        values, log_probs, entropy = self._call_evaluate_actions(inputs, self._format_actions(actions))
        return PolicyOutput(
            values=values.flatten(),
            log_probs=log_probs,
            entropy=-log_probs if entropy is None else entropy,
            distribution=self._convert_distribution(getattr(self.policy, "action_dist", None), len(actions)),
        )

    def compute_distribution(self, inputs: PolicyInput, actions: th.Tensor) -> Distribution:
        """Return the differentiable action distribution, which must be supported.

        :param inputs: N states.
        :param actions: [N, action_dim]. A custom policy reveals its distribution by evaluating them.
        """
        distribution = self.evaluate_actions(inputs, actions).distribution
        assert distribution is not None
        return distribution

    def compute_detached_distribution(self, inputs: PolicyInput, actions: th.Tensor) -> Distribution:
        """Return the action distribution in evaluation mode, without gradients.

        :param inputs: N states.
        :param actions: As for ``compute_distribution``.
        """
        distribution, _ = self.compute_detached_outputs(inputs, actions, keeps_features=False)
        return distribution

    def compute_detached_outputs(
        self, inputs: PolicyInput, actions: th.Tensor, keeps_features: bool
    ) -> tuple[Distribution, th.Tensor | None]:
        """Return the action distribution and the actor's features, [N, F], in evaluation mode and without gradients.

        :param inputs: N states.
        :param actions: As for ``compute_distribution``.
        :param keeps_features: If false, the features are ``None``.
        """
        parts: list[Any] = []
        feature_parts = []
        with self._enter_inference_mode():
            for rows in split_rows(inputs):
                chunk = select_rows(inputs, rows)
                if keeps_features:
                    features = self._extract_actor_features(chunk)
                    feature_parts.append(features.flatten(1))
                    parts.append(self._reuse_features(chunk, actions[rows], features))
                else:
                    parts.append(self.compute_distribution(chunk, actions[rows]))
        distribution = type(parts[0]).concatenate_rows(parts).copy_detached()
        return distribution, th.cat(feature_parts) if keeps_features else None

    def compute_log_probs(self, distribution: Distribution, actions: th.Tensor) -> th.Tensor:
        """Return log-probabilities as the rollout buffer stores them, [N].

        :param distribution: The policy at N states.
        :param actions: [N, action_dim].
        """
        encoded_actions = self.encode_actions(actions)
        log_probs = distribution.compute_log_probs(encoded_actions)
        if self.policy.squash_output:
            return log_probs - _SQUASHING.log_prob_correction(encoded_actions).sum(-1)
        return log_probs

    def predict_values(self, inputs: PolicyInput) -> th.Tensor:
        """Return the value function, [N].

        :param inputs: N states.
        """
        return self.policy.predict_values(inputs.observations).flatten()

    def extract_value_features(self, inputs: PolicyInput) -> th.Tensor:
        """Return the input of the value function's last layer, [N, F], in evaluation mode and without gradients.

        :param inputs: N states.
        """
        parts: list[th.Tensor] = []
        hook = self.policy.value_net.register_forward_pre_hook(lambda _, arguments: parts.append(arguments[0]))
        with hook, self._enter_inference_mode():
            for rows in split_rows(inputs):
                self.predict_values(select_rows(inputs, rows))
        return th.cat(parts)

    def has_supported_distribution(self, inputs: PolicyInput, actions: th.Tensor) -> bool:
        """Return whether a distribution can be read from the policy at all of a rollout's states.

        It must reproduce the policy's log-probabilities, and must not depend on the action that is evaluated, as it
        does where one part of an action conditions another.

        :param inputs: The rollout's N states.
        :param actions: [N, action_dim].
        """
        other_actions = actions.roll(1, 0)
        try:
            with self._enter_inference_mode():
                return all(
                    self._probe_distribution(select_rows(inputs, rows), actions[rows], other_actions[rows])
                    for rows in split_rows(inputs)
                )
        except Exception:  # the user's code, which SB3 never calls without gradients or with other actions
            return False

    @th.no_grad()
    def has_finite_outputs(self, inputs: PolicyInput) -> bool:
        """Return whether the policy removes the NaN or infinite entries of some observations.

        :param inputs: N states.
        """
        return bool(self.predict_values(inputs).isfinite().all())

    def get_parameter_groups(self) -> ParameterGroups:
        """Return the parameters, grouped by SB3's naming convention."""
        groups = ParameterGroups(actor=[], value=[])
        for name, parameter in self.policy.named_parameters():
            is_value_parameter = "value" in name or name.startswith("vf_")
            (groups.value if is_value_parameter else groups.actor).append(parameter)
        return groups

    def create_empty_memory(self) -> Memory | None:
        """Return the columns that the replay buffer needs for a recurrent policy, with no rows."""
        return None

    def get_log_std(self) -> nn.Parameter | None:
        """Return the parameter that is the actions' log σ, [A], if there is one. That of gSDE is not."""
        log_std = getattr(self.policy, "log_std", None)
        is_gaussian = type(getattr(self.policy, "action_dist", None)) is sb3.DiagGaussianDistribution
        if is_gaussian and isinstance(log_std, nn.Parameter) and log_std.shape == (self.encoded_action_size,):
            return log_std
        return None

    def get_sde_log_std(self) -> nn.Parameter | None:
        """Return the log σ of gSDE's noise matrix, [latent, A] or [latent, 1], if the policy has one."""
        log_std = getattr(self.policy, "log_std", None)
        is_sde = type(getattr(self.policy, "action_dist", None)) is sb3.StateDependentNoiseDistribution
        return log_std if is_sde and isinstance(log_std, nn.Parameter) else None

    def get_mean_bias(self) -> nn.Parameter | None:
        """Return the parameter that is added to the mean action, [A], if it is known."""
        return None

    @contextmanager
    def _enter_inference_mode(self) -> Iterator[None]:
        was_training = self.policy.training
        if was_training:
            self.policy.set_training_mode(False)
        try:
            with th.no_grad():
                yield
        finally:
            if was_training:
                self.policy.set_training_mode(True)

    def _call_evaluate_actions(self, inputs: PolicyInput, actions: th.Tensor) -> tuple[Any, ...]:
        return self.policy.evaluate_actions(inputs.observations, actions)

    def _extract_actor_features(self, inputs: PolicyInput) -> th.Tensor:
        policy = self.policy
        observations = preprocess_obs(inputs.observations, policy.observation_space, policy.normalize_images)
        return policy.pi_features_extractor(observations)

    def _reuse_features(self, inputs: PolicyInput, actions: th.Tensor, features: th.Tensor) -> Distribution:
        """Return the distribution, without a second pass of the extractor if the policy's code is known."""
        return self.compute_distribution(inputs, actions)

    @th.no_grad()
    def _sample_actions(self, inputs: PolicyInput) -> ActionSample:
        actions, values, log_probs = self.policy(inputs.observations)
        return ActionSample(actions.cpu().numpy(), values, log_probs)

    def _probe_distribution(self, inputs: PolicyInput, actions: th.Tensor, other_actions: th.Tensor) -> bool:
        output = self.evaluate_actions(inputs, actions)
        if output.distribution is None or output.log_probs.shape != (len(actions),):
            return False
        log_probs = self.compute_log_probs(output.distribution, actions)
        if not th.allclose(log_probs, output.log_probs, rtol=LOG_PROB_TOLERANCE, atol=LOG_PROB_TOLERANCE):
            return False
        other_distribution = self.evaluate_actions(inputs, other_actions).distribution
        return other_distribution is not None and bool(output.distribution.compute_kl(other_distribution).max() <= 1e-6)

    def _format_actions(self, actions: th.Tensor) -> th.Tensor:
        """Return actions as SB3 passes them to a policy."""
        return actions.long().flatten() if isinstance(self.policy.action_space, spaces.Discrete) else actions

    def _convert_distribution(self, action_dist: Any, row_count: int) -> Distribution | None:
        """Convert the torch distribution inside an SB3 distribution, if it covers exactly the action space."""
        inner = getattr(action_dist, "distribution", None) or getattr(action_dist, "distributions", None)
        if type(inner) is th.distributions.Normal:
            if self._category_counts or inner.loc.shape != (row_count, self.encoded_action_size):
                return None
            return DiagonalGaussian(inner.loc, inner.scale.log())
        if type(inner) is th.distributions.Bernoulli and inner.logits.dim() == 2:
            log_probs = _convert_bernoulli_logits(inner.logits).log_probs.split(2, -1)
        else:
            parts: Any = inner if isinstance(inner, list) else [inner]
            if not all(isinstance(part, th.distributions.Categorical) for part in parts):
                return None
            # sb3-contrib's logits are not normalized where all categories are masked.
            log_probs = tuple(part.logits.log_softmax(-1) if hasattr(part, "masks") else part.logits for part in parts)
        if not log_probs or [part.shape for part in log_probs] != [(row_count, n) for n in self._category_counts]:
            return None
        return MultiCategorical(th.cat(log_probs, -1).clamp(min=MIN_LOG_PROB))


class GetDistributionAdapter(PolicyAdapter):
    """A custom policy of an algorithm that reads it through ``get_distribution``, as TRPO does."""

    def evaluate_actions(self, inputs: PolicyInput, actions: th.Tensor) -> PolicyOutput:
        action_dist = self.policy.get_distribution(inputs.observations)
        log_probs = action_dist.log_prob(self._format_actions(actions))
        distribution = self._convert_distribution(action_dist, len(actions))
        return PolicyOutput(
            values=self.predict_values(inputs), log_probs=log_probs, entropy=-log_probs, distribution=distribution
        )


class MaskableAdapter(PolicyAdapter):
    """A custom policy of ``MaskablePPO``, which applies the masks itself."""

    def _call_evaluate_actions(self, inputs: PolicyInput, actions: th.Tensor) -> tuple[Any, ...]:
        policy: Any = self.policy
        action_masks = map_tensors(th.Tensor.float, inputs.action_masks)  # as the parent's buffer stores them
        return policy.evaluate_actions(inputs.observations, actions, action_masks=action_masks)

    @th.no_grad()
    def _sample_actions(self, inputs: PolicyInput) -> ActionSample:
        action_masks = map_tensors(lambda masks: masks.numpy(force=True), inputs.action_masks)
        actions, values, log_probs = self.policy(inputs.observations, action_masks=action_masks)
        return ActionSample(actions.cpu().numpy(), values, log_probs)


class StockPolicyAdapter(PolicyAdapter):
    """An unmodified SB3 policy, evaluated without constructing torch distributions."""

    def create_sampler(self, env_count: int, is_observed: bool = True) -> Sampler:
        if supports_numpy_sampling(self.policy, env_count):
            return NumpySampler(self.policy, env_count, self._sample_actions, is_observed)
        return super().create_sampler(env_count)

    def evaluate_actions(self, inputs: PolicyInput, actions: th.Tensor) -> PolicyOutput:
        policy = self.policy
        features: Any = policy.extract_features(inputs.observations)
        actor_features, value_features = (features, features) if policy.share_features_extractor else features
        distribution = self._build_distribution(actor_features, inputs.action_masks)
        log_probs = self.compute_log_probs(distribution, actions)
        return PolicyOutput(
            values=policy.value_net(self._apply_value_layers(value_features)).flatten(),
            log_probs=log_probs,
            entropy=-log_probs if policy.squash_output else distribution.compute_entropy(),
            distribution=distribution,
        )

    def compute_distribution(self, inputs: PolicyInput, actions: th.Tensor) -> Distribution:
        return self._build_distribution(self._extract_actor_features(inputs), inputs.action_masks)

    def has_supported_distribution(self, inputs: PolicyInput, actions: th.Tensor) -> bool:
        """Only a custom extractor can invalidate it, by features with a further axis, over which SB3 broadcasts."""
        if type(self.policy.pi_features_extractor) is FlattenExtractor:
            return True
        distribution = self.compute_detached_distribution(select_rows(inputs, slice(1)), actions[:1])
        return distribution.mean.shape == (1, self.encoded_action_size)

    @th.no_grad()
    def has_finite_outputs(self, inputs: PolicyInput) -> bool:
        """Test the features, because an activation can saturate on an infinite one, whose gradient is still NaN."""
        features: Any = self.policy.extract_features(inputs.observations)
        return all(part.isfinite().all() for part in ([features] if self.policy.share_features_extractor else features))

    def get_mean_bias(self) -> nn.Parameter | None:
        return getattr(self.policy.action_net, "bias", None)

    def _reuse_features(self, inputs: PolicyInput, actions: th.Tensor, features: th.Tensor) -> Distribution:
        return self._build_distribution(features, inputs.action_masks)

    def _sample_actions(self, inputs: PolicyInput) -> ActionSample:
        with apply_action_masks(self.policy, inputs.action_masks):
            return super()._sample_actions(inputs)

    @cached_property
    def _apply_actor_layers(self) -> Layer:
        return create_forward_function(self.policy.mlp_extractor.policy_net)

    @cached_property
    def _apply_value_layers(self) -> Layer:
        return create_forward_function(self.policy.mlp_extractor.value_net)

    def _build_distribution(self, features: th.Tensor, action_masks: th.Tensor | None) -> Distribution:
        policy = self.policy
        action_dist = policy.action_dist
        latent = self._apply_actor_layers(features)
        output = mask_logits(policy.action_net(latent), action_masks)
        if isinstance(action_dist, sb3.DiagGaussianDistribution):
            log_std: th.Tensor = policy.log_std
            if log_std.shape != output.shape[1:]:  # SB3 broadcasts one that the coordinates share
                log_std = log_std.expand_as(output)
            return DiagonalGaussian(output, log_std)
        if isinstance(action_dist, sb3.StateDependentNoiseDistribution):
            if not action_dist.learn_features:
                latent = latent.detach()
            variance = latent.square() @ action_dist.get_std(policy.log_std).square() + action_dist.epsilon
            return DiagonalGaussian(output, 0.5 * variance.log())
        if isinstance(action_dist, sb3.BernoulliDistribution):
            return _convert_bernoulli_logits(output)
        if len(self._category_counts) > 1:
            parts = output.split(self._category_counts, -1)
            return MultiCategorical(th.cat([part.log_softmax(-1) for part in parts], -1))
        return MultiCategorical(output.log_softmax(-1))


def _get_category_counts(space: Any) -> np.ndarray:
    if isinstance(space, spaces.MultiBinary):
        return np.full(space.shape, 2).ravel()
    return np.ravel(space.nvec if isinstance(space, spaces.MultiDiscrete) else space.n)


def _convert_bernoulli_logits(logits: th.Tensor) -> MultiCategorical:
    return MultiCategorical(F.logsigmoid(th.stack([-logits, logits], -1)).flatten(1))
