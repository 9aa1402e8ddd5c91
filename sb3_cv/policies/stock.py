"""SB3's own policies, to which the fast paths apply."""

from typing import Any

from sb3_contrib.common.maskable import distributions as masked
from sb3_contrib.common.maskable import policies as maskable
from sb3_contrib.common.recurrent import policies as recurrent
from stable_baselines3.common import distributions as sb3
from stable_baselines3.common.policies import ActorCriticCnnPolicy, ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor, NatureCNN
from torch import nn

from sb3_cv.torch_support.cuda_graphs import has_outside_autograd_use
from sb3_cv.torch_support.fused_adam import create_fused_step
from sb3_cv.torch_support.inspection import is_unmodified_instance

_FEEDFORWARD_CLASSES = (
    *(ActorCriticPolicy, ActorCriticCnnPolicy, MultiInputActorCriticPolicy),
    maskable.MaskableActorCriticPolicy,
    maskable.MaskableActorCriticCnnPolicy,
    maskable.MaskableMultiInputActorCriticPolicy,
)
_RECURRENT_CLASSES = (
    recurrent.RecurrentActorCriticPolicy,
    recurrent.RecurrentActorCriticCnnPolicy,
    recurrent.RecurrentMultiInputActorCriticPolicy,
)
STOCK_POLICY_CLASSES = (*_FEEDFORWARD_CLASSES, *_RECURRENT_CLASSES)
_STOCK_DISTRIBUTION_CLASSES = (
    sb3.DiagGaussianDistribution,
    sb3.StateDependentNoiseDistribution,
    sb3.CategoricalDistribution,
    sb3.MultiCategoricalDistribution,
    sb3.BernoulliDistribution,
    masked.MaskableCategoricalDistribution,
    masked.MaskableMultiCategoricalDistribution,
    masked.MaskableBernoulliDistribution,
)
# Modules whose passes only launch kernels. A user's module may branch on a tensor or count its calls.
_RECORDABLE_CLASSES = (
    *_FEEDFORWARD_CLASSES,
    *(MlpExtractor, FlattenExtractor, CombinedExtractor, NatureCNN),
    *(nn.Sequential, nn.ModuleDict, nn.Flatten, nn.Identity, nn.Linear, nn.Conv2d),
    *(nn.Tanh, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish),
)


def is_stock_policy(policy: ActorCriticPolicy) -> bool:
    """Return whether SB3's own code maps the policy's features to actions. The features extractor may be custom.

    :param policy: The policy.
    """
    return is_unmodified_instance(policy, *_FEEDFORWARD_CLASSES) and _has_stock_heads(policy)


def is_stock_recurrent_policy(policy: ActorCriticPolicy) -> bool:
    """Return what ``is_stock_policy`` does, for sb3-contrib's recurrent policies.

    :param policy: The policy.
    """
    return is_unmodified_instance(policy, *_RECURRENT_CLASSES) and _has_stock_heads(policy)


def is_recordable_policy(policy: ActorCriticPolicy) -> bool:
    """Return whether a gradient step on the policy runs no code of the user's, so that a CUDA graph can replay it.

    :param policy: The policy.
    """
    return (
        is_stock_policy(policy)
        and all(is_unmodified_instance(module, *_RECORDABLE_CLASSES) for module in policy.modules())
        and create_fused_step(policy.optimizer) is not None
        and not has_outside_autograd_use(policy.parameters())
    )


def _has_stock_heads(policy: Any) -> bool:
    has_stock_distribution = is_unmodified_instance(policy.action_dist, *_STOCK_DISTRIBUTION_CLASSES)
    return has_stock_distribution and is_unmodified_instance(policy.mlp_extractor, MlpExtractor)
