"""Transitions from outside the model's own training, and their conversion to the replay buffer's rows."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape, is_image_space, maybe_transpose

from sb3_cv.batches import (
    Observations,
    PolicyInput,
    Transitions,
    join_observations,
    list_tensors,
    map_tensors,
    select_rows,
    split_observations,
)
from sb3_cv.policies.adapters import PolicyAdapter
from sb3_cv.rollout.buffers import flatten_steps

UNKNOWN_LOG_PROB = 1e30  # makes Retrace's ratio 0, and so the targets one-step


@dataclass(frozen=True, kw_only=True)
class LoggedData:
    """N transitions, sorted by episode and then by time, as the environment reports them before any normalization.

    :param observations: [N, *observation_shape], or a dictionary of such arrays.
    :param actions: [N, *action_shape], in the environment's units.
    :param rewards: [N].
    :param next_observations: As ``observations``, and before the reset at the end of an episode.
    :param terminations: [N].
    :param truncations: [N], true where an episode or its recording ends without a termination.
    :param log_probs: [N], of the actions under the behavior policy. Without them, the targets are one-step.
    :param action_masks: [N, A], at ``observations``. A model with action masks needs them.
    :param next_action_masks: [N, A], at ``next_observations``. Without them, it omits each truncated transition.
    """

    observations: Observations
    actions: Any
    rewards: Any
    next_observations: Observations
    terminations: Any
    truncations: Any = None
    log_probs: Any = None
    action_masks: Any = None
    next_action_masks: Any = None

    @classmethod
    def from_replay_buffer(cls, buffer: ReplayBuffer) -> Self:
        """Return the contents of the replay buffer of an off-policy SB3 algorithm.

        :param buffer: A ``ReplayBuffer`` or a ``DictReplayBuffer``, whose Box actions are scaled to [−1, 1].
        """
        if not isinstance(buffer, ReplayBuffer):
            raise TypeError(f"buffer must be SB3's ReplayBuffer, not {type(buffer).__module__}.{type(buffer).__name__}")
        steps = np.arange(buffer.pos - buffer.size(), buffer.pos)  # oldest first, and negative before the wrap
        if buffer.optimize_memory_usage:
            steps = steps[int(buffer.full) :]  # the newest next state has overwritten the oldest state

        def read_column(column: np.ndarray, offset: int = 0) -> np.ndarray:
            return flatten_steps(column[(steps + offset) % buffer.buffer_size])

        if not len(steps):
            raise ValueError("The replay buffer is empty")
        observations = map_tensors(read_column, buffer.observations)
        if buffer.optimize_memory_usage:
            next_observations = read_column(buffer.observations, 1)
        else:
            next_observations = map_tensors(read_column, buffer.next_observations)
        actions = read_column(buffer.actions)
        if isinstance(space := buffer.action_space, spaces.Box):
            if np.abs(actions).max() > 1 + 1e-5:
                raise ValueError("The buffer's actions are not scaled to [-1, 1] as SB3's are: pass them as arrays")
            actions = np.ravel(space.low) + (actions + 1) / 2 * np.ravel(space.high - space.low)
        dones = read_column(buffer.dones) > 0
        terminations = dones & (read_column(buffer.timeouts) == 0)
        # Each environment's rows end somewhere, and ``learn`` resets an environment without marking it.
        truncations = dones | _find_gaps(observations, next_observations)
        truncations[len(steps) - 1 :: len(steps)] = True
        return cls(
            observations=observations,
            actions=actions,
            rewards=read_column(buffer.rewards),
            next_observations=next_observations,
            terminations=terminations,
            truncations=truncations,
        )

    @classmethod
    def from_minari(cls, dataset: Any) -> Self:
        """Return the episodes of a Minari dataset.

        :param dataset: The result of ``minari.load_dataset``, or of its ``filter_episodes``.
        """
        if not hasattr(dataset, "iterate_episodes"):
            raise TypeError(f"dataset must be the result of minari.load_dataset, not {type(dataset).__name__}")
        episodes = [
            cls(
                observations=select_rows(episode.observations, slice(-1)),
                actions=episode.actions,
                rewards=episode.rewards,
                next_observations=select_rows(episode.observations, slice(1, None)),
                terminations=episode.terminations,
                truncations=np.arange(len(episode)) == len(episode) - 1,
            )
            for episode in dataset.iterate_episodes()
        ]
        if not episodes:
            raise ValueError("The dataset has no episodes")
        return map_tensors(lambda *columns: np.concatenate(columns), *episodes)


def convert_logged_data(data: LoggedData, adapter: PolicyAdapter, requires_masks: bool) -> Transitions:
    """Return raw rows on the CPU, or raise ``ValueError`` that names the first fault of the data.

    :param data: The transitions.
    :param adapter: The policy, whose spaces they must have.
    :param requires_masks: Whether a policy with masks gets any from its environment.
    """
    policy = adapter.policy
    row_count = len(data.rewards)
    if not row_count:
        raise ValueError("The logged data has no transitions")
    rewards = _read_array("rewards", data.rewards, row_count, ())
    observations = _read_observations("observations", data.observations, row_count, policy.observation_space)
    successors = _read_observations("next_observations", data.next_observations, row_count, policy.observation_space)
    actions = _read_array("actions", data.actions, row_count, policy.action_space.shape or (), policy.action_space)
    if policy.squash_output:
        actions = policy.scale_action(actions)
    terminated = _read_flags("terminations", data.terminations, row_count, ())
    ends_episode = terminated.copy()
    if data.truncations is not None:
        ends_episode |= _read_flags("truncations", data.truncations, row_count, ())
    ends_episode[-1] = True
    if len(gaps := np.flatnonzero(_find_gaps(observations, successors) & ~ends_episode)):
        raise ValueError(
            f"next_observations[{gaps[0]}] differs from observations[{gaps[0] + 1}], and no episode ends there: "
            "sort the rows by episode and time, and set truncations where a recording ends (in all shuffled rows)"
        )
    log_probs = np.full(row_count, UNKNOWN_LOG_PROB)
    if data.log_probs is not None:
        known_log_probs = _read_array("log_probs", data.log_probs, row_count, ())
        if not isinstance(policy.action_space, spaces.Box):
            _check_rows("log_probs", known_log_probs <= 1e-6, "is positive, which no log of a probability is")
        log_probs = log_probs if policy.squash_output else known_log_probs  # replay has those before the squashing

    action_column = th.tensor(actions.reshape(row_count, get_action_dim(policy.action_space)), dtype=th.float32)
    is_truncated = ends_episode & ~terminated
    masks = None
    next_masks = None
    is_omitted = np.zeros(row_count, bool)
    if adapter.supports_masks:
        masks, next_masks = _read_masks(data, adapter, action_column, requires_masks)
        if next_masks is None:
            next_masks = masks  # a placeholder: no row reads it
            is_omitted = is_truncated
        if is_omitted.mean() > 0.5:
            raise ValueError("Most transitions are truncated, so a model with action masks needs next_action_masks")

    sources = np.repeat(np.arange(row_count), 1 + (is_truncated & ~is_omitted))  # adds a row for each final state
    is_final = np.append(False, np.diff(sources) == 0)

    def interleave_rows(part: np.ndarray, successor_part: np.ndarray) -> th.Tensor:
        rows = part[sources]
        rows[is_final] = successor_part[sources[is_final]]
        return th.as_tensor(rows)

    return Transitions(
        inputs=PolicyInput(
            observations=map_tensors(interleave_rows, observations, successors),
            action_masks=map_tensors(interleave_rows, masks, next_masks),
        ),
        actions=action_column[th.as_tensor(sources)],
        log_probs=th.tensor(log_probs[sources], dtype=th.float32),
        rewards=th.tensor(rewards[sources] * ~is_final, dtype=th.float32),
        reward_offsets=th.zeros(len(sources)),
        is_transition=th.tensor(~is_final & ~is_omitted[sources]),
        terminated=th.tensor(terminated[sources]),
    )


def _read_masks(
    data: LoggedData, adapter: PolicyAdapter, actions: th.Tensor, requires_masks: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the masks at the states and, if they are known, at the next states."""
    row_shape = (adapter.encoded_action_size,)
    if data.action_masks is None:
        if requires_masks:
            raise ValueError("A model with action masks needs the action_masks of the logged data")
        masks = np.ones((len(actions), *row_shape), bool)
        return masks, masks
    masks = _read_flags("action_masks", data.action_masks, len(actions), row_shape)
    is_chosen = adapter.encode_actions(actions.to(adapter.policy.device)).numpy(force=True) > 0
    _check_rows("action_masks", masks | ~is_chosen, "excludes the action that was taken: true means valid")
    if data.next_action_masks is None:
        return masks, None
    return masks, _read_flags("next_action_masks", data.next_action_masks, len(actions), row_shape)


