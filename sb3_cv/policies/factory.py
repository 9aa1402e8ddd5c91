"""The choice of a policy's adapter."""

from typing import Any

from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy

from sb3_cv.policies.adapters import GetDistributionAdapter, MaskableAdapter, PolicyAdapter, StockPolicyAdapter
from sb3_cv.policies.recurrent import RecurrentAdapter
from sb3_cv.policies.stock import is_stock_policy


def create_policy_adapter(policy: Any, uses_get_distribution: bool = False) -> PolicyAdapter:
    """Return the fastest adapter for the policy in its current state.

    :param policy: The policy. A hook or a replaced method that is added later needs a new adapter.
    :param uses_get_distribution: Whether the parent algorithm calls ``get_distribution``, not ``evaluate_actions``.
    """
    if is_stock_policy(policy):
        return StockPolicyAdapter(policy)
    if isinstance(policy, RecurrentActorCriticPolicy):
        return RecurrentAdapter(policy)
    if isinstance(policy, MaskableActorCriticPolicy):
        return MaskableAdapter(policy)
    return GetDistributionAdapter(policy) if uses_get_distribution else PolicyAdapter(policy)
