"""Writing to and reading from SB3's stock rollout buffers."""

from typing import Any

import numpy as np
import torch as th
from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer, MaskableRolloutBuffer
from sb3_contrib.common.recurrent.buffers import RecurrentDictRolloutBuffer, RecurrentRolloutBuffer
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from sb3_cv.batches import Memory, Observations, PolicyInput, map_tensors
from sb3_cv.torch_support.inspection import is_unmodified_instance

_SAMPLED_COLUMNS = ("observations", "actions", "values", "log_probs", "advantages", "returns")
_ALL_COLUMNS = (*_SAMPLED_COLUMNS, "rewards", "episode_starts")
_LSTM_COLUMNS = ("hidden_states_pi", "cell_states_pi", "hidden_states_vf", "cell_states_vf")
# Each pair has the class for one observation array, and that for a dictionary.
PLAIN_BUFFER_CLASSES = (RolloutBuffer, DictRolloutBuffer)
MASKABLE_BUFFER_CLASSES = (MaskableRolloutBuffer, MaskableDictRolloutBuffer)
RECURRENT_BUFFER_CLASSES = (RecurrentRolloutBuffer, RecurrentDictRolloutBuffer)


def is_stock_buffer(buffer: RolloutBuffer) -> bool:
    """Return whether SB3's own code fills and samples a buffer.

    :param buffer: The rollout buffer.
    """
    return is_unmodified_instance(buffer, *PLAIN_BUFFER_CLASSES, *MASKABLE_BUFFER_CLASSES, *RECURRENT_BUFFER_CLASSES)


def create_stock_buffer(buffer: RolloutBuffer) -> RolloutBuffer:
    """Return an empty stock buffer with the settings of a custom one, whose own layout is unknown.

    :param buffer: The custom rollout buffer.
    """
    classes = MASKABLE_BUFFER_CLASSES if isinstance(buffer, MASKABLE_BUFFER_CLASSES) else PLAIN_BUFFER_CLASSES
    buffer_class: Any = classes[isinstance(buffer.obs_shape, dict)]
    return buffer_class(
        buffer.buffer_size,
        buffer.observation_space,
        buffer.action_space,
        device=buffer.device,
        gae_lambda=buffer.gae_lambda,
        gamma=buffer.gamma,
        n_envs=buffer.n_envs,
    )


def add_step(
    buffer: Any,
    observations: Observations,
    actions: np.ndarray,
    rewards: np.ndarray,
    episode_starts: np.ndarray,
    values: th.Tensor | np.ndarray,
    log_probs: th.Tensor | np.ndarray,
) -> None:
    """Do what a stock buffer's ``add`` does, without its intermediate copies. Each array has one row per environment.

    :param buffer: The stock buffer.
    :param observations: The states in which the actions were sampled.
    :param actions: The unclipped actions.
    :param rewards: The rewards, including any bootstrap.
    :param episode_starts: Whether each state is the first of its episode.
    :param values: The value function at the states.
    :param log_probs: The log-probabilities of the actions.
    """
    step = buffer.pos
    if isinstance(observations, dict):
        for key, column in buffer.observations.items():
            column[step] = observations[key].reshape(column.shape[1:])
    else:
        buffer.observations[step] = observations.reshape(buffer.observations.shape[1:])
    buffer.actions[step] = actions.reshape(buffer.n_envs, -1)
    buffer.rewards[step] = rewards
    buffer.episode_starts[step] = episode_starts
    buffer.values[step] = _convert_to_array(values).ravel()
    buffer.log_probs[step] = _convert_to_array(log_probs)
    buffer.pos += 1
    buffer.full = buffer.pos == buffer.buffer_size


def add_extra_inputs(buffer: Any, action_masks: np.ndarray | None = None, lstm_states: Any = None) -> None:
    """Write what sb3-contrib's buffers store besides, before ``add_step``.

    :param buffer: The stock buffer, with ``action_masks`` if they are given.
    :param action_masks: The masks of all environments, or ``None``.
    :param lstm_states: The ``RNNStates`` before the step, or ``None``.
    """
    if action_masks is not None:
        buffer.action_masks[buffer.pos] = action_masks.reshape(buffer.n_envs, -1)
    if lstm_states is not None:
        for name, states in zip(_LSTM_COLUMNS, (*lstm_states.pi, *lstm_states.vf), strict=True):
            getattr(buffer, name)[buffer.pos] = states.numpy(force=True)


