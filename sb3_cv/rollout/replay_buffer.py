"""The critic's replay buffer: one ring of raw ``Transitions`` on the device, for any number of environments."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import psutil
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape

from sb3_cv.batches import PolicyInput, Transitions, list_tensors, map_tensors, select_rows
from sb3_cv.estimators.outliers import compute_typical_magnitude

RECURRENCE_COUNT = 4  # rollouts in which a reward magnitude must occur to count as recurring
RECORDED_PART_SIZE = 1024


class ReplayBuffer:
    """Holds the newest rows. The storage is allocated by the first ``add_transitions``.

    :param observation_space: The policy's observation space. Floating-point observations are stored as float32.
    :param action_space: The policy's action space.
    :param max_rows: The limit on the number of rows.
    :param max_bytes: The limit on the size of the storage.
    :param device: The device of the storage.
    :param extra_inputs: The columns of the inputs other than the observations, with no rows.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        max_rows: int,
        max_bytes: int,
        device: th.device,
        extra_inputs: PolicyInput | None = None,
    ) -> None:
        self.device = device
        self.storage = _create_empty_transitions(observation_space, action_space)
        if extra_inputs is not None:
            inputs = replace(extra_inputs, observations=self.storage.inputs.observations)
            self.storage = replace(self.storage, inputs=inputs)
        row_bytes = sum(column.itemsize * math.prod(column.shape[1:]) for column in list_tensors(self.storage))
        self.capacity = min(max_rows, max_bytes // row_bytes)
        if self.capacity < 2:
            raise ValueError(f"replay_bytes={max_bytes} is too small: one step takes {row_bytes:,} bytes")
        self.byte_count = self.capacity * row_bytes
        self.row_count = 0
        self.write_index = 0
        self._largest_magnitudes = th.zeros(RECURRENCE_COUNT, device=device)  # descending
        # A host copy, so that sampling can select the transitions without a device synchronization.
        self._is_transition = np.zeros(0, bool)

    def __len__(self) -> int:
        return self.row_count

    size = __len__  # the name in SB3's buffers

    @property
    def recurring_reward_magnitude(self) -> th.Tensor:
        """The largest reward magnitude that is typical of one added rollout, or has been reached in several."""
        return self._largest_magnitudes[-1]

    def check_memory(self) -> None:
        """Raise ``ValueError`` if the storage exceeds the device's total memory."""
        if self.device.type == "cuda":
            total_bytes = th.cuda.get_device_properties(self.device).total_memory
        else:
            total_bytes = psutil.virtual_memory().total
        if self.byte_count > total_bytes:
            raise ValueError(
                f"The replay buffer would take {self.byte_count / 1e9:,.1f} GB, and device '{self.device}' has "
                f"{total_bytes / 1e9:,.1f} GB: lower replay_size or replay_bytes"
            )

    def add_transitions(self, transitions: Transitions) -> None:
        """Append rows, and overwrite the oldest if the buffer is full.

        :param transitions: Raw rows. The last one needs no next state, so no trace crosses the write position.
        """
        if not len(self.storage):
            self.storage = map_tensors(self._allocate_column, self.storage)
            self._is_transition = np.zeros(self.capacity, bool)
        transitions = select_rows(transitions, slice(-self.capacity, None))
        map_tensors(self._write_column, self.storage, transitions)
        self._write_column(self._is_transition, transitions.is_transition.cpu().numpy())
        self._record_reward_magnitudes(transitions.total_rewards.to(self.device))
        self.write_index = (self.write_index + len(transitions)) % self.capacity
        self.row_count = min(self.row_count + len(transitions), self.capacity)

    def add_recorded_transitions(self, transitions: Transitions, rollout_size: int = RECORDED_PART_SIZE) -> None:
        """Append the rows of many rollouts, in parts of a rollout's size, by which outliers are counted.

        :param transitions: As for ``add_transitions``.
        :param rollout_size: The rows per part.
        """
        for start in range(0, len(transitions), rollout_size):
            self.add_transitions(select_rows(transitions, slice(start, start + rollout_size)))

    def accept_repeated_rewards(self, rewards: th.Tensor) -> None:
        """Count each reward as an occurrence of its magnitude, as if each came from a rollout of its own.

        :param rewards: [N], of logged data, whose few episodes may hold many rare rewards.
        """
        magnitudes = th.cat([rewards.abs().to(self.device), th.zeros_like(self._largest_magnitudes)])
        self._largest_magnitudes = self._largest_magnitudes.maximum(magnitudes.topk(RECURRENCE_COUNT).values)

    def clear_transitions(self) -> None:
        """Discard all rows, and keep the storage."""
        self.row_count = 0
        self._largest_magnitudes.zero_()

    def copy_transitions(self, indices_from_oldest: np.ndarray | None = None) -> Transitions:
        """Return a copy of rows.

        :param indices_from_oldest: The rows to copy. The default is all, oldest first.
        """
        if indices_from_oldest is None:
            indices_from_oldest = np.arange(len(self))
        indices = self._get_storage_indices(indices_from_oldest)
        return select_rows(self.storage, th.as_tensor(indices, device=self.storage.rewards.device))

    def sample_segments(
        self, rng: np.random.Generator, length: int, segment_count: int, recent_count: int, recent_row_count: int
    ) -> tuple[Transitions, np.ndarray]:
        """Return segments of consecutive rows, [length · segment_count], and their ``is_transition`` on the host.

        The rows are ordered by time first. A segment that passes the newest row continues at the oldest.

        :param rng: The source of the start indices.
        :param length: The rows per segment.
        :param segment_count: The number of segments.
        :param recent_count: How many of the segments are adjacent within the newest rows. The others are uniform.
        :param recent_row_count: How many rows count as the newest.
        """
        starts = rng.integers(len(self), size=segment_count)
        recent_row_count = min(recent_row_count, len(self))
        offsets = (rng.integers(recent_row_count) + np.arange(recent_count) * length) % recent_row_count
        starts[:recent_count] = len(self) - recent_row_count + offsets
        indices = self._get_storage_indices((starts + np.arange(length)[:, None]).ravel() % len(self))
        return select_rows(self.storage, th.as_tensor(indices, device=self.device)), self._is_transition[indices]

    def _record_reward_magnitudes(self, rewards: th.Tensor) -> None:
        """Count a rollout's largest magnitude once, however often it occurs, and its typical one as recurring."""
        typical_magnitudes = compute_typical_magnitude(rewards).expand(RECURRENCE_COUNT)
        candidates = th.cat([self._largest_magnitudes, rewards.abs().max()[None], typical_magnitudes])
        self._largest_magnitudes = candidates.topk(RECURRENCE_COUNT).values

    def _get_storage_indices(self, indices_from_oldest: np.ndarray) -> np.ndarray:
        return (self.write_index - len(self) + indices_from_oldest) % self.capacity

    def _allocate_column(self, column: th.Tensor) -> th.Tensor:
        return th.empty(self.capacity, *column.shape[1:], dtype=column.dtype, device=self.device)

    def _write_column(self, column: Any, rows: Any) -> None:
        rows_before_wrap = min(len(rows), self.capacity - self.write_index)
        column[self.write_index : self.write_index + rows_before_wrap] = rows[:rows_before_wrap]
        column[: len(rows) - rows_before_wrap] = rows[rows_before_wrap:]


def _create_empty_transitions(observation_space: spaces.Space, action_space: spaces.Space) -> Transitions:
    def create_observation_column(space: Any) -> th.Tensor:
        dtype = np.float32 if space.dtype.kind == "f" else space.dtype
        shape: Any = get_obs_shape(space)
        return th.from_numpy(np.zeros((0, *shape), dtype))

    if isinstance(observation_space, spaces.Dict):
        observations: Any = {key: create_observation_column(space) for key, space in observation_space.items()}
    else:
        observations = create_observation_column(observation_space)
    return Transitions(
        inputs=PolicyInput(observations=observations),
        actions=th.zeros(0, get_action_dim(action_space), dtype=th.float32),
        log_probs=th.zeros(0, dtype=th.float32),
        rewards=th.zeros(0, dtype=th.float32),
        reward_offsets=th.zeros(0, dtype=th.float32),
        is_transition=th.zeros(0, dtype=th.bool),
        terminated=th.zeros(0, dtype=th.bool),
    )
