"""A rollout's samples on the device, and minibatches of them in the parent's random order."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_cv.batches import PolicyInput, map_tensors, select_rows
from sb3_cv.estimators.surrogate import Correction, rescale_correction
from sb3_cv.rollout.buffers import flatten_buffer, read_policy_inputs


@dataclass(frozen=True, slots=True, kw_only=True)
class Minibatch:
    """N samples of a rollout, as the policy update reads them.

    :param inputs: The states, as the policy observed them.
    :param actions: [N, action_dim], float32.
    :param old_log_probs: [N], at collection.
    :param old_values: [N], at collection.
    :param advantages: [N], including any edits by callbacks or a custom buffer.
    :param returns: [N], the targets of the value function.
    :param sample_indices: [N], the indices within the rollout, or ``None`` if a custom buffer does not reveal them.
    :param correction: The control variate for these samples.
    """

    inputs: PolicyInput
    actions: th.Tensor
    old_log_probs: th.Tensor
    old_values: th.Tensor
    advantages: th.Tensor
    returns: th.Tensor
    sample_indices: th.Tensor | None
    correction: Correction | None = None

    def __len__(self) -> int:
        return len(self.actions)


def upload_samples(buffer: RolloutBuffer) -> Minibatch:
    """Return all samples on the buffer's device, one environment after another. On the CPU they share its memory.

    :param buffer: A full stock buffer. It is flattened, as by its ``get``.
    """
    flatten_buffer(buffer)
    # SB3's flattening adds an axis to scalar observations.
    observations = map_tensors(
        lambda rows, shape: th.as_tensor(rows).reshape(len(rows), *shape), buffer.observations, buffer.obs_shape
    )
    samples = Minibatch(
        inputs=read_policy_inputs(buffer, observations),
        actions=th.as_tensor(buffer.actions).float(),
        old_log_probs=th.as_tensor(buffer.log_probs.ravel()),
        old_values=th.as_tensor(buffer.values.ravel()),
        advantages=th.as_tensor(buffer.advantages.ravel()),
        returns=th.as_tensor(buffer.returns.ravel()),
        sample_indices=th.arange(len(buffer.actions)),
    )
    return map_tensors(lambda column: column.to(buffer.device), samples)


def draw_minibatch_indices(samples: Minibatch, batch_size: int | None) -> tuple[th.Tensor, ...]:
    """Return the indices of one epoch's minibatches, from the random numbers that a stock buffer's ``get`` draws.

    :param samples: All samples.
    :param batch_size: The rows per minibatch, or ``None`` for all.
    """
    if samples.inputs.memory is None:
        order = np.random.permutation(len(samples))
    else:  # a recurrent policy needs consecutive steps
        order = np.roll(np.arange(len(samples)), -np.random.randint(len(samples)))
    return th.as_tensor(order).to(samples.actions.device, non_blocking=True).split(batch_size or len(samples))


def iterate_custom_buffer(
    buffer: RolloutBuffer,
    batch_size: int | None,
    all_samples: Minibatch | None,
    report_fallback: Callable[[str], None],
    sample_rows: np.ndarray | None = None,
) -> Iterator[Minibatch]:
    """Yield what a custom buffer's ``get`` yields, with the indices that it passes to ``_get_samples``.

    :param buffer: The custom rollout buffer.
    :param batch_size: The rows per minibatch, or ``None`` for all.
    :param all_samples: The samples as collected, with their correction and the advantages that it belongs to.
    :param report_fallback: Receives the reason if the correction cannot be applied.
    :param sample_rows: [N], the ascending buffer rows that are samples, or ``None`` for all. The others are skipped.
    """
    requested_indices: list[np.ndarray] = []
    get_samples = buffer._get_samples

    def record_indices(batch_inds: np.ndarray, *args: Any, **kwargs: Any) -> Any:
        if sample_rows is None:
            requested_indices.append(batch_inds)
        else:
            batch_inds = batch_inds[np.isin(batch_inds, sample_rows)]
            requested_indices.append(np.searchsorted(sample_rows, batch_inds))
        return get_samples(batch_inds, *args, **kwargs)

    instance_override = vars(buffer).get("_get_samples")
    vars(buffer)["_get_samples"] = record_indices
    try:
        for samples in buffer.get(batch_size):
            indices = None
            if len(requested_indices) == 1 and len(requested_indices[0]) == len(samples.actions):
                indices = th.as_tensor(requested_indices[0], device=buffer.device)
            requested_indices.clear()
            if not len(samples.actions):
                continue
            correction = None
            if all_samples is not None and all_samples.correction is not None:
                if indices is not None and th.equal(all_samples.actions[indices], samples.actions.float()):
                    correction = select_rows(all_samples.correction, indices)
                    correction = rescale_correction(correction, all_samples.advantages[indices], samples.advantages)
                else:
                    report_fallback(
                        f"{type(buffer).__name__}.get does not return the collected samples by _get_samples"
                    )
            action_masks = map_tensors(th.Tensor.bool, getattr(samples, "action_masks", None))
            yield Minibatch(
                inputs=PolicyInput(observations=samples.observations, action_masks=action_masks),
                actions=samples.actions,
                old_log_probs=samples.old_log_prob,
                old_values=samples.old_values,
                advantages=samples.advantages,
                returns=samples.returns,
                sample_indices=indices,
                correction=correction,
            )
    finally:
        del vars(buffer)["_get_samples"]
        if instance_override is not None:
            vars(buffer)["_get_samples"] = instance_override
