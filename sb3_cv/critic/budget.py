"""The critic's share of the computation, from shapes and validation errors. It reads no clock, so a seed gives one run.

Costs are in nominal microseconds of one CPU core. Only their ratios matter.
"""

import math
from dataclasses import dataclass

MULTIPLICATIONS_PER_COST = 25_000
ELEMENTS_PER_COST = 250  # of an observation that is replayed and normalized
PASS_COST = 0.5  # of one row in one network, apart from its multiplications
ENV_STEP_COST = 20.0  # a cheap simulator, because the real one's cost is unknown
# The overheads of Python and of torch's dispatch.
PARENT_VECTOR_STEP_COST = 450.0
PARENT_MINIBATCH_COST = 2800.0
CRITIC_MINIBATCH_COST = 300.0
# The critic gets about the overhead that the fast paths save, and a fraction of the parent's remaining cost.
OVERHEAD_SHARE = 0.6
ARITHMETIC_SHARE = 0.25
MIN_SHARE_FACTOR = 0.5
MAX_SHARE_FACTOR = 2.5

BATCH_SIZE = 256
MAX_BATCH_SIZE = 4096
UPDATES_PER_LARGE_ROLLOUT = 256  # at least; beyond twice as many, the batch grows
EPOCHS_PER_REFRESH = 2  # how often the gradient steps use each target
EPOCHS_PER_EXPENSIVE_REFRESH = 4  # where a target needs a pass of the policy's features extractor
# The rows that the critic trains on for each new sample. The policy changes only once per rollout, so for a larger
# rollout than this one, the maximum decreases with the square root of its size.
MIN_ROWS_PER_SAMPLE = 1.0
MAX_ROWS_PER_SAMPLE = 32.0
LARGE_ROLLOUT_SIZE = 4096


@dataclass(frozen=True, slots=True, kw_only=True)
class ParentWork:
    """What the parent algorithm would compute with the same arguments.

    :param env_count: The number of environments.
    :param rollout_size: The model's steps per rollout, of all environments together.
    :param epoch_count: The forward and backward passes of the policy per sample.
    :param minibatches_per_sample: The gradient steps per sample.
    """

    env_count: int
    rollout_size: int
    epoch_count: float
    minibatches_per_sample: float


@dataclass(frozen=True, slots=True, kw_only=True)
class NetworkSizes:
    """The size of one row's computation.

    :param policy_multiplications: Of the actor and the value function.
    :param critic_multiplications: Of the critic's own layers.
    :param observation_size: The number of elements that the critic reads.
    :param epochs_per_refresh: How often the gradient steps use each target.
    """

    policy_multiplications: int
    critic_multiplications: int
    observation_size: int
    epochs_per_refresh: int


def compute_share_factor(explained_variance: float, predictive_power: float) -> float:
    """Return the factor of the critic's share: above 1 while it is inaccurate on new data, and below 1 once it is not.

    :param explained_variance: The fraction of GAE's variance that it removes.
    :param predictive_power: From 0 to 1. A critic that finds no effect of the actions gains nothing from more training.
    """
    factor = max(MAX_SHARE_FACTOR * (1 - explained_variance), MIN_SHARE_FACTOR)
    return min(factor, 1 + (MAX_SHARE_FACTOR - 1) * predictive_power)


def compute_rows_per_sample(work: ParentWork | None, sizes: NetworkSizes, share_factor: float = 1.0) -> float:
    """Return how many rows the critic trains on for each new sample.

    :param work: The parent's computation, or ``None`` for no limit on the cost.
    :param sizes: The networks.
    :param share_factor: The result of ``compute_share_factor``.
    """
    if work is None:
        return MAX_ROWS_PER_SAMPLE
    policy_cost = PASS_COST + sizes.policy_multiplications / MULTIPLICATIONS_PER_COST
    critic_cost = PASS_COST + sizes.critic_multiplications / MULTIPLICATIONS_PER_COST
    overhead = PARENT_VECTOR_STEP_COST / work.env_count + PARENT_MINIBATCH_COST * work.minibatches_per_sample
    arithmetic = ENV_STEP_COST + (1 + 3 * work.epoch_count) * policy_cost  # a backward pass costs two forward passes
    # The critic's two evaluations of a rollout come first.
    available_cost = OVERHEAD_SHARE * overhead + ARITHMETIC_SHARE * arithmetic - policy_cost - 2 * critic_cost
    target_cost = policy_cost + 1.5 * critic_cost + sizes.observation_size / ELEMENTS_PER_COST
    row_cost = CRITIC_MINIBATCH_COST / BATCH_SIZE + 2.5 * critic_cost + target_cost / sizes.epochs_per_refresh
    max_rows = MAX_ROWS_PER_SAMPLE * min(math.sqrt(LARGE_ROLLOUT_SIZE / work.rollout_size), 1.0)
    return max(min(share_factor * available_cost / row_cost, max_rows), MIN_ROWS_PER_SAMPLE)


def compute_batch_size(rows_per_rollout: float) -> int:
    """Return the critic's batch size for a large rollout, a power of two.

    :param rows_per_rollout: The rows that the critic trains on after each rollout.
    """
    batch_size = 2 ** math.floor(math.log2(rows_per_rollout / UPDATES_PER_LARGE_ROLLOUT))
    return int(min(max(batch_size, BATCH_SIZE), MAX_BATCH_SIZE))


def resolve_budget(
    updates_per_step: float | str,
    batch_size: int | str,
    work: ParentWork | None,
    sizes: NetworkSizes,
    share_factor: float = 1.0,
) -> tuple[float, int]:
    """Return the values of ``critic_updates_per_step`` and ``critic_batch_size``.

    :param updates_per_step: That option, a number or ``"auto"``.
    :param batch_size: That option, a number or ``"auto"``.
    :param work: As for ``compute_rows_per_sample``.
    :param sizes: The networks.
    :param share_factor: As for ``compute_rows_per_sample``.
    """
    if not isinstance(updates_per_step, str):
        return updates_per_step, BATCH_SIZE if isinstance(batch_size, str) else batch_size
    rows_per_sample = compute_rows_per_sample(work, sizes, share_factor)
    if isinstance(batch_size, str):
        batch_size = BATCH_SIZE
        if work is not None and work.rollout_size > LARGE_ROLLOUT_SIZE:
            batch_size = compute_batch_size(rows_per_sample * work.rollout_size)
        return rows_per_sample / batch_size, batch_size
    return rows_per_sample / BATCH_SIZE, batch_size
