"""The model file: the SB3 parent's zip with two more members.

SB3 ignores those members when it loads the zip, and drops them when it saves again, so a critic never outlives the
policy that it was saved with. They contain only JSON and tensors, and are read without unpickling code.
"""

import io
import json
import zipfile
from dataclasses import dataclass, field
from typing import Any

import torch as th
from torch.nn import functional as F

from sb3_cv.files import check_format_version
from sb3_cv.serialization.streams import (
    PathOrFile,
    get_file_name,
    open_for_reading,
    open_for_writing,
    translate_read_errors,
)

FORMAT_VERSION = 5
HEADER_MEMBER = "sb3_cv/header.json"
STATE_MEMBER = "sb3_cv/state.bin"
_VERSION_4_OPTIONS = {"critic_features": "own", "log_barrier": 0.0}

# SB3 does not record which class wrote a zip. The first key that is an attribute or a class's module identifies it.
_ALGORITHM_MARKERS = {
    "sb3_contrib.common.maskable.buffers": "MaskablePPO",
    "sb3_contrib.common.maskable.policies": "MaskablePPO",
    "clip_range": "PPO",
    "cg_max_steps": "TRPO",
    "gae_lambda": "A2C",
    "buffer_size": "an off-policy algorithm",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelFile:
    """The contents of a model zip.

    :param archive: The zip that SB3 wrote or reads.
    :param algorithm_name: The name of the class that wrote it.
    :param state: What SB3 does not save, as tensors and plain values in the newest format. Empty for a parent's zip.
    :param missing_options: The options that SB3's part lacks: ``critic_class``, or those of a later version.
    """

    archive: io.BytesIO
    algorithm_name: str
    state: dict[str, Any]
    missing_options: dict[str, Any] = field(default_factory=dict)


def write_model_file(path: PathOrFile, model_file: ModelFile) -> None:
    """Add the header and the state to SB3's zip, and write it.

    :param path: The destination.
    :param model_file: The contents.
    """
    state = io.BytesIO()
    th.save(model_file.state, state)
    header = {"format_version": FORMAT_VERSION, "algorithm": model_file.algorithm_name}
    with zipfile.ZipFile(model_file.archive, "a") as archive:
        archive.writestr(HEADER_MEMBER, json.dumps(header))
        archive.writestr(STATE_MEMBER, state.getvalue())
    with open_for_writing(path, ".zip") as file:
        file.write(model_file.archive.getbuffer())


def read_model_file(path: PathOrFile) -> ModelFile:
    """Read and verify a zip of any SB3 algorithm, and migrate its state to the newest format.

    :param path: The source.
    """
    file_name = get_file_name(path)
    with open_for_reading(path, ".zip") as file:
        content = io.BytesIO(file.read())
    if not zipfile.is_zipfile(content):
        raise ValueError(f"{file_name} is damaged, or is not a model file: it wasn't a zip-file")  # SB3's wording
    with translate_read_errors(file_name, "model"), zipfile.ZipFile(content) as archive:
        if (damaged_member := archive.testzip()) is not None:
            raise ValueError(f"{damaged_member} fails its checksum")
        attributes = json.loads(archive.read("data"))
        if HEADER_MEMBER not in archive.namelist():
            return ModelFile(archive=content, algorithm_name=_identify_algorithm(attributes, archive), state={})
        header = json.loads(archive.read(HEADER_MEMBER))
        version = header["format_version"]
        algorithm_name = header["algorithm"]
        state_bytes = archive.read(STATE_MEMBER)
    check_format_version(version, FORMAT_VERSION, file_name)
    with translate_read_errors(file_name, "model"):
        state = th.load(io.BytesIO(state_bytes), map_location="cpu", weights_only=True)
        if version == 1 and "control" in state:
            _migrate_critic_to_version_2(state["control"])
        if version <= 2 and "control" in state:
            _migrate_critic_to_version_3(state["control"])
    missing_options = _VERSION_4_OPTIONS if version <= 3 and "control" in state else {}
    if "critic_class" in state:
        missing_options = {"critic_class": state["critic_class"], "critic_kwargs": state["critic_kwargs"]}
    return ModelFile(archive=content, algorithm_name=algorithm_name, state=state, missing_options=missing_options)


def _identify_algorithm(attributes: dict[str, Any], archive: zipfile.ZipFile) -> str:
    if not attributes.get("rollout_buffer_class") and b"lstm_actor.weight" in archive.read("policy.pth"):
        return "RecurrentPPO"
    classes = (attributes["policy_class"], attributes.get("rollout_buffer_class") or {})
    markers = {*attributes, *(description.get("__module__") for description in classes)}
    return next((name for marker, name in _ALGORITHM_MARKERS.items() if marker in markers), "an unknown algorithm")


def _migrate_critic_to_version_2(state: dict[str, Any]) -> None:
    """Add the expected-error output: a column of zeros in the last layer and in its optimizer moments."""
    tensors = state["critic"]
    optimizer = state["optimizer"]
    layer_count = sum(name.startswith("form.mlp.weights.") for name in tensors)
    parameter_ids = optimizer["param_groups"][0]["params"]  # they end with the layers' weights, then their biases
    for kind, parameter_id in (("weights", parameter_ids[-1 - layer_count]), ("biases", parameter_ids[-1])):
        name = f"form.mlp.{kind}.{layer_count - 1}"
        tensors[name] = F.pad(tensors[name], (0, 1))
        moments = optimizer["state"].get(parameter_id, {})
        moments.update({key: F.pad(value, (0, 1)) for key, value in moments.items() if key != "step"})


def _migrate_critic_to_version_3(state: dict[str, Any]) -> None:
    """Add an empty regression for adaptive η, and convert the explained variance's sums from reward units to counts."""
    explained = state["explained"]
    empty_sums = th.zeros((), dtype=th.float64)
    state["adaptive_eta"] = {"window": explained["window"], "sums": empty_sums, "coefficients": empty_sums}
    if explained["variance"] > 0:
        total_variance = 2 * explained["variance"] - explained["covariance"]  # of the advantages plus the residuals
        factor = explained["window"] / total_variance
        explained["covariance"] *= factor
        explained["variance"] *= factor