def read_policy_inputs(buffer: Any, observations: Observations) -> PolicyInput:
    """Return the masks and the recurrent states in sample order on the CPU, whether or not the buffer is flattened.

    :param buffer: A full buffer with the layout of a stock one.
    :param observations: The remaining field of the result.
    """
    action_masks = getattr(buffer, "action_masks", None)
    if action_masks is not None:
        action_masks = th.as_tensor((flatten_steps(action_masks) if action_masks.ndim == 3 else action_masks) != 0)
    if not isinstance(buffer, RECURRENT_BUFFER_CLASSES):
        return PolicyInput(observations=observations, action_masks=action_masks)
    columns = [getattr(buffer, name) for name in _LSTM_COLUMNS]
    if not buffer.generator_ready:
        columns = [flatten_steps(column.swapaxes(1, 2)) for column in columns]
    states = th.from_numpy(np.stack(columns, 1))  # [N, 4, layer, H]
    rows = th.arange(len(states))
    memory = Memory(
        actor_states=states[:, :2],
        value_states=states[:, 2:],
        episode_starts=th.from_numpy(read_column(buffer, "episode_starts") > 0),
        step_ids=rows + rows // buffer.buffer_size * 2,  # with a gap after each environment's final state
    )
    return PolicyInput(observations=observations, action_masks=action_masks, memory=memory)


def resize_buffer(buffer: RolloutBuffer, step_count: int) -> None:
    """Change a stock buffer's capacity, and keep the steps that fit.

    :param buffer: The stock buffer, before it is flattened.
    :param step_count: The new capacity per environment.
    """

    def resize_column(column: np.ndarray) -> np.ndarray:
        return np.resize(column, (step_count, *column.shape[1:]))

    for name in vars(buffer).keys() & {*_ALL_COLUMNS, *_LSTM_COLUMNS, "action_masks"}:
        setattr(buffer, name, map_tensors(resize_column, getattr(buffer, name)))
    buffer.buffer_size = step_count
    buffer.full = buffer.pos == step_count


def flatten_buffer(buffer: RolloutBuffer) -> None:
    """Put a stock buffer into the layout in which its ``get`` leaves it.

    :param buffer: The full stock buffer.
    """
    if buffer.generator_ready:
        return
    names = list(_SAMPLED_COLUMNS)
    if isinstance(buffer, MASKABLE_BUFFER_CLASSES):
        names.append("action_masks")
    if isinstance(buffer, RECURRENT_BUFFER_CLASSES):
        vars(buffer).update({name: getattr(buffer, name).swapaxes(1, 2) for name in _LSTM_COLUMNS})
        names += [*_LSTM_COLUMNS, "episode_starts"]
    for name in names:
        setattr(buffer, name, map_tensors(buffer.swap_and_flatten, getattr(buffer, name)))
    buffer.generator_ready = True


def flatten_steps(column: np.ndarray) -> np.ndarray:
    """Return a column in sample order, one environment after another: [env · step, ...].

    :param column: [step, env, ...].
    """
    return column.swapaxes(0, 1).reshape(-1, *column.shape[2:])


def read_column(buffer: RolloutBuffer, name: str) -> np.ndarray:
    """Return all entries of a column in sample order, whether or not the buffer has been flattened.

    :param buffer: A full stock buffer.
    :param name: One of the columns that ``get`` flattens, other than the observations.
    """
    column = np.asarray(getattr(buffer, name))
    return column.ravel() if buffer.generator_ready else flatten_steps(column).ravel()


def _convert_to_array(column: th.Tensor | np.ndarray) -> np.ndarray:
    return column if isinstance(column, np.ndarray) else column.numpy(force=True)
