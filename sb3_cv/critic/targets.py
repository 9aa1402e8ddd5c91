"""Refreshes: sets of Retrace targets on segments from the replay buffer."""

from dataclasses import dataclass, replace

import numpy as np
import torch as th

from sb3_cv.batches import Observations, Transitions, map_tensors, select_rows
from sb3_cv.config import Config
from sb3_cv.critic.network import QNetwork
from sb3_cv.estimators.distributions import Distribution
from sb3_cv.estimators.expectations import estimate_expected_q
from sb3_cv.estimators.returns import center_errors, compute_retrace_targets
from sb3_cv.policies.adapters import PolicyAdapter
from sb3_cv.rollout.builder import Rollout
from sb3_cv.rollout.replay_buffer import ReplayBuffer

SEGMENT_LENGTH = 32  # rows in a replayed segment, and so the longest trace
BURN_IN_LENGTH = 8  # of those rows, in which a recurrent policy recovers from a state that older weights computed
# Gradient steps on one set of targets. With a small budget there are fewer, so that the targets stay recent.
MIN_UPDATES_PER_REFRESH = 4
MAX_UPDATES_PER_REFRESH = 32
MAX_TARGETS_PER_ROW = 4  # bounds the memory of a refresh by the data in the replay buffer
# Of the segments, which come from the newest rows. With a small budget it is higher, so that new samples are seen.
MIN_RECENT_FRACTION = 0.25
MAX_RECENT_FRACTION = 0.75
MIN_RECENT_ROWS = 1024  # the newest rows are these or the newest rollout, whichever is longer
# Of γ · (1 − the termination rate). Up to it, Q's level converges quickly, and centering only makes the level follow
# the one-step errors, which are biased where the observation omits part of the state.
MAX_UNCENTERED_DISCOUNT = 0.99
OUTLIER_RATIO = 10.0  # to the largest reward magnitude that has occurred repeatedly


@dataclass(frozen=True, slots=True, kw_only=True)
class RefreshPlan:
    """The sizes of each refresh after one rollout.

    :param step_count: The gradient steps on its targets.
    :param segment_count: Its segments.
    :param recent_segment_count: Those that come from the newest rows.
    :param recent_row_count: How many rows count as the newest.
    """

    step_count: int
    segment_count: int
    recent_segment_count: int
    recent_row_count: int


