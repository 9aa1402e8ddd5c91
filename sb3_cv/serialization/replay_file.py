"""The replay file: a numpy ``.npz`` archive with one array per column of ``Transitions``."""

from typing import Any

import numpy as np
import torch as th

from sb3_cv.batches import Transitions, map_tensors, split_observations
from sb3_cv.files import check_format_version
from sb3_cv.serialization.streams import (
    PathOrFile,
    get_file_name,
    open_for_reading,
    open_for_writing,
    translate_read_errors,
)

FORMAT_VERSION = 2  # version 1 is version 2 without the optional arrays
DEFAULT_SUFFIX = ".pkl"  # SB3's callbacks and the Zoo look for it
_OBSERVATION_PREFIX = "observations/"
_PRIVILEGED_PREFIX = "privileged/"
# From the stored key to the field of ``Transitions``.
_COLUMN_KEYS = {
    "actions": "actions",
    "log_prob": "log_probs",
    "reward": "rewards",
    "bonus": "reward_offsets",
    "live": "is_transition",
    "terminated": "terminated",
}


def write_replay_file(path: PathOrFile, transitions: Transitions) -> None:
    """Write transitions.

    :param path: The destination.
    :param transitions: Raw rows, oldest first.
    """
    arrays: dict[str, Any] = {key: column.cpu().numpy() for key, column in _get_columns(transitions).items()}
    with open_for_writing(path, DEFAULT_SUFFIX) as file:
        np.savez(file, allow_pickle=False, format_version=FORMAT_VERSION, **arrays)


def read_replay_file(path: PathOrFile, template: Transitions) -> Transitions:
    """Return the stored transitions on the CPU.

    :param path: The source.
    :param template: Transitions with the expected keys, row shapes and dtypes.
    """
    file_name = get_file_name(path)
    with (
        open_for_reading(path, DEFAULT_SUFFIX) as file,
        translate_read_errors(file_name, "replay"),
        np.load(file) as archive,
    ):
        arrays = dict(archive)
        version = int(arrays.pop("format_version"))
    check_format_version(version, FORMAT_VERSION, file_name)

    expected_columns = _get_columns(template)
    expected_shapes = {key: tuple(column.shape[1:]) for key, column in sorted(expected_columns.items())}
    stored_shapes = {key: array.shape[1:] for key, array in sorted(arrays.items())}
    if stored_shapes != expected_shapes:
        raise ValueError(f"{file_name} holds rows shaped {stored_shapes}, and this model needs {expected_shapes}")
    with translate_read_errors(file_name, "replay"):
        if len({len(array) for array in arrays.values()}) > 1:
            raise ValueError("its arrays have different numbers of rows")
        stored_columns = {
            column: th.from_numpy(arrays[key]).to(column.dtype) for key, column in expected_columns.items()
        }
    return map_tensors(stored_columns.__getitem__, template)


def _get_columns(transitions: Transitions) -> dict[str, th.Tensor]:
    inputs = transitions.inputs
    columns = {_OBSERVATION_PREFIX + key: part for key, part in split_observations(inputs.observations).items()}
    columns |= {_PRIVILEGED_PREFIX + key: part for key, part in (inputs.privileged_state or {}).items()}
    columns |= {"action_masks": inputs.action_masks, "history": inputs.history}
    if inputs.memory is not None:
        columns |= {"lstm_states": inputs.memory.actor_states, "episode_starts": inputs.memory.episode_starts}
    columns |= {key: getattr(transitions, field) for key, field in _COLUMN_KEYS.items()}
    return {key: column for key, column in columns.items() if column is not None}
