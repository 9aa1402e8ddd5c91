"""Records of tensors whose first axis is the row, and the operations that all records share.

Shapes in this package use N for rows, A for the encoded action size, F for features and K for action samples.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch as th

# A tensor or array with one row per state, or a dictionary of them.
type Observations = Any
# Log values by key. Tensors are scalars on the model's device.
type Metrics = dict[str, th.Tensor | float]

# Passes without parameter gradients process chunks of rows. These limits on the rows and on the input elements fit a
# chunk into the CPU's cache. On an accelerator, where each kernel launch is expensive, they only bound the memory.
CPU_CHUNK_LIMITS = (2**10, 2**21)
ACCELERATOR_CHUNK_LIMITS = (2**17, 2**25)


@dataclass(frozen=True, slots=True, kw_only=True)
class Memory:
    """What a recurrent policy carries into N steps.

    :param actor_states: [N, 2, layer, H], the hidden and the cell state after the previous step.
    :param value_states: The same of the value function, where it is needed.
    :param episode_starts: [N], whether the states are to be zeroed first.
    :param step_ids: [N]. A row whose id is the previous row's plus 1 continues from that row's new state, and not from
        its stored one. Any selection of rows therefore stays valid.
    """

    actor_states: th.Tensor
    value_states: th.Tensor | None = None
    episode_starts: th.Tensor
    step_ids: th.Tensor | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class PolicyInput:
    """Everything that is known before an action is sampled.

    :param observations: [N, *observation_shape], or a dictionary of such tensors.
    :param action_masks: [N, A], true for the valid categories.
    :param memory: Of a recurrent policy.
    :param privileged_state: [N, size] by key of ``info``. Only the critic reads it.
    :param history: [N, size], a summary of the episode so far. Only the critic reads it.
    """

    observations: Observations
    action_masks: th.Tensor | None = None
    memory: Memory | None = None
    privileged_state: Any = None
    history: Any = None

    def split_sequences(self) -> Self:
        """Return inputs in which each row starts from its stored recurrent state, which needs no padding."""
        return self if self.memory is None else replace(self, memory=replace(self.memory, step_ids=None))


@dataclass(frozen=True, slots=True, kw_only=True)
class Transitions:
    """Consecutive states, in which the next state of a transition is the following row.

    The final state of a truncated episode or of a rollout has its own row, with ``is_transition=False``. Each
    observation is therefore stored once, and rollouts can be concatenated without a trace that crosses between them.

    :param inputs: The states.
    :param actions: [N, action_dim], unclipped, in the layout of SB3's rollout buffer.
    :param log_probs: [N], of the encoded action under the behavior policy.
    :param rewards: [N], before normalization and without SB3's bootstrap at a truncation.
    :param reward_offsets: [N], what callbacks and outer wrappers added to the normalized reward, in raw units.
    :param is_transition: [N], whether a transition starts at this row.
    :param terminated: [N], whether that transition terminates its episode.
    """

    inputs: PolicyInput
    actions: th.Tensor
    log_probs: th.Tensor
    rewards: th.Tensor
    reward_offsets: th.Tensor
    is_transition: th.Tensor
    terminated: th.Tensor

    def __len__(self) -> int:
        return len(self.is_transition)

    @property
    def total_rewards(self) -> th.Tensor:
        """The rewards including their offsets, which the critic learns."""
        return self.rewards + self.reward_offsets


@dataclass(frozen=True, slots=True, kw_only=True)
class Trajectories:
    """The on-policy signals of a rollout's samples, one environment after another, in normalized reward units.

    :param rewards: [N], including the value bootstrap at each truncation and at the end of the rollout.
    :param values: [N], of the policy's value function.
    :param advantages: [N], GAE.
    :param continues: [N], whether the following row is the next step of the same episode.
    :param episode_steps: [N], the index of the step within its episode.
    :param loss_mask: [N], false for steps beyond an environment's quota of complete episodes.
    :param gamma: The discount factor.
    """

    rewards: th.Tensor
    values: th.Tensor
    advantages: th.Tensor
    continues: th.Tensor
    episode_steps: th.Tensor
    loss_mask: th.Tensor
    gamma: float


def map_tensors(function: Callable[..., Any], batch: Any, *other_batches: Any) -> Any:
    """Return a batch of the same structure, with ``function`` applied to each tensor.

    :param function: Receives a tensor of ``batch`` and the corresponding tensors of ``other_batches``.
    :param batch: A tensor, or nested dictionaries and dataclasses of tensors. Floats and ``None`` are copied.
    :param other_batches: Batches of the same structure.
    """
    if isinstance(batch, th.Tensor):
        return function(batch, *other_batches)
    if batch is None or isinstance(batch, float):
        return batch
    if isinstance(batch, dict):
        return {key: map_tensors(function, batch[key], *[other[key] for other in other_batches]) for key in batch}
    names = getattr(batch, "__dataclass_fields__", None)
    if names is None:
        return function(batch, *other_batches)
    if not other_batches:  # the frequent case, for each minibatch
        return type(batch)(**{name: map_tensors(function, getattr(batch, name)) for name in names})
    fields = {name: map_tensors(function, *[getattr(each, name) for each in (batch, *other_batches)]) for name in names}
    return type(batch)(**fields)


def select_rows[Batch](batch: Batch, indices: Any) -> Batch:
    """Return some rows of a batch.

    :param batch: As for ``map_tensors``.
    :param indices: A slice, or a tensor of row indices.
    """

    has_tensor_indices = isinstance(indices, th.Tensor)

    def select_from_column(column: Any) -> Any:
        if has_tensor_indices and isinstance(column, th.Tensor):
            return column.index_select(0, indices)  # faster than advanced indexing
        return column[indices]

    return map_tensors(select_from_column, batch)


def list_tensors(batch: Any) -> list[Any]:
    """Return the tensors of a batch.

    :param batch: As for ``map_tensors``.
    """
    tensors: list[Any] = []
    map_tensors(tensors.append, batch)
    return tensors


def split_rows(inputs: Any, samples_per_row: int = 1) -> list[slice]:
    """Return slices that cover all rows, each of the size of one chunk.

    :param inputs: A network's inputs, as for ``map_tensors``.
    :param samples_per_row: The number of network evaluations for each row.
    """
    columns = list_tensors(inputs)
    max_rows, max_elements = CPU_CHUNK_LIMITS if columns[0].is_cpu else ACCELERATOR_CHUNK_LIMITS
    row_size = sum(math.prod(column.shape[1:]) for column in columns)
    size = max(min(max_rows // samples_per_row, max_elements // max(row_size, 1)), 1)
    return [slice(start, start + size) for start in range(0, len(columns[0]), size)]


def split_observations(observations: Any) -> dict[str, Any]:
    """Return a new dictionary of the observation's parts. Without a Dict space, the only key is ``""``.

    :param observations: One array or a dictionary of them. Any other per-part value works too.
    """
    return dict(observations) if isinstance(observations, dict) else {"": observations}


def join_observations(parts: dict[str, Any], template: Any) -> Observations:
    """Invert ``split_observations``.

    :param parts: Arrays by key.
    :param template: Observations of the expected structure.
    """
    return parts if isinstance(template, dict) else parts[""]


def transfer_scalars(scalars: Mapping[str, th.Tensor | float]) -> dict[str, float]:
    """Return the values as Python numbers, with one device synchronization for all of them.

    :param scalars: Scalar tensors on one device, or numbers.
    """
    result: dict[str, Any] = dict(scalars)
    tensors = {name: value for name, value in scalars.items() if isinstance(value, th.Tensor)}
    if tensors:
        result.update(zip(tensors, th.stack(list(tensors.values())).tolist(), strict=True))
    return result