def _find_gaps(observations: Observations, next_observations: Observations) -> np.ndarray:
    """Return whether each row's next state differs from the following row's state, [N]."""

    def compare_rows(part: np.ndarray, next_part: np.ndarray) -> np.ndarray:
        is_equal = np.isclose(part[1:], next_part[:-1]) if part.dtype.kind == "f" else part[1:] == next_part[:-1]
        return ~is_equal.all(tuple(range(1, part.ndim)))

    return np.append(np.any(list_tensors(map_tensors(compare_rows, observations, next_observations)), 0), False)


def _read_observations(name: str, observations: Any, row_count: int, space: spaces.Space) -> Observations:
    part_spaces = dict(space.spaces) if isinstance(space, spaces.Dict) else {"": space}
    parts = split_observations(observations)
    if parts.keys() != part_spaces.keys():
        found = f"the keys {sorted(parts)}" if isinstance(observations, dict) else "one array"
        raise ValueError(f"{name} has {found}, and the model's observation space is {space}")
    for key, part_space in part_spaces.items():
        part = maybe_transpose(np.array(list(parts[key])), part_space) if is_image_space(part_space) else parts[key]
        part = _read_array(f"{name}[{key!r}]" if key else name, part, row_count, part_space.shape or (), part_space)
        shape: Any = get_obs_shape(part_space)
        parts[key] = part.reshape(row_count, *shape)
    return join_observations({key: parts[key] for key in part_spaces}, observations)


