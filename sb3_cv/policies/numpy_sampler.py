"""The CPU fast path of action sampling.

For a few rows, torch's dispatch costs far more than the arithmetic. Stock networks therefore run in numpy, on views of
the policy's weights and with the random numbers that SB3 would draw.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.distributions import MaskableCategoricalDistribution
from stable_baselines3.common import distributions as sb3
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn
from torch.distributions import Categorical, Normal

from sb3_cv.batches import PolicyInput
from sb3_cv.policies.masks import apply_action_masks, mask_logits
from sb3_cv.torch_support.inspection import ModuleWatcher, is_unmodified_instance


class ActionSample(NamedTuple):
    """One step of N environments: actions [N, *action_shape], values [N, 1] and log-probabilities [N].

    The last two are tensors, unless the observations were an array. A recurrent policy adds its new states.
    """

    actions: np.ndarray
    values: Any
    log_probs: Any
    lstm_states: Any = None


type Sampler = Callable[[PolicyInput], ActionSample]
type _NumpyLayer = Callable[[np.ndarray], np.ndarray]

_ACTIVATIONS: dict[type, _NumpyLayer] = {nn.Tanh: np.tanh, nn.ReLU: lambda inputs: np.maximum(inputs, 0)}
# Above this many multiplications in one layer, numpy's BLAS starts threads that compete with torch's.
_MAX_MULTIPLICATIONS = 2**18


def supports_numpy_sampling(policy: ActorCriticPolicy, env_count: int) -> bool:
    """Return whether ``NumpySampler`` is exact and faster for a stock policy.

    :param policy: A policy for which ``is_stock_policy`` holds.
    :param env_count: The number of rows in each call.
    """
    networks = (policy.mlp_extractor.policy_net, policy.mlp_extractor.value_net)
    if policy.device.type != "cpu" or not all(is_unmodified_instance(network, nn.Sequential) for network in networks):
        return False
    action_dist = policy.action_dist
    if isinstance(action_dist, sb3.DiagGaussianDistribution) and policy.log_std.shape != (action_dist.action_dim,):
        return False
    return all(_is_supported_layer(layer, env_count) for layer in _get_layers(policy))


class NumpySampler:
    """A ``Sampler`` for a policy for which ``supports_numpy_sampling`` holds.

    :param policy: The policy.
    :param env_count: The number of rows in each call.
    :param fallback: The sampler to use once the policy's structure has changed.
    :param is_observed: Whether user code may read ``action_dist`` or change the policy, between calls.
    :ivar accepts_arrays: Whether the observations may be an array, which spares all conversions to and from tensors.
    """

    def __init__(self, policy: ActorCriticPolicy, env_count: int, fallback: Sampler, is_observed: bool) -> None:
        self.policy = policy
        self.fallback = fallback
        self.is_observed = is_observed
        self.distribution_class = type(policy.action_dist)
        self.watcher = ModuleWatcher(policy) if is_observed else None
        space = policy.observation_space
        extractors = (policy.pi_features_extractor, policy.vf_features_extractor)
        self.has_flat_features = (
            isinstance(space, spaces.Box)
            and not is_image_space(space)
            and all(is_unmodified_instance(extractor, FlattenExtractor) for extractor in extractors)
            and all(is_unmodified_instance(extractor.flatten, nn.Flatten) for extractor in extractors)
        )
        self.accepts_arrays = self.has_flat_features and not is_observed
        self.action_shape = (env_count, *(policy.action_space.shape or ()))
        self.noise_tensor = th.empty(env_count, len(policy.action_net.get_parameter("bias")))
        self.noise = self.noise_tensor.numpy()
        self.env_indices = np.arange(env_count)
        samplers = {
            sb3.DiagGaussianDistribution: self._sample_gaussian,
            sb3.CategoricalDistribution: self._sample_categorical,
            MaskableCategoricalDistribution: self._sample_categorical,
        }
        self.sample_from_latent = samplers.get(self.distribution_class, self._sample_with_torch)
        layers = [policy, *_get_layers(policy)]
        self.parameters = [
            parameter for layer in layers for parameter in layer._parameters.values() if parameter is not None
        ]
        self._create_weight_views()

    def __call__(self, inputs: PolicyInput) -> ActionSample:
        if self.watcher is not None and self._has_policy_changed(self.watcher):
            return self.fallback(inputs)
        is_array = isinstance(inputs.observations, np.ndarray)
        if not is_array and self.addresses != [parameter.data_ptr() for parameter in self.parameters]:
            self._create_weight_views()  # a callback has rebound ``parameter.data``
        latent, values = self._extract_features(inputs)
        for layer in self.actor_layers:
            latent = layer(latent)
        actions, log_probs = self.sample_from_latent(latent, inputs.action_masks)
        for layer in self.value_layers:
            values = layer(values)
        if is_array:
            return ActionSample(actions.reshape(self.action_shape), values, log_probs)
        return ActionSample(actions.reshape(self.action_shape), th.from_numpy(values), th.from_numpy(log_probs))

    def _has_policy_changed(self, watcher: ModuleWatcher) -> bool:
        has_same_distribution = is_unmodified_instance(self.policy.action_dist, self.distribution_class)
        return watcher.has_changed() or not has_same_distribution

    def _extract_features(self, inputs: PolicyInput) -> tuple[np.ndarray, np.ndarray]:
        """Return the features of the actor and of the value function."""
        if self.has_flat_features:
            flat = np.asarray(inputs.observations, np.float32).reshape(len(self.env_indices), -1)
            return flat, flat
        with th.no_grad():
            features: Any = self.policy.extract_features(inputs.observations)
        if self.policy.share_features_extractor:
            return features.numpy(), features.numpy()
        return features[0].numpy(), features[1].numpy()

    def _create_weight_views(self) -> None:
        policy = self.policy
        self.addresses = [parameter.data_ptr() for parameter in self.parameters]
        self.actor_layers = [_convert_layer(layer) for layer in policy.mlp_extractor.policy_net]
        self.value_layers = [_convert_layer(layer) for layer in [*policy.mlp_extractor.value_net, policy.value_net]]
        self.output_layer = _convert_layer(policy.action_net)
        self.log_std = policy.log_std.detach().numpy() if hasattr(policy, "log_std") else np.empty(0)

    def _sample_gaussian(self, latent: np.ndarray, action_masks: th.Tensor | None) -> tuple[np.ndarray, np.ndarray]:
        self.noise_tensor.normal_()
        log_normalizer = sum(self.log_std.tolist()) + 0.5 * math.log(2 * math.pi) * len(self.log_std)
        log_probs = -0.5 * np.add.reduce(self.noise * self.noise, 1) - log_normalizer
        mean = self.output_layer(latent)
        std = np.exp(self.log_std)
        if self.is_observed:
            scale = th.from_numpy(std[None].repeat(len(mean), 0))
            self.policy.action_dist.distribution = Normal(th.from_numpy(mean), scale, validate_args=False)
        return mean + std * self.noise, log_probs

    def _sample_categorical(self, latent: np.ndarray, action_masks: th.Tensor | None) -> tuple[np.ndarray, np.ndarray]:
        self.noise_tensor.exponential_()  # torch.multinomial draws one sample as argmax(p / exponential noise)
        logits = self.output_layer(latent)
        if action_masks is not None:
            logits = mask_logits(th.from_numpy(logits), action_masks).numpy()
        log_probs = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
        if self.is_observed:
            self.policy.action_dist.distribution = Categorical(logits=th.from_numpy(logits), validate_args=False)
        actions = (np.exp(log_probs) / self.noise).argmax(1)
        return actions, log_probs[self.env_indices, actions]

    @th.no_grad()
    def _sample_with_torch(self, latent: np.ndarray, action_masks: th.Tensor | None) -> tuple[np.ndarray, np.ndarray]:
        with apply_action_masks(self.policy, action_masks):
            distribution = self.policy._get_action_dist_from_latent(th.from_numpy(latent))
        actions = distribution.sample()
        return actions.numpy(), distribution.log_prob(actions).numpy()


def _get_layers(policy: ActorCriticPolicy) -> list[nn.Module]:
    return [*policy.mlp_extractor.policy_net, *policy.mlp_extractor.value_net, policy.action_net, policy.value_net]


def _is_supported_layer(layer: nn.Module, env_count: int) -> bool:
    if not isinstance(layer, nn.Linear):
        return is_unmodified_instance(layer, *_ACTIVATIONS)
    is_small = layer.weight.numel() * env_count <= _MAX_MULTIPLICATIONS
    return is_small and layer.bias is not None and is_unmodified_instance(layer, nn.Linear)


def _convert_layer(layer: nn.Module) -> _NumpyLayer:
    if not isinstance(layer, nn.Linear):
        return _ACTIVATIONS[type(layer)]
    weight = layer.weight.detach().numpy().T
    bias = layer.bias.detach().numpy()[None]
    return lambda inputs: inputs.dot(weight) + bias
