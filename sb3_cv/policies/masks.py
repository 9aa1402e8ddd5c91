"""Action masks in sb3-contrib's layout: one entry for each category of each component of the action, [N, A]."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch as th

MASK_MARGIN = 1e4  # a masked logit is finite, because its product with a one-hot 0 would otherwise be NaN


def mask_logits(logits: th.Tensor, action_masks: th.Tensor | None) -> th.Tensor:
    """Return logits that give each masked category a probability of exactly 0, and no gradient.

    A categorical component whose categories are all masked becomes uniform, as in sb3-contrib.

    :param logits: [N, A], or [N, A / 2] for Bernoulli variables.
    :param action_masks: [N, A], true for the valid categories. ``None`` changes nothing.
    """
    if action_masks is None:
        return logits
    if logits.shape[1] != action_masks.shape[1]:
        allows_zero, allows_one = action_masks.unflatten(1, (-1, 2)).unbind(2)
        return th.where(allows_zero == allows_one, logits, th.where(allows_one, MASK_MARGIN, -MASK_MARGIN))
    return th.where(action_masks, logits, -MASK_MARGIN - 2 * logits.detach().abs().amax(1, keepdim=True))


@contextmanager
def apply_action_masks(policy: Any, action_masks: th.Tensor | None) -> Iterator[None]:
    """Mask the output of the policy's ``action_net`` in the enclosed calls.

    :param policy: A policy with discrete actions.
    :param action_masks: As for ``mask_logits``.
    """
    if action_masks is None:
        yield
        return
    with policy.action_net.register_forward_hook(lambda _, __, logits: mask_logits(logits, action_masks)):
        yield