def _read_flags(name: str, values: Any, row_count: int, row_shape: tuple[int, ...]) -> np.ndarray:
    array = _read_array(name, values, row_count, row_shape)
    _check_rows(name, (array == 0) | (array == 1), "is neither true nor false")
    return array.astype(bool)


def _read_array(name: str, values: Any, row_count: int, row_shape: tuple[int, ...], space: Any = None) -> np.ndarray:
    """Return finite numbers, [N, *row_shape], in the dtype of an integer space. Axes of length 1 are optional."""
    try:
        array = np.asarray(values)
        if array.dtype == object:  # a table's column of arrays, or its columns of different types
            array = np.array(array.tolist())
    except ValueError as error:
        raise ValueError(f"The rows of {name} have different shapes") from error
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, and has the dtype {array.dtype}")
    expected_shape = (row_count, *row_shape)
    if [size for size in array.shape if size != 1] != [size for size in expected_shape if size != 1]:
        raise ValueError(f"{name} has the shape {array.shape}, and the model and the rewards need {expected_shape}")
    array = array.reshape(expected_shape)
    if array.dtype.kind == "f":
        _check_rows(name, np.abs(array) <= np.finfo(np.float32).max, "is NaN or infinite")
    if space is None or space.dtype.kind == "f":
        return array.astype(np.float32)
    if isinstance(space, spaces.Box):
        is_inside = (array >= space.low) & (array <= space.high)
    elif isinstance(space, spaces.MultiBinary):
        is_inside = (array >= 0) & (array <= 1)
    else:
        is_inside = (array >= 0) & (array < (space.nvec if isinstance(space, spaces.MultiDiscrete) else space.n))
    integers = array.astype(space.dtype)
    _check_rows(name, is_inside & (integers == array), f"is outside {space}")
    return integers


def _check_rows(name: str, is_valid: np.ndarray, problem: str) -> None:
    if not is_valid.all():
        raise ValueError(f"Row {np.argwhere(~is_valid)[0, 0]} of {name} {problem}")
