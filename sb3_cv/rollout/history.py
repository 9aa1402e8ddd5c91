"""A summary of an episode so far, which the critic of a recurrent policy reads.

It has no parameters, so unlike an LSTM's state it does not become stale in the replay buffer. For x = (observation,
previous action), its slots are x, the last four changes of x, two moving averages of x, and the episode's first x.
"""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.preprocessing import preprocess_obs

from sb3_cv.batches import Observations, map_tensors, split_observations
from sb3_cv.policies.adapters import PolicyAdapter

CHANGE_SLOTS = slice(1, 5)
AVERAGE_SLOTS = slice(5, 7)
AVERAGE_WINDOWS = np.array([[8], [64]], np.float32)  # steps
SLOT_COUNT = 8


def advance_history(history: np.ndarray, entries: np.ndarray, episode_starts: np.ndarray) -> np.ndarray:
    """Return the history after one more step, [env, slot, D].

    :param history: [env, slot, D], at the previous step.
    :param entries: [env, D], the new x.
    :param episode_starts: [env], whether the step is the first of its episode.
    """
    advanced = history.copy()
    advanced[:, 0] = entries
    advanced[:, CHANGE_SLOTS.start] = entries - history[:, 0]
    advanced[:, CHANGE_SLOTS.start + 1 : CHANGE_SLOTS.stop] = history[:, CHANGE_SLOTS.start : CHANGE_SLOTS.stop - 1]
    advanced[:, AVERAGE_SLOTS] += (entries[:, None] - history[:, AVERAGE_SLOTS]) / AVERAGE_WINDOWS
    advanced[episode_starts] = entries[episode_starts, None]
    advanced[episode_starts, CHANGE_SLOTS] = 0
    return advanced


class HistoryTracker:
    """Continues the histories of one set of environments from rollout to rollout."""

    def __init__(self) -> None:
        self._last_history: np.ndarray | None = None
        self._last_actions: np.ndarray | None = None

    def compute_histories(
        self,
        adapter: PolicyAdapter,
        buffer: Any,
        final_observations: Observations,
        final_steps: tuple[np.ndarray, np.ndarray],
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the histories at the buffer's steps, [step, env, slot · D], and at the final states.

        :param adapter: The policy.
        :param buffer: The stock buffer of the next rollout, before it is flattened.
        :param final_observations: The final states.
        :param final_steps: The step and the environment that precede each of them.
        """
        step_count, env_count = buffer.episode_starts.shape
        episode_starts = buffer.episode_starts > 0
        rows = map_tensors(lambda column: column.reshape(-1, *column.shape[2:]), buffer.observations)
        observations = _flatten_observations(adapter, rows).reshape(step_count, env_count, -1)
        raw_actions = th.as_tensor(buffer.actions, device=adapter.policy.device).flatten(0, 1).float()
        actions = adapter.encode_actions(raw_actions).numpy(force=True).reshape(step_count, env_count, -1)
        if self._last_history is None or self._last_actions is None:
            episode_starts[0] = True
            self._last_actions = actions[0]
            self._last_history = np.zeros((env_count, SLOT_COUNT, observations.shape[2] + actions.shape[2]), np.float32)
        previous_actions = np.concatenate([self._last_actions[None], actions[:-1]]) * ~episode_starts[..., None]
        step_histories = []
        for entries, starts in zip(np.concatenate([observations, previous_actions], 2), episode_starts, strict=True):
            self._last_history = advance_history(self._last_history, entries, starts)
            step_histories.append(self._last_history)
        self._last_actions = actions[-1]
        histories = np.stack(step_histories)
        final_entries = np.concatenate([_flatten_observations(adapter, final_observations), actions[final_steps]], 1)
        final_histories = advance_history(histories[final_steps], final_entries, np.zeros(len(final_entries), bool))
        size = SLOT_COUNT * histories.shape[-1]
        return histories.reshape(step_count, env_count, size), final_histories.reshape(len(final_entries), size)


def _flatten_observations(adapter: PolicyAdapter, observations: Observations) -> np.ndarray:
    """Return the preprocessed observations, [N, size]."""
    policy = adapter.policy
    tensors = map_tensors(th.as_tensor, observations)
    if not len(next(iter(split_observations(tensors).values()))):
        return np.zeros((0, adapter.flat_observation_size), np.float32)
    parts = split_observations(preprocess_obs(tensors, policy.observation_space, policy.normalize_images))
    return th.cat([part.reshape(len(part), -1) for part in parts.values()], 1).nan_to_num(0.0, 0.0, 0.0).numpy()
