"""The keys of a model file's state. Each table maps a stored key to an attribute, which may be renamed freely."""

from collections.abc import Mapping
from typing import Any

import torch as th

from sb3_cv.critic.control_variate import ControlVariate
from sb3_cv.estimators.baselines import ReturnEstimator

# Prefixes of the network's tensors. Their order is also that of the parameters in the stored optimizer state.
_NETWORK_PREFIXES = {
    "extractor.": "observation_encoder.extractor.",
    "standardizers.": "observation_encoder.standardizers.",
    "action_standardizer.": "action_encoder.standardizer.",
    "extra_standardizer.": "extra_standardizer.",
    "form.scale": "head.scale",
    "form.shift": "head.shift",
    "form.log_error": "head.log_error",
    "form.module.": "head.module.",
    "form.log_curvature": "head.log_curvature",
    "form.mlp.weights.": "head.mlp.weights.",
    "form.mlp.biases.": "head.mlp.biases.",
    "target_mean": "popart.mean",
    "target_variance": "popart.variance",
}
_TRAINER_KEYS = {"credit": "pending_update_count", "n_updates": "update_count"}
_REGRESSION_KEYS = {"window": "window_size", "covariance": "covariance", "variance": "variance"}
_ADAPTIVE_ETA_KEYS = {"window": "window_size", "sums": "normal_equations", "coefficients": "coefficients"}
_CHANGE_DETECTOR_KEYS = {
    "usual": "mean_log_error",
    "total": "block_log_error_sum",
    "count": "block_error_count",
    "surprise": "error_ratio",
}
# A stored key maps to an attribute and to the table of that attribute's own keys.
_MONITOR_KEYS = {
    "agreement": ("agreement", _REGRESSION_KEYS),
    "explained": ("explained_variance", _REGRESSION_KEYS),
    "optimal_eta": ("optimal_eta", _REGRESSION_KEYS),
    "adaptive_eta": ("adaptive_eta", _ADAPTIVE_ETA_KEYS),
    "change": ("change_detector", _CHANGE_DETECTOR_KEYS),
}
_RETURN_ESTIMATOR_KEYS = {
    "time": ("time_baseline", {"history": "history"}),
    "horizon": ("horizon_baseline", {"horizon": "horizon", "sums": "normal_equations"}),
}


def serialize_critic(critic: ControlVariate) -> dict[str, Any]:
    """Return the critic's state without its replay buffer, as tensors and plain values.

    :param critic: The critic.
    """
    trainer = critic.trainer
    tensors = critic.network.state_dict()
    optimizer_state = trainer.optimizer.state_dict()
    optimizer_state["state"] = {
        stored_index: optimizer_state["state"][index]
        for stored_index, index in enumerate(_get_stored_parameter_order(critic))
        if index in optimizer_state["state"]
    }
    return {
        "critic": {stored_name: tensors[name] for stored_name, name in _map_tensor_names(tensors).items()},
        "optimizer": optimizer_state,
        "rng": trainer.rng.bit_generator.state,
        "generator": trainer.generator.get_state(),
        **_read_attributes(trainer, _TRAINER_KEYS),
        **_read_attributes(critic.monitor, _MONITOR_KEYS),
    }


def is_compatible_critic(critic: ControlVariate, state: Mapping[str, Any]) -> bool:
    """Return whether a stored critic has the tensors of the given one, with the same shapes.

    :param critic: The critic to compare with.
    :param state: The stored state.
    """
    tensors = critic.network.state_dict()
    expected_shapes = {
        stored_name: _get_shape(tensors[name]) for stored_name, name in _map_tensor_names(tensors).items()
    }
    return {name: _get_shape(tensor) for name, tensor in state["critic"].items()} == expected_shapes


def restore_critic(critic: ControlVariate, state: Mapping[str, Any]) -> None:
    """Invert ``serialize_critic``. Raise ``RuntimeError`` if the stored tensors do not fit the network.

    :param critic: The critic to overwrite.
    :param state: The stored state.
    """
    trainer = critic.trainer
    names = _map_tensor_names(critic.network.state_dict())
    critic.network.load_state_dict({names.get(name, name): tensor for name, tensor in state["critic"].items()})
    parameter_order = _get_stored_parameter_order(critic)
    optimizer_state = trainer.optimizer.state_dict()
    # The copies are contiguous, as fused Adam requires, and share no memory with another model's optimizer.
    optimizer_state["state"] = {
        parameter_order[index]: {key: value.clone(memory_format=th.contiguous_format) for key, value in moments.items()}
        for index, moments in state["optimizer"]["state"].items()
    }
    trainer.optimizer.load_state_dict(optimizer_state)
    trainer.rng.bit_generator.state = state["rng"]
    trainer.generator.set_state(state["generator"].cpu())
    _write_attributes(trainer, _TRAINER_KEYS, state)
    _write_attributes(critic.monitor, _MONITOR_KEYS, state)


def serialize_return_estimator(estimator: ReturnEstimator) -> dict[str, Any]:
    """Return the state of the baselines, as tensors and plain values.

    :param estimator: ``VanillaPG``'s estimator.
    """
    return _read_attributes(estimator, _RETURN_ESTIMATOR_KEYS)


def restore_return_estimator(estimator: ReturnEstimator, state: Mapping[str, Any]) -> None:
    """Invert ``serialize_return_estimator``.

    :param estimator: The estimator to overwrite.
    :param state: The stored state.
    """
    _write_attributes(estimator, _RETURN_ESTIMATOR_KEYS, state)


def _get_shape(entry: Any) -> th.Size | None:
    """A user's module may have extra state that is not a tensor."""
    return getattr(entry, "shape", None)


def _read_attributes(source: Any, keys: Mapping[str, Any]) -> dict[str, Any]:
    state = {}
    for key, entry in keys.items():
        if isinstance(entry, str):
            state[key] = getattr(source, entry)
        else:
            attribute, nested_keys = entry
            state[key] = _read_attributes(getattr(source, attribute), nested_keys)
    return state


def _write_attributes(target: Any, keys: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    for key, entry in keys.items():
        if isinstance(entry, str):
            setattr(target, entry, state[key])
        else:
            attribute, nested_keys = entry
            _write_attributes(getattr(target, attribute), nested_keys, state[key])


def _map_tensor_names(tensors: Mapping[str, Any]) -> dict[str, str]:
    """Return the network's name for each stored name, in the stored order."""
    return {
        stored_prefix + name.removeprefix(prefix): name
        for stored_prefix, prefix in _NETWORK_PREFIXES.items()
        for name in tensors
        if name.startswith(prefix)
    }


def _get_stored_parameter_order(critic: ControlVariate) -> list[int]:
    """Return the optimizer's index of each parameter, in the stored order."""
    indices = {parameter: index for index, parameter in enumerate(critic.trainer.parameters)}
    parameters = dict(critic.network.named_parameters())
    ordered_parameters = [parameters[name] for name in _map_tensor_names(parameters).values()]
    return [indices[parameter] for parameter in ordered_parameters if parameter in indices]
