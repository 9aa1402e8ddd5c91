"""SB3's collection loop, with the same callbacks and random numbers, less overhead, and metadata for the critic."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from sb3_cv.batches import Observations, PolicyInput, map_tensors, select_rows, split_observations
from sb3_cv.policies.factory import create_policy_adapter
from sb3_cv.policies.stock import is_stock_policy
from sb3_cv.rollout.buffers import add_extra_inputs, add_step, create_stock_buffer, is_stock_buffer, resize_buffer
from sb3_cv.rollout.builder import CollectionMetadata, Truncation, compute_buffer_gae, find_final_states
from sb3_cv.rollout.env_step import create_step_function
from sb3_cv.rollout.episode_quotas import EpisodeQuotas
from sb3_cv.rollout.extra_inputs import CriticInputs, ExtraInputRecorder
from sb3_cv.rollout.normalization import NormalizationHistory
from sb3_cv.rollout.vector_env import find_reset_steps


class RolloutCollector:
    """Collects the rollouts of one model.

    :param env_count: The number of environments.
    :ivar is_last_observation_stale: Whether the environments may have been stepped since the model's last observation,
        by an evaluation or an interrupted rollout. The critic then does not get the next transition.
    """

    def __init__(self, env_count: int) -> None:
        self.next_episode_steps = np.zeros(env_count, int)
        self.is_last_observation_stale = False
        self.normalization: NormalizationHistory | None = None
        self.extra_inputs: ExtraInputRecorder | None = None

    def collect_rollout(
        self,
        model: OnPolicyAlgorithm,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        critic_inputs: CriticInputs | None,
        n_episodes: int | None = None,
        use_masking: bool = False,
    ) -> CollectionMetadata | None:
        """Fill ``rollout_buffer``. Return ``None`` if the callback stops the training.

        :param model: The model, whose counters and last observation are updated as in SB3.
        :param env: The training environment.
        :param callback: Called as in SB3, with SB3's local variables.
        :param rollout_buffer: The model's buffer.
        :param n_rollout_steps: The number of steps per environment.
        :param critic_inputs: What the critic reads. With ``None``, the metadata does not suffice for ``build_rollout``.
        :param n_episodes: Collect this many complete episodes instead, without a bootstrap at a time limit.
        :param use_masking: Whether to sample under the environment's ``action_masks()``.
        """
        env_count = env.num_envs
        model.policy.set_training_mode(False)
        quotas = None
        if n_episodes is not None:
            quotas = EpisodeQuotas(n_episodes, env_count, model._total_timesteps)
            self._start_new_episodes(model, env)
        rollout_buffer.reset()
        if model.use_sde:
            model.policy.reset_noise(env_count)
        callback.on_rollout_start()

        stock_buffer = rollout_buffer if is_stock_buffer(rollout_buffer) else create_stock_buffer(rollout_buffer)
        is_first_observation_stale = self.is_last_observation_stale
        self.is_last_observation_stale = True  # until the rollout is complete
        self.normalization = NormalizationHistory(env, self.normalization)
        step_env = self.normalization.wrap_step_function(create_step_function(env), critic_inputs is not None)
        adapter = create_policy_adapter(model.policy)
        extra_inputs = ExtraInputRecorder(model, adapter, env, use_masking, critic_inputs, self.extra_inputs)
        self.extra_inputs = extra_inputs
        extra_inputs.prepare_buffer(stock_buffer)
        self._check_observations(model, model._last_obs)
        has_callback = not _is_empty_callback(callback)
        is_observed = has_callback or stock_buffer is not rollout_buffer
        policy = None
        truncations: list[Truncation] = []
        reset_masks: dict[int, np.ndarray] = {}  # by step, where an episode has ended
        n_steps = 0
        # The names are those of the local variables in SB3's loop.
        callback_locals: dict[str, Any] = {
            "self": model,
            "env": env,
            "callback": callback,
            "rollout_buffer": rollout_buffer,
            "n_rollout_steps": n_rollout_steps,
        }

        while n_steps < n_rollout_steps if quotas is None else quotas.is_unfilled():
            if policy is not model.policy:
                policy = model.policy
                sample_actions = create_policy_adapter(policy).create_sampler(env_count, is_observed)
                accepts_arrays = getattr(sample_actions, "accepts_arrays", False)
            if model.use_sde and model.sde_sample_freq > 0 and n_steps % model.sde_sample_freq == 0:
                model.policy.reset_noise(env_count)
            last_observations: Observations = model._last_obs
            obs_tensor = last_observations if accepts_arrays else obs_as_tensor(last_observations, model.device)
            actions, values, log_probs, lstm_states = sample_actions(extra_inputs.build_inputs(obs_tensor))
            clipped_actions = _transform_actions(model, actions)
            new_obs, rewards, dones, infos = step_env(clipped_actions)
            model.num_timesteps += env_count
            if extra_inputs.privileged is not None:
                extra_inputs.privileged.record_step(infos, dones)

            callback_locals.update(
                n_steps=n_steps,
                obs_tensor=obs_tensor,
                actions=actions,
                values=values,
                log_probs=log_probs,
                clipped_actions=clipped_actions,
                new_obs=new_obs,
                rewards=rewards,
                dones=dones,
                infos=infos,
            )
            step_kwargs = extra_inputs.get_buffer_kwargs()
            if step_kwargs:
                callback_locals.update(action_masks=extra_inputs.action_masks, lstm_states=lstm_states)
            if has_callback:
                callback.update_locals(callback_locals)
                if not callback.on_step():
                    return None
            self._check_observations(model, new_obs)
            model._update_info_buffer(infos, dones)

            if done_indices := dones.nonzero()[0].tolist():
                reset_masks[n_steps] = find_reset_steps(dones, infos)
                if quotas is None:
                    truncations += self._bootstrap_rewards(model, callback_locals, done_indices)
            if quotas is not None:
                quotas.record_step(np.logical_and(dones, np.logical_not(reset_masks.get(n_steps, False))))
            if has_callback:
                callback_locals.update(idx=env_count - 1, done=dones[-1])
            if stock_buffer.full:
                resize_buffer(stock_buffer, 2 * stock_buffer.buffer_size)
            if isinstance(model.action_space, spaces.Discrete):
                actions = actions.reshape(-1, 1)
            step_data: Any = (model._last_obs, actions, rewards, model._last_episode_starts, values, log_probs)
            if step_kwargs:
                add_extra_inputs(stock_buffer, **step_kwargs)
            add_step(stock_buffer, *step_data)
            if stock_buffer is not rollout_buffer:
                rollout_buffer.add(*step_data, **step_kwargs)
            if lstm_states is not None:
                vars(model)["_last_lstm_states"] = lstm_states
            model._last_obs = new_obs
            model._last_episode_starts = dones
            n_steps += 1

        if stock_buffer.buffer_size != n_steps:
            resize_buffer(stock_buffer, n_steps)
        values = extra_inputs.predict_final_values(obs_as_tensor(new_obs, model.device), lstm_states, range(env_count))
        is_reset_step = np.zeros((n_steps, env_count), bool)
        for step_index, reset_mask in reset_masks.items():
            is_reset_step[step_index] = reset_mask
        # A reset step gets a zero advantage, for code that reads the buffer without the mask.
        stock_buffer.rewards[is_reset_step] = stock_buffer.values[is_reset_step]
        last_values = values.cpu().numpy().ravel()
        all_dones = np.concatenate([stock_buffer.episode_starts[1:], dones[None]]) > 0
        *_, advantages = compute_buffer_gae(stock_buffer, stock_buffer.rewards, all_dones, last_values)
        stock_buffer.advantages = advantages.numpy().reshape(env_count, n_steps).T.copy()
        stock_buffer.returns = stock_buffer.advantages + stock_buffer.values
        if stock_buffer is not rollout_buffer:
            rollout_buffer.compute_returns_and_advantage(last_values=values, dones=dones)
        loss_mask = np.ones_like(all_dones) if quotas is None else quotas.compute_loss_mask(all_dones & ~is_reset_step)
        if use_masking:
            # The mask of a truncated episode's final state is unknown, so the critic keeps SB3's bootstrap there.
            truncations = [truncation for truncation in truncations if truncation.observation is None]
        final_observations, final_steps = find_final_states(stock_buffer, new_obs, all_dones[-1], truncations)
        row_inputs, final_inputs = extra_inputs.collect_critic_inputs(stock_buffer, final_observations, final_steps)
        metadata = CollectionMetadata(
            buffer=stock_buffer,
            model_buffer=rollout_buffer,
            actions=stock_buffer.actions.copy(),
            rewards=stock_buffer.rewards.copy(),
            advantages=advantages.numpy(),
            normalization=self.normalization,
            truncations=truncations,
            is_first_observation_stale=is_first_observation_stale,
            critic_inputs=row_inputs,
            final_inputs=final_inputs,
            final_steps=final_steps,
            last_values=last_values,
            dones=all_dones,
            episode_steps=self._advance_episode_steps(stock_buffer.episode_starts),
            loss_mask=loss_mask,
            is_reset_step=is_reset_step,
        )
        self.is_last_observation_stale = False
        callback.update_locals(callback_locals | {"n_steps": n_steps, "values": values, "actions": actions})
        callback.on_rollout_end()
        self._check_rewards(model, metadata)
        return metadata

    def _start_new_episodes(self, model: Any, env: VecEnv) -> None:
        if self.is_last_observation_stale or not np.all(model._last_episode_starts):
            model._last_obs = env.reset()
            model._last_episode_starts = np.ones(env.num_envs, bool)
            self.is_last_observation_stale = False

    def _advance_episode_steps(self, episode_starts: np.ndarray) -> np.ndarray:
        """Return the index of each step within its episode, [step, env], and continue the count in the next rollout."""
        step_indices = np.arange(len(episode_starts))[:, None]
        start_indices = np.maximum.accumulate(np.where(episode_starts > 0, step_indices, -self.next_episode_steps))
        episode_steps = step_indices - start_indices
        self.next_episode_steps = episode_steps[-1] + 1
        return episode_steps

    def _bootstrap_rewards(
        self, model: OnPolicyAlgorithm, variables: dict[str, Any], done_indices: list[int]
    ) -> list[Truncation]:
        """Add γ V(final state) to each truncated episode's reward in the loop's ``variables``, as SB3 does."""
        step_index = variables["n_steps"]
        infos = variables["infos"]
        truncations = []
        final_observations = {}
        for env_index in done_indices:
            if not infos[env_index].get("TimeLimit.truncated", False):
                continue
            if (final_observation := infos[env_index].get("terminal_observation")) is None:
                truncations.append(Truncation(step_index=step_index, env_index=env_index))
            else:
                final_observations[env_index] = final_observation

        # A custom policy gets SB3's calls, one per environment. A stock policy evaluates all states at once.
        batches = [([env_index], observation) for env_index, observation in final_observations.items()]
        if len(batches) > 1 and is_stock_policy(model.policy):
            batches = [(list(final_observations), _stack_observations(list(final_observations.values())))]
        for env_indices, batch in batches:
            observation_tensor, _ = model.policy.obs_to_tensor(batch)
            observations = map_tensors(lambda part: part.cpu().numpy(), observation_tensor)
            self._check_observations(model, observations)
            assert self.extra_inputs is not None
            values = self.extra_inputs.predict_final_values(
                observation_tensor, variables.get("lstm_states"), env_indices
            )
            for row, (env_index, value) in enumerate(zip(env_indices, values.flatten().tolist(), strict=True)):
                bootstrap = model.gamma * value
                variables["rewards"][env_index] += bootstrap
                observation = select_rows(observations, slice(row, row + 1))
                truncations.append(
                    Truncation(step_index=step_index, env_index=env_index, observation=observation, bootstrap=bootstrap)
                )
            variables.update(terminal_obs=select_rows(observation_tensor, slice(-1, None)), terminal_value=values[-1])
        return truncations

    def _check_observations(self, model: OnPolicyAlgorithm, observations: Observations) -> None:
        """Raise for a non-finite entry, unless the policy removes it."""
        for key, part in split_observations(observations).items():
            if part.dtype.kind == "f" and np.count_nonzero(np.isfinite(part)) < part.size:
                inputs = PolicyInput(observations=obs_as_tensor(observations, model.device))
                if create_policy_adapter(model.policy).has_finite_outputs(inputs):
                    return
                field = f"observation[{key!r}]" if key else "observation"
                raise self._create_non_finite_error(model, field, model.num_timesteps)

    def _check_rewards(self, model: OnPolicyAlgorithm, metadata: CollectionMetadata) -> None:
        """Raise for a non-finite reward, unless a callback or a custom buffer has replaced it."""
        advantages = getattr(metadata.model_buffer, "advantages", None)
        if not isinstance(advantages, np.ndarray) or np.isfinite(advantages).all():
            return
        rewards = metadata.get_training_rewards()
        non_finite_steps = np.flatnonzero(~np.isfinite(rewards).all(1))
        if not len(non_finite_steps):
            raise ValueError(f"The rollout that ended at step {model.num_timesteps} has a NaN or infinite advantage")
        later_step_count = len(rewards) - 1 - non_finite_steps[0]
        raise self._create_non_finite_error(model, "reward", model.num_timesteps - later_step_count * rewards.shape[1])

    def _create_non_finite_error(self, model: OnPolicyAlgorithm, field: str, timestep: int) -> ValueError:
        """Return the error, and leave the model in a state in which it can train again."""
        assert self.normalization is not None
        self.normalization.restore_finite_statistics()
        model._last_obs = None  # the next ``learn`` resets the environments
        return ValueError(f"The environment returned a NaN or infinite {field} at step {timestep}")


def _is_empty_callback(callback: BaseCallback) -> bool:
    """Return whether a callback is the placeholder that SB3 uses without one."""
    if type(callback) is CallbackList:
        return all(map(_is_empty_callback, callback.callbacks))
    return type(callback) is ConvertCallback and callback.callback is None


def _stack_observations(observations: list[Any]) -> Observations:
    if isinstance(observations[0], dict):
        return {key: np.array([observation[key] for observation in observations]) for key in observations[0]}
    return np.array(observations)


def _transform_actions(model: OnPolicyAlgorithm, actions: np.ndarray) -> np.ndarray:
    """Return sampled actions as the environment receives them."""
    space = model.action_space
    if not isinstance(space, spaces.Box):
        return actions
    if model.policy.squash_output:
        return model.policy.unscale_action(actions)
    return np.minimum(np.maximum(actions, space.low[None]), space.high[None])  # faster than broadcasting