def plan_refreshes(network: QNetwork, replay_buffer: ReplayBuffer, rollout: Rollout, config: Config) -> RefreshPlan:
    """Return the sizes that suit the budget.

    :param network: The critic.
    :param replay_buffer: The data, which includes ``rollout``.
    :param rollout: The newest rollout.
    :param config: The iteration's options.
    """
    recent_row_count = max(len(rollout.transitions), MIN_RECENT_ROWS)
    due_step_count = int(config["critic_updates_per_step"] * max(len(rollout.sample_indices), MIN_RECENT_ROWS))
    step_count = min(max(due_step_count, MIN_UPDATES_PER_REFRESH), MAX_UPDATES_PER_REFRESH)
    if config["critic_updates_per_step"] == 0:  # the steps are then those of a diagnostic's own count
        step_count = MAX_UPDATES_PER_REFRESH
    targets_per_step = config["critic_batch_size"] / network.sizes.epochs_per_refresh
    target_count = min(int(step_count * targets_per_step), MAX_TARGETS_PER_ROW * len(replay_buffer))
    segment_count = max(target_count // SEGMENT_LENGTH, 1)
    recent_fraction = recent_row_count / (max(due_step_count, 1) * targets_per_step)
    recent_fraction = min(max(recent_fraction, MIN_RECENT_FRACTION), MAX_RECENT_FRACTION)
    return RefreshPlan(
        step_count=step_count,
        segment_count=segment_count,
        recent_segment_count=int(recent_fraction * segment_count),
        recent_row_count=recent_row_count,
    )


@th.no_grad()
def sample_targets(
    network: QNetwork,
    replay_buffer: ReplayBuffer,
    plan: RefreshPlan,
    rollout: Rollout,
    adapter: PolicyAdapter,
    config: Config,
    rng: np.random.Generator,
    generator: th.Generator,
) -> tuple[Observations, th.Tensor, th.Tensor]:
    """Return the preprocessed inputs, the encoded actions and the raw targets of one refresh.

    Where the targets are centered, Q is shifted by their common offset.

    :param network: The critic.
    :param replay_buffer: The data.
    :param plan: The sizes.
    :param rollout: The newest rollout, which supplies the normalization and the discount factor.
    :param adapter: The current policy, whose Q is estimated.
    :param config: The iteration's options.
    :param rng: The source of the segments.
    :param generator: The source of the next actions.
    """
    segments, is_transition = replay_buffer.sample_segments(
        rng, SEGMENT_LENGTH, plan.segment_count, plan.recent_segment_count, plan.recent_row_count
    )
    segments = _clip_outlier_rewards(rollout.normalizer.normalize_transitions(segments), replay_buffer)
    distribution, policy_features = evaluate_policy_on_segments(adapter, segments, network.uses_policy_features)
    actions = adapter.encode_actions(segments.actions)
    inputs = network.preprocess_inputs(segments.inputs, policy_features)
    features = network.encode_detached_inputs(inputs)
    output = estimate_expected_q(network.compute_q_values, features, actions, distribution, 1, generator)

    def unflatten_time(column: th.Tensor) -> th.Tensor:
        return column.unflatten(0, (SEGMENT_LENGTH, plan.segment_count))

    q_values = unflatten_time(output.q_values)
    expected_q = unflatten_time(output.expected_q)
    log_probs = unflatten_time(distribution.compute_log_probs(actions))
    gamma = rollout.trajectories.gamma
    critic_lambda = config["critic_lambda"]
    segment_grid = map_tensors(unflatten_time, segments)  # [T, segment]
    target_offset: th.Tensor | float = 0.0
    if gamma > MAX_UNCENTERED_DISCOUNT and not network.action_encoder.is_discrete:
        trace_length = 1 / max(1 - gamma * critic_lambda, 1 / SEGMENT_LENGTH)
        segment_grid, target_offset = center_errors(
            q_values,
            expected_q,
            segment_grid,
            gamma=gamma,
            trace_length=trace_length,
            max_uncentered_discount=MAX_UNCENTERED_DISCOUNT,
        )
    targets = compute_retrace_targets(
        q_values, expected_q, log_probs, segment_grid, gamma=gamma, critic_lambda=critic_lambda
    )
    targets += target_offset
    network.popart.mean += target_offset  # exact, whereas gradient steps toward it would disturb the rest of Q
    is_target = is_transition[: -plan.segment_count].copy()  # the last row of a segment has no next state
    if segments.inputs.memory is not None:
        is_target[: BURN_IN_LENGTH * plan.segment_count] = False
    indices = th.as_tensor(np.flatnonzero(is_target), device=actions.device)
    return select_rows(inputs, indices), actions[indices], targets.flatten()[indices]


def evaluate_policy_on_segments(
    adapter: PolicyAdapter, segments: Transitions, keeps_features: bool
) -> tuple[Distribution, th.Tensor | None]:
    """Return the policy's detached outputs. A recurrent one runs along each segment, from its first stored state.

    :param adapter: The policy.
    :param segments: Rows that are ordered by time first.
    :param keeps_features: As for ``compute_detached_outputs``.
    """
    if segments.inputs.memory is None:
        return adapter.compute_detached_outputs(segments.inputs, segments.actions, keeps_features)
    order = th.arange(len(segments), device=segments.actions.device).view(SEGMENT_LENGTH, -1).T.flatten()
    rows = select_rows(segments, order)  # one segment after another
    ends_sequence = ~rows.is_transition | rows.terminated
    ends_sequence[SEGMENT_LENGTH - 1 :: SEGMENT_LENGTH] = True
    assert rows.inputs.memory is not None
    memory = replace(rows.inputs.memory, step_ids=(1 + ends_sequence.roll(1)).cumsum(0))
    inputs = replace(rows.inputs, memory=memory)
    distribution, features = adapter.compute_detached_outputs(inputs, rows.actions, keeps_features)
    inverse_order = order.argsort()
    return distribution[inverse_order], select_rows(features, inverse_order)


def _clip_outlier_rewards(segments: Transitions, replay_buffer: ReplayBuffer) -> Transitions:
    """Clip isolated extreme rewards, which would dominate PopArt's scale for as long as they are replayed.

    The limit follows the data, so a rare reward is replayed in full once its magnitude has occurred in a few rollouts.
    """
    recurring_magnitude = replay_buffer.recurring_reward_magnitude
    limit = th.where(recurring_magnitude > 0, OUTLIER_RATIO * recurring_magnitude, th.inf)
    rewards = segments.total_rewards.clamp(-limit, limit)
    return replace(segments, rewards=rewards, reward_offsets=th.zeros_like(rewards))
