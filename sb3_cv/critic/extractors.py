"""The critic's own features extractor."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import get_obs_shape, preprocess_obs
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from sb3_cv.batches import Observations, map_tensors, split_observations
from sb3_cv.torch_support.copying import copy_module

PROBE_ROW_COUNT = 2


class ConcatenatingExtractor(nn.Module):
    """Flattens and concatenates the parts of any observation."""

    def forward(self, observations: Observations) -> th.Tensor:
        """Return the features, [N, F].

        :param observations: Preprocessed observations.
        """
        return th.cat([part.flatten(1) for part in split_observations(observations).values()], 1)


class CriticExtractor(NamedTuple):
    """An extractor, the size F of its flattened output, and its multiplications per row."""

    module: nn.Module
    feature_size: int
    multiplication_count: int


def create_critic_extractor(policy: ActorCriticPolicy) -> CriticExtractor:
    """Return a copy of the policy's features extractor.

    SB3 requires only that the policy's own layers accept the features. If the extractor cannot be copied, or cannot be
    applied to preprocessed observations to give one tensor, the critic reads the flattened observations instead.

    :param policy: The policy.
    """
    try:
        extractor = _measure_extractor(copy_module(policy.features_extractor).eval(), policy)
    except Exception:  # the user's code, outside the context in which SB3 calls it
        extractor = _measure_extractor(ConcatenatingExtractor(), policy)
    for parameter in extractor.module.parameters():
        parameter.data = parameter.data.contiguous()  # fused Adam ignores strides
    return extractor


def count_policy_multiplications(policy: ActorCriticPolicy, extractor: CriticExtractor) -> int:
    """Return an estimate of the policy's multiplications per row: its extractors', and one for each other weight.

    :param policy: The policy.
    :param extractor: The result of ``create_critic_extractor``.
    """
    other_parameters = [parameter for name, parameter in policy.named_parameters() if "features_extractor" not in name]
    extractor_count = 1 if policy.share_features_extractor else 2
    return _count_weights(other_parameters) + extractor_count * extractor.multiplication_count


def _count_weights(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters if not nn.parameter.is_lazy(parameter))


def _measure_extractor(module: nn.Module, policy: ActorCriticPolicy) -> CriticExtractor:
    space = policy.observation_space
    zeros = map_tensors(lambda shape: th.zeros(PROBE_ROW_COUNT, *shape, device=policy.device), get_obs_shape(space))
    observations = preprocess_obs(zeros, space, policy.normalize_images)
    with th.no_grad():
        features = module(observations)
    if len(features) != PROBE_ROW_COUNT:
        raise ValueError("The features do not have one row per observation")
    # The counter misses fused kernels, of which torch uses more without gradients, and it fails on some modules.
    counter = FlopCounterMode(display=False)
    with suppress(Exception), th.enable_grad(), counter:
        module(observations)
    weight_count = _count_weights(module.parameters())
    multiplication_count = max(counter.get_total_flops() // 2 // PROBE_ROW_COUNT, weight_count)
    return CriticExtractor(module, features.flatten(1).shape[1], multiplication_count)
