"""The collection of all inputs other than the observations: masks, recurrent states, and those of the critic alone."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_cv.batches import Memory, Observations, PolicyInput, map_tensors, select_rows
from sb3_cv.policies.adapters import PolicyAdapter
from sb3_cv.policies.recurrent import convert_lstm_states
from sb3_cv.rollout.buffers import flatten_steps, read_policy_inputs
from sb3_cv.rollout.history import HistoryTracker
from sb3_cv.rollout.privileged import PrivilegedRecorder


@dataclass(frozen=True, slots=True, kw_only=True)
class CriticInputs:
    """What a critic reads besides the observations.

    :param privileged_sizes: The option ``privileged_info``.
    :param has_history: Whether it reads the history of the episode.
    """

    privileged_sizes: Mapping[str, int] = field(default_factory=dict)
    has_history: bool = False


def has_action_masks(env: VecEnv) -> bool:
    """Return whether the environment has discrete actions and an ``action_masks`` method.

    :param env: Any vectorized environment.
    """
    if isinstance(env.action_space, spaces.Box):
        return False
    base_env = env.unwrapped
    if isinstance(base_env, DummyVecEnv) and any(each.has_wrapper_attr("action_masks") for each in base_env.envs):
        return True  # an environment without the method then raises, and does not disable the others' masks
    with suppress(Exception):  # SB3 needs no working ``get_attr``
        return is_masking_supported(env)
    return False


def requires_action_masks(model: Any, env: VecEnv) -> bool:
    """Return whether a model's ``predict`` should get the environment's masks.

    :param model: A model with SB3's interface.
    :param env: The environment in which it acts.
    """
    return "action_masks" in inspect.signature(model.predict).parameters and has_action_masks(env)


class ExtraInputRecorder:
    """Supplies and records the extra inputs during one rollout.

    :param model: The model, with its last episode starts and any recurrent states.
    :param adapter: Its policy.
    :param env: The environment.
    :param use_masking: Whether to fetch action masks from it.
    :param critic_inputs: What the critic reads, or ``None`` without a critic.
    :param previous: The previous rollout's recorder.
    :ivar action_masks: As the environment returned them for the current step, or ``None``.
    """

    def __init__(
        self,
        model: Any,
        adapter: PolicyAdapter,
        env: VecEnv,
        use_masking: bool,
        critic_inputs: CriticInputs | None,
        previous: "ExtraInputRecorder | None",
    ) -> None:
        if previous is not None and previous.env is not env:
            previous = None
        self.model = model
        self.adapter = adapter
        self.env: VecEnv = env
        self.use_masking = use_masking
        self.critic_inputs = critic_inputs
        self.is_recurrent = isinstance(adapter.policy, RecurrentActorCriticPolicy)
        self.action_masks: np.ndarray | None = None
        self.history_tracker: HistoryTracker = HistoryTracker() if previous is None else previous.history_tracker
        self.privileged: PrivilegedRecorder | None = None
        if critic_inputs is not None and critic_inputs.privileged_sizes:
            sizes = critic_inputs.privileged_sizes
            self.privileged = PrivilegedRecorder(
                sizes, env, model._last_episode_starts, getattr(previous, "privileged", None)
            )

    def prepare_buffer(self, buffer: Any) -> None:
        """Give a recurrent buffer the masks of a maskable one, if the actions are discrete.

        :param buffer: The empty stock buffer.
        """
        if self.is_recurrent and self.adapter.supports_masks:
            buffer.action_masks = np.ones((buffer.buffer_size, buffer.n_envs, self.adapter.encoded_action_size), bool)

    def get_buffer_kwargs(self) -> dict[str, Any]:
        """Return the keyword arguments of the buffer's ``add`` for the current step."""
        kwargs: dict[str, Any] = {"action_masks": self.action_masks} if self.adapter.supports_masks else {}
        if self.is_recurrent:
            kwargs["lstm_states"] = self.model._last_lstm_states
        return kwargs

    def build_inputs(self, observations: Observations) -> PolicyInput:
        """Return the policy's input for the next step.

        :param observations: The model's last observations.
        """
        action_masks = self._fetch_action_masks() if self.use_masking else None
        memory = None
        if self.is_recurrent:
            memory = convert_lstm_states(self.model._last_lstm_states, self.model._last_episode_starts)
        return PolicyInput(observations=observations, action_masks=action_masks, memory=memory)

    def predict_final_values(self, observations: Observations, lstm_states: Any, env_indices: Sequence[int]) -> Any:
        """Return the value function, [N, 1], at states that continue their episodes.

        :param observations: N tensors.
        :param lstm_states: The recurrent states of all environments after the step, if there are any.
        :param env_indices: The environment of each row.
        """
        with th.no_grad():
            if not self.is_recurrent:
                return self.model.policy.predict_values(observations)
            memory = select_rows(convert_lstm_states(lstm_states, np.zeros(self.env.num_envs)), list(env_indices))
            return self.adapter.predict_values(PolicyInput(observations=observations, memory=memory))[:, None]

    def collect_critic_inputs(
        self, buffer: Any, final_observations: Observations, final_steps: tuple[np.ndarray, np.ndarray]
    ) -> tuple[PolicyInput, PolicyInput]:
        """Return the inputs of the buffer's rows that the buffer lacks, and all extra inputs of the final states.

        :param buffer: The full stock buffer, before it is flattened.
        :param final_observations: The final states.
        :param final_steps: The step and the environment that precede each of them.
        """
        row_inputs = PolicyInput(observations=None)
        if self.critic_inputs is None:
            return row_inputs, row_inputs
        final_inputs = self._find_successors(buffer, final_steps)
        if self.privileged is not None:
            states, final_states = self.privileged.get_states(final_steps)
            row_inputs = replace(row_inputs, privileged_state=states)
            final_inputs = replace(final_inputs, privileged_state=final_states)
        if self.critic_inputs.has_history:
            histories, final_histories = self.history_tracker.compute_histories(
                self.adapter, buffer, final_observations, final_steps
            )
            row_inputs = replace(row_inputs, history=histories)
            final_inputs = replace(final_inputs, history=final_histories)
        return map_tensors(flatten_steps, row_inputs), replace(final_inputs, observations=final_observations)

    def _find_successors(self, buffer: Any, final_steps: tuple[np.ndarray, np.ndarray]) -> PolicyInput:
        """Return the masks and the recurrent states after some steps: those of the next step, or the current ones."""
        stored_inputs = read_policy_inputs(buffer, observations=None)
        if stored_inputs.action_masks is None and stored_inputs.memory is None:
            return stored_inputs
        step_indices, env_indices = final_steps
        is_last = step_indices == buffer.buffer_size - 1
        rows = env_indices * buffer.buffer_size + step_indices
        successors = select_rows(stored_inputs, th.as_tensor(rows + ~is_last))
        current_inputs = map_tensors(lambda column: column.cpu(), self.build_inputs(None))
        current_inputs = select_rows(current_inputs, th.as_tensor(env_indices[is_last]))
        map_tensors(
            lambda current, column: column.index_put_((th.as_tensor(is_last),), current), current_inputs, successors
        )
        if successors.memory is None:
            return successors
        assert stored_inputs.memory is not None and stored_inputs.memory.step_ids is not None
        memory = Memory(
            actor_states=successors.memory.actor_states,
            value_states=successors.memory.value_states,
            episode_starts=th.zeros(len(rows), dtype=th.bool),
            step_ids=stored_inputs.memory.step_ids[rows] + 1,
        )
        return replace(successors, memory=memory)

    def _fetch_action_masks(self) -> th.Tensor:
        self.action_masks = get_action_masks(self.env)
        mask_size = self.adapter.encoded_action_size
        if self.action_masks.size != self.env.num_envs * mask_size:
            raise ValueError(
                f"action_masks() returned the shape {self.action_masks.shape[1:]}, and {self.env.action_space} needs "
                f"{mask_size} entries: one for each category of each component"
            )
        return th.as_tensor(self.action_masks.reshape(-1, mask_size).astype(bool), device=self.model.device)
