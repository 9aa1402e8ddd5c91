"""A direct test of logged rewards. The critics' residuals cannot replace it, because wrong rewards may flatten Q."""

import numpy as np
import torch as th

from sb3_cv.batches import Transitions, map_tensors, select_rows
from sb3_cv.critic.control_variate import ControlVariate
from sb3_cv.critic.network import QNetwork
from sb3_cv.policies.adapters import PolicyAdapter
from sb3_cv.rollout.builder import Rollout

MAX_LOGGED_ROWS = 4096
MAX_EARLIER_ROWS = 1024
QUERY_ROW_COUNT = 500  # the newest rows of each comparison, which runs after every twice as many samples
RELATIVE_TOLERANCE = 0.01  # of a reward's magnitude, for logs with few digits
# With fewer, data that lies on one side of a step in the reward would predict worse for the states on the other side.
NEIGHBOR_COUNT = 8
DISTANCE_JITTER = 0.01  # breaks ties, so that equal states do not all depend on the same few noisy rewards
# The logged rewards are wrong if they predict worse this many times as often as better, and for this share of queries.
MAX_WORSE_RATIO = 3
MIN_WORSE_FRACTION = 0.1


class RewardCheck:
    """A sign test of how well the nearest logged and the nearest collected state-action pairs predict a new reward.

    It counts only the rewards whose logged neighbors are the nearer ones. If both sources have the same smooth reward
    function, those then predict better at least as often as worse. It cannot detect faults in rare rewards.

    :param transitions: The raw logged rows.
    """

    def __init__(self, transitions: Transitions) -> None:
        self.logged_rows = _subsample_transitions(transitions, MAX_LOGGED_ROWS)
        self.untested_sample_count = 0
        self.query_count = 0
        self.better_count = 0
        self.worse_count = 0

    @property
    def has_failed(self) -> bool:
        """Whether the logged rewards contradict the environment's."""
        return self.worse_count > max(MAX_WORSE_RATIO * self.better_count, MIN_WORSE_FRACTION * self.query_count)

    def add_rollout(self, rollout: Rollout, adapter: PolicyAdapter, control: ControlVariate) -> None:
        """Count the better and the worse predictions of the newest rewards, if enough samples are untested.

        :param rollout: The newest rollout.
        :param adapter: The current policy.
        :param control: The critic without the logged data, after its training on ``rollout``.
        """
        self.untested_sample_count += len(rollout.sample_indices)
        replay_buffer = control.replay_buffer
        if self.untested_sample_count < 2 * QUERY_ROW_COUNT or len(replay_buffer) < 2 * NEIGHBOR_COUNT:
            return
        row_count = min(self.untested_sample_count, len(replay_buffer))
        self.untested_sample_count = 0
        boundary = len(replay_buffer) - row_count // 2
        query_indices = _select_indices(boundary, len(replay_buffer), QUERY_ROW_COUNT)
        earlier_indices = _select_indices(0, boundary, MAX_EARLIER_ROWS)
        sources = [*map(replay_buffer.copy_transitions, (query_indices, earlier_indices)), self.logged_rows]
        queries, earlier, logged = (_encode_rows(rows, rollout, adapter, control.network) for rows in sources)
        if min(len(queries), len(earlier), len(logged)) < NEIGHBOR_COUNT:
            return
        logged_distances, logged_errors = _predict_rewards(queries, logged)
        earlier_distances, earlier_errors = _predict_rewards(queries, earlier)
        differences = logged_errors - earlier_errors
        is_counted = (logged_distances <= earlier_distances) & (
            differences.abs() > RELATIVE_TOLERANCE * queries[:, -1].abs()
        )
        self.query_count += max(len(queries), QUERY_ROW_COUNT)
        self.better_count += int((is_counted & (differences < 0)).sum())
        self.worse_count += int((is_counted & (differences > 0)).sum())


def _select_indices(start: int, stop: int, max_count: int) -> np.ndarray:
    """Return a fixed pseudorandom subset, because a regular stride could equal the episodes' length."""
    return start + np.random.default_rng(0).choice(stop - start, min(max_count, stop - start), replace=False)


def _subsample_transitions(transitions: Transitions, max_count: int) -> Transitions:
    return select_rows(transitions, th.as_tensor(_select_indices(0, len(transitions), max_count)))


@th.no_grad()
def _encode_rows(rows: Transitions, rollout: Rollout, adapter: PolicyAdapter, network: QNetwork) -> th.Tensor:
    """Return the critic's features, its action inputs and the reward of each transition, [N, F + A + 1]."""
    rows = rollout.normalizer.normalize_transitions(map_tensors(lambda column: column.to(adapter.policy.device), rows))
    policy_features = None
    if network.uses_policy_features:
        _, policy_features = adapter.compute_detached_outputs(rows.inputs, rows.actions, True)
    features = network.compute_features(rows.inputs, policy_features)
    actions = network.action_encoder(adapter.encode_actions(rows.actions))
    return th.cat([features, actions, rows.total_rewards[:, None]], 1)[rows.is_transition]


def _predict_rewards(queries: th.Tensor, references: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """Return the mean distance to each query's nearest references, and the least error of their rewards, [N]."""
    distances = th.cdist(queries[:, :-1], references[:, :-1])
    distances += DISTANCE_JITTER * th.rand(distances.shape, generator=th.Generator().manual_seed(0)).to(distances)
    distances, indices = distances.topk(NEIGHBOR_COUNT, largest=False)
    return distances.mean(1), (queries[:, -1:] - references[indices, -1]).abs().amin(1)
