"""Conversions between raw values and those of ``VecNormalize``, whose statistics change at every step.

An entry that the policy got unchanged from ``VecNormalize`` is stored as the wrapper received it. Any other entry is
denormalized, so that it includes the effect of a wrapper or callback outside ``VecNormalize``.
"""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack, VecNormalize, unwrap_vec_normalize

from sb3_cv.batches import Observations, Transitions, join_observations, split_observations
from sb3_cv.rollout.env_step import StepFunction
from sb3_cv.torch_support.inspection import is_unmodified_instance

# The mean, variance and count of the discounted return, and then of each normalized part of the observation.
type Statistics = list[tuple[np.ndarray, np.ndarray, float]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Normalizer:
    """The current statistics of ``VecNormalize`` on the device. The defaults describe an environment without it.

    :param observation_moments: The mean and the standard deviation, [1, *shape], of each normalized part by key.
    :param observation_limit: ``clip_obs``.
    :param reward_scale: The raw size of a normalized reward of 1.
    :param reward_limit: ``clip_reward`` in raw units.
    """

    observation_moments: dict[str, tuple[th.Tensor, th.Tensor]]
    observation_limit: float = np.inf
    reward_scale: float = 1.0
    reward_limit: float = np.inf

    def normalize_transitions(self, transitions: Transitions) -> Transitions:
        """Return transitions with the observations that the policy would get now, and clipped raw rewards.

        :param transitions: Raw transitions.
        """
        parts = split_observations(transitions.inputs.observations)
        for key, (mean, std) in self.observation_moments.items():
            parts[key] = (parts[key] - mean).div_(std).clamp_(-self.observation_limit, self.observation_limit)
        inputs = replace(transitions.inputs, observations=join_observations(parts, transitions.inputs.observations))
        return replace(transitions, inputs=inputs, rewards=self.clip_rewards(transitions.rewards))

    def clip_rewards(self, rewards: th.Tensor) -> th.Tensor:
        """Return raw rewards, clipped as ``VecNormalize`` would clip them now.

        :param rewards: [N], raw.
        """
        return rewards.clamp(-self.reward_limit, self.reward_limit)


class NormalizationHistory:
    """The inputs and statistics of the ``VecNormalize`` inside an environment, before a rollout and after each step.

    :param env: The environment. If it has no ``VecNormalize``, every conversion is the identity.
    :param previous: The previous rollout's history, from which a frame stack may still hold frames.
    """

    def __init__(self, env: VecEnv, previous: "NormalizationHistory | None" = None) -> None:
        self.wrapper = unwrap_vec_normalize(env)
        self.env_count = env.num_envs
        self.frame_stacks: list[Any] = []  # outside the wrapper, outermost first
        self.observation_keys: list[str] = []
        self.running_moments: list[Any] = []
        self.statistics: list[Statistics] = []
        self.raw_rewards: list[np.ndarray] = []
        self.raw_frames: list[list[np.ndarray]] = []  # [env, *shape] for each of ``observation_keys``
        self.raw_final_frames: dict[tuple[int, int], list[np.ndarray]] = {}  # by index in ``statistics``, and env
        self.first_index = 0  # of the entry before the rollout's first step
        if self.wrapper is None:
            return
        while isinstance(env, VecEnvWrapper) and env is not self.wrapper:
            if isinstance(env, VecFrameStack):
                self.frame_stacks.append(env.stacked_obs)
            env = env.venv
        observation_moments = split_observations(self.wrapper.obs_rms) if self.wrapper.norm_obs else {}
        self.observation_keys = list(observation_moments)
        self.running_moments = [self.wrapper.ret_rms, *observation_moments.values()]
        if previous and previous.wrapper is self.wrapper and previous.observation_keys == self.observation_keys:
            earlier_entries = slice(-1 - sum(stack.n_stack - 1 for stack in self.frame_stacks), -1)
            self.statistics = previous.statistics[earlier_entries]
            self.raw_frames = previous.raw_frames[earlier_entries]
            self.first_index = len(self.statistics)
        self.statistics.append(self._get_statistics())
        # Before its first reset, a loaded wrapper has no observation, or one for another number of environments.
        parts = split_observations(self.wrapper.old_obs)
        self.raw_frames.append(
            [
                np.resize(parts.get(key, ()), (self.env_count, *moments.mean.shape))
                for key, moments in observation_moments.items()
            ]
        )

    def wrap_step_function(self, step_env: StepFunction, records_raw_data: bool) -> StepFunction:
        """Return a step function that also records into this history.

        :param step_env: The step function of the outermost environment.
        :param records_raw_data: Whether to record the raw observations and rewards, or only the statistics.
        """
        wrapper = self.wrapper
        if wrapper is None:
            return step_env

        def step_and_record_statistics(actions: np.ndarray) -> Any:
            result = step_env(actions)
            self.statistics.append(self._get_statistics())
            return result

        if not records_raw_data:
            return step_and_record_statistics
        is_stock_wrapper = is_unmodified_instance(wrapper, VecNormalize)
        normalize_obs = wrapper.normalize_obs
        final_observations = []

        def record_final_observation(observation: Any) -> Any:
            # The wrapper overwrites each raw terminal observation, and passes it only to this method.
            if observation is not wrapper.old_obs:
                final_observations.append(self._copy_frames(observation))
            return normalize_obs(observation)

        def step_and_record(actions: np.ndarray) -> Any:
            if is_stock_wrapper:
                vars(wrapper)["normalize_obs"] = record_final_observation
            try:
                result = step_and_record_statistics(actions)
            finally:
                if is_stock_wrapper:
                    del vars(wrapper)["normalize_obs"]
            if final_observations:
                done_keys = [(len(self.raw_frames), env_index) for env_index in np.flatnonzero(result[2]).tolist()]
                if len(done_keys) == len(final_observations):
                    self.raw_final_frames.update(zip(done_keys, final_observations, strict=True))
                final_observations.clear()
            self.raw_rewards.append(np.array(wrapper.old_reward))
            self.raw_frames.append(self._copy_frames(wrapper.old_obs))
            return result

        return step_and_record

    def restore_finite_statistics(self) -> None:
        """Reset ``VecNormalize`` to the last finite statistics, because a NaN in them would be permanent."""
        if self.wrapper is None:
            return
        self.wrapper.returns[~np.isfinite(self.wrapper.returns)] = 0
        for statistics in reversed(self.statistics):
            if all(np.isfinite(variance).all() for _, variance, _ in statistics):
                for moments, (mean, variance, count) in zip(self.running_moments, statistics, strict=True):
                    moments.mean = mean
                    moments.var = variance
                    moments.count = count
                return

    def create_normalizer(self, observations: Observations) -> Normalizer:
        """Return the current statistics.

        :param observations: Tensors as the policy observes them, which determine the shapes and the device.
        """
        wrapper = self.wrapper
        if wrapper is None:
            return Normalizer(observation_moments={})
        moments = {}
        for key, part in self._find_normalized_parts(observations).items():
            lags, stack_axis = self._get_stack_layout(key)
            mean, std = self._upload_moments([self._get_statistics()], key, part.device)
            moments[key] = (th.cat([mean] * len(lags), stack_axis), th.cat([std] * len(lags), stack_axis))
        normalizer = Normalizer(observation_moments=moments, observation_limit=wrapper.clip_obs)
        if not wrapper.norm_reward:
            return normalizer
        reward_scale = float(np.sqrt(wrapper.ret_rms.var + wrapper.epsilon))
        return replace(normalizer, reward_scale=reward_scale, reward_limit=wrapper.clip_reward * reward_scale)

    def denormalize_observations(
        self, observations: Observations, step_indices: np.ndarray, env_indices: np.ndarray, ends_episode: np.ndarray
    ) -> Observations:
        """Return raw observations.

        :param observations: N rows, as the policy observed them.
        :param step_indices: [N], the number of steps of this rollout that preceded each row.
        :param env_indices: [N], the environment of each row.
        :param ends_episode: [N], whether a row is a terminal observation.
        """
        parts = split_observations(observations)
        entry_indices = self.first_index + step_indices
        for key, part in self._find_normalized_parts(observations).items():
            assert self.wrapper is not None
            key_index = self.observation_keys.index(key)
            lags, stack_axis = self._get_stack_layout(key)
            means, stds = self._upload_moments(self.statistics, key, part.device)
            all_frames = np.array([frames[key_index] for frames in self.raw_frames], np.float32)  # [entry, env, ...]
            raw_frames = []
            for lag, observed in zip(lags, part.chunk(len(lags), stack_axis), strict=True):
                frame_indices = np.maximum(entry_indices - lag, 0)
                candidates = all_frames[frame_indices, env_indices]
                for row in np.flatnonzero(ends_episode) if lag == 0 else ():
                    if final_frames := self.raw_final_frames.get((entry_indices[row], env_indices[row])):
                        candidates[row] = final_frames[key_index]
                raw = th.as_tensor(candidates, device=part.device)
                indices = th.as_tensor(frame_indices, device=part.device)
                mean = means.index_select(0, indices)
                std = stds.index_select(0, indices)
                expected = ((raw - mean) / std).clamp(-self.wrapper.clip_obs, self.wrapper.clip_obs)
                raw_frames.append(th.where((observed - expected).abs() < 1e-4, raw, observed * std + mean))
            parts[key] = th.cat(raw_frames, stack_axis)
        return join_observations(parts, observations)

    def split_rewards(self, rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the raw rewards, and what was added to them after normalization, in raw units.

        :param rewards: [step, env], as the rollout buffer stores them, without bootstraps.
        """
        if self.wrapper is None:
            return rewards, np.zeros_like(rewards)
        raw_rewards = np.nan_to_num(self.raw_rewards, posinf=0.0, neginf=0.0)  # a callback has replaced such values
        if not self.wrapper.norm_reward:
            return raw_rewards, rewards - raw_rewards
        return_variances = np.array([statistics[0][1] for statistics in self.statistics[self.first_index + 1 :]])
        scales = np.sqrt(return_variances + self.wrapper.epsilon).reshape(-1, 1)
        limits = self.wrapper.clip_reward * scales
        return raw_rewards, rewards * scales - raw_rewards.clip(-limits, limits)

    def _get_statistics(self) -> Statistics:
        # SB3 replaces these arrays and never mutates them, so they need no copy.
        return [(moments.mean, moments.var, moments.count) for moments in self.running_moments]

    def _copy_frames(self, observations: Observations) -> list[np.ndarray]:
        if isinstance(observations, dict):
            return [np.array(observations[key]) for key in self.observation_keys]
        return [np.array(observations) for _ in self.observation_keys]

    def _find_normalized_parts(self, observations: Observations) -> dict[str, th.Tensor]:
        """Return the parts to convert. One that an unknown wrapper has reshaped stays as the policy observed it."""
        parts = split_observations(observations)
        normalized_parts = {}
        for key, moments in zip(self.observation_keys, self.running_moments[1:], strict=True):
            lags, stack_axis = self._get_stack_layout(key)
            expected_shape = [1, *moments.mean.shape]
            expected_shape[stack_axis] *= len(lags)
            if key in parts and parts[key].is_floating_point() and list(parts[key].shape[1:]) == expected_shape[1:]:
                normalized_parts[key] = parts[key]
        return normalized_parts

    def _get_stack_layout(self, key: str) -> tuple[list[int], int]:
        """Return the age in steps of each stacked frame of a part, and the axis along which they are stacked."""
        stacks = [getattr(stack, "sub_stacked_observations", {}).get(key, stack) for stack in self.frame_stacks]
        stacks = [stack for stack in stacks if hasattr(stack, "stack_dimension")]
        lags = [sum(ages) for ages in itertools.product(*(reversed(range(stack.n_stack)) for stack in stacks))]
        return lags, stacks[0].stack_dimension if stacks else -1

    def _upload_moments(self, history: list[Statistics], key: str, device: th.device) -> tuple[th.Tensor, th.Tensor]:
        """Return the mean and the standard deviation of one part, [len(history), *shape]."""
        assert self.wrapper is not None
        index = 1 + self.observation_keys.index(key)
        mean = np.array([statistics[index][0] for statistics in history], np.float32)
        std = np.sqrt(np.array([statistics[index][1] for statistics in history]) + self.wrapper.epsilon)
        return th.as_tensor(mean, device=device), th.as_tensor(std.astype(np.float32), device=device)
