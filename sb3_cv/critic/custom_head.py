"""A user's module as the critic's head."""

import pkgutil
from collections.abc import Mapping
from typing import Any

import torch as th
from torch import nn

from sb3_cv.critic.heads import QHead
from sb3_cv.critic.losses import HeadOutput

PROBE_ROW_COUNT = 3


class CustomHead(QHead):
    """Adds to the module an affine map, in which PopArt preserves Q, and one expected error for all rows.

    For discrete actions the module returns the value of each category, so that Q is affine in the one-hot action.

    :param critic_class: The option of that name.
    :param critic_kwargs: The option of that name.
    :param feature_size: F.
    :param action_size: A.
    :param is_discrete: Whether the actions are discrete.
    """

    def __init__(
        self,
        critic_class: Any,
        critic_kwargs: Mapping[str, Any],
        feature_size: int,
        action_size: int,
        is_discrete: bool,
    ) -> None:
        super().__init__()
        self.is_discrete = is_discrete
        self.scale = nn.Parameter(th.ones(()))
        self.shift = nn.Parameter(th.zeros(()))
        self.log_error = nn.Parameter(th.zeros(()))
        self.module = resolve_critic_class(critic_class)(feature_size, action_size, **critic_kwargs).eval()
        self._check_module(feature_size, action_size)

    def forward(self, features: th.Tensor, actions: th.Tensor) -> HeadOutput:
        if self.is_discrete:
            q_values = (self.module(features) * actions).sum(-1)
        else:
            repeated_features = features.expand(*actions.shape[:-1], -1).flatten(0, -2)
            q_values = self.module(repeated_features, actions.flatten(0, -2)).reshape(actions.shape[:-1])
        return HeadOutput(self.scale * q_values + self.shift, self.log_error.expand_as(q_values))

    def rescale_output(self, factor: th.Tensor, offset: th.Tensor) -> None:
        self.scale.mul_(factor)
        self.shift.mul_(factor).add_(offset)

    @th.enable_grad()
    def _check_module(self, feature_size: int, action_size: int) -> None:
        features = th.zeros(PROBE_ROW_COUNT, feature_size)
        actions = th.zeros(PROBE_ROW_COUNT, action_size, requires_grad=True)
        arguments = (features,) if self.is_discrete else (features, actions)
        contract = "forward(features) -> [N, action_size]" if self.is_discrete else "forward(features, actions) -> [N]"
        message = f"For these actions, critic_class={type(self.module).__name__} must implement {contract}"
        try:
            output = self.module(*arguments)
        except TypeError as error:
            raise ValueError(f"{message}: {error}") from error
        shapes = [actions.shape] if self.is_discrete else [(PROBE_ROW_COUNT,), (PROBE_ROW_COUNT, 1)]
        if not isinstance(output, th.Tensor) or output.shape not in shapes:
            found = list(output.shape) if isinstance(output, th.Tensor) else type(output).__name__
            raise ValueError(f"{message}: for N = {PROBE_ROW_COUNT} it returned {found}")
        if not self.is_discrete and not _depends_on(output, actions):
            raise ValueError(f"{message}: its result has no gradient in the actions")


def resolve_critic_class(critic_class: Any) -> type[nn.Module]:
    """Return the class that the option stands for.

    :param critic_class: A class, or its path as ``"module:Name"``.
    """
    resolved_class = critic_class
    if isinstance(critic_class, str):
        try:
            resolved_class = pkgutil.resolve_name(critic_class)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(
                f"critic_class={critic_class!r} cannot be imported ({error}): "
                "pass the class as critic_class, or control_variate=None for no critic"
            ) from error
    if not isinstance(resolved_class, type) or not issubclass(resolved_class, nn.Module):
        raise ValueError(f"critic_class={critic_class!r} is not a subclass of torch.nn.Module")
    return resolved_class


def _depends_on(output: th.Tensor, inputs: th.Tensor) -> bool:
    return output.requires_grad and th.autograd.grad(output.sum(), inputs, allow_unused=True)[0] is not None
