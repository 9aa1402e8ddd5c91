"""The iteration that all algorithms share: collect, upload, fit the critic, correct, update the policy, log."""

from abc import abstractmethod
from dataclasses import replace
from types import EllipsisType
from typing import Any, ClassVar, Self

import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import explained_variance
from stable_baselines3.common.vec_env import VecEnv

from sb3_cv.algorithms.optimization import DivergenceError, rollback_on_divergence
from sb3_cv.algorithms.policy_update import PolicyUpdate
from sb3_cv.algorithms.pretraining import PretrainedAlgorithm
from sb3_cv.algorithms.sparse_rewards import compute_exploration_log_std, compute_parameter_checksum
from sb3_cv.algorithms.stabilizers import ActionStabilizers, downweight_outliers, update_running_variance
from sb3_cv.batches import Metrics, transfer_scalars
from sb3_cv.config import Config
from sb3_cv.critic.control_variate import ControlVariate
from sb3_cv.estimators.surrogate import Correction, compute_signal_variance, rescale_correction
from sb3_cv.policies.adapters import PolicyAdapter
from sb3_cv.policies.factory import create_policy_adapter
from sb3_cv.policies.stock import STOCK_POLICY_CLASSES
from sb3_cv.rollout.buffers import is_stock_buffer
from sb3_cv.rollout.builder import CollectionMetadata, Rollout, build_rollout, matches_collection
from sb3_cv.rollout.collector import RolloutCollector
from sb3_cv.rollout.extra_inputs import has_action_masks
from sb3_cv.rollout.minibatches import Minibatch, upload_samples
from sb3_cv.torch_support.cuda_graphs import GraphRecorder

POLICY_ALGORITHMS = {MaskableActorCriticPolicy: "MaskableSteinPPO", RecurrentActorCriticPolicy: "RecurrentSteinPPO"}


class ControlVariateAlgorithm(PretrainedAlgorithm):
    """Precedes the SB3 parent in a class's bases. A subclass supplies the constructor and ``_update_policy``.

    :ivar last_correction: The correction of the last rollout.
    :ivar is_exploring: False after any update that was not one of the exploration for a sparse reward. The name is a
        stored key.
    """

    initial_relative_std: ClassVar[float] = 0.5  # σ as a fraction of the action's half-range
    default_log_interval: ClassVar[int] = 1
    uses_get_distribution: ClassVar[bool] = False  # whether the parent calls it in place of ``evaluate_actions``

    normalize_advantage: bool
    last_correction: Correction | None = None
    is_exploring = True
    _collection_metadata: CollectionMetadata | None = None
    _policy_checksum: float | None

    @abstractmethod
    def _update_policy(self, update: PolicyUpdate) -> Metrics:
        """Improve the policy and its value function, and return the parent's log values."""

    def _setup_model(self) -> None:
        self._validate_attributes()
        self._check_policy_class()
        super()._setup_model()
        self._collector = RolloutCollector(self.n_envs)
        self._graph_recorder = GraphRecorder()
        options = self._get_options()
        adapter = create_policy_adapter(self.policy)
        self.critic = None
        if options["control_variate"] is not None:
            self.critic = ControlVariate(options, adapter, th.initial_seed(), self.n_envs * self.n_steps)
            vars(self)["critic_features"] = self.critic.structure["critic_features"]  # saved in place of "auto"
            if self.env is not None:
                self.critic.replay_buffer.check_memory()
        stabilizers = self._create_stabilizers(adapter, self._resolve_config())
        self._policy_checksum = None
        if stabilizers is not None:
            stabilizers.initialize_policy()
            if stabilizers.is_stock_policy and self.trained_steps == 0:
                self._policy_checksum = compute_parameter_checksum(self.policy)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the parent's generators and the critic's.

        :param seed: The seed. ``None`` changes nothing.
        """
        super().set_random_seed(seed)
        critic = getattr(self, "critic", None)  # the parent also calls this during setup
        if seed is not None and critic is not None:
            critic.trainer.set_seed(seed)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | EllipsisType = ...,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train as the parent does.

        :param total_timesteps: The minimum number of environment steps.
        :param callback: As in SB3.
        :param log_interval: The number of rollouts between log outputs. The default is the parent's.
        :param tb_log_name: The name of the TensorBoard run. The default is the name of this algorithm.
        :param reset_num_timesteps: Whether to restart the step count, or to continue the previous call.
        :param progress_bar: Whether to show a progress bar.
        """
        self._prepare_learning(reset_num_timesteps)
        self._warn_about_ignored_masks()
        return super().learn(
            total_timesteps=total_timesteps,
            callback=callback,
            log_interval=self.default_log_interval if isinstance(log_interval, EllipsisType) else log_interval,
            tb_log_name=tb_log_name or self.algorithm_name,
            reset_num_timesteps=reset_num_timesteps,
            progress_bar=progress_bar,
        )

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """Fill the buffer as the parent does. Return ``False`` if the callback stops the training.

        :param env: The training environment.
        :param callback: Called at each step and around the rollout.
        :param rollout_buffer: The buffer to fill.
        :param n_rollout_steps: The number of steps per environment.
        """
        return self._collect_rollout(env, callback, rollout_buffer, n_rollout_steps, use_masking=False)

    def _collect_rollout(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        use_masking: bool,
    ) -> bool:
        self._collection_metadata = None
        self._collection_metadata = self._collector.collect_rollout(
            self,
            env,
            callback,
            rollout_buffer,
            n_rollout_steps,
            None if self.critic is None else self.critic.required_inputs,
            getattr(self, "n_episodes", None),
            use_masking,
        )
        return self._collection_metadata is not None

    def train(self) -> None:
        """Update the critic and the policy on the contents of the rollout buffer."""
        self._update_learning_rate(self.policy.optimizer)
        if self._collection_metadata is not None and self._collection_metadata.is_reset_step.all():
            self._collection_metadata = None  # with n_steps=1, a rollout may have no samples
            return
        update, metrics = self._prepare_update()
        correction = None if update.samples is None else update.samples.correction
        self.policy.set_training_mode(True)
        try:
            with rollback_on_divergence(self.policy, self.policy.optimizer, self.num_timesteps), update.constrain_std():
                metrics |= self._update_policy(update)
        except DivergenceError:
            if self.critic is not None and correction is not None:
                self.critic.undo_last_fit()
            raise
        if correction is not None:
            metrics["cv/kl"] = update.measure_kl(correction.gradients.old_distribution)

        self.is_exploring = update.fixed_log_std is not None
        if self.is_exploring:
            metrics["cv/is_exploring"] = 1.0
            self._policy_checksum = compute_parameter_checksum(self.policy)
        self.last_correction = correction
        self.signal_variance = update.signal_variance
        self.trained_steps += self.rollout_buffer.buffer_size * self.rollout_buffer.n_envs
        self._record_metrics(metrics)

    def _prepare_update(self) -> tuple[PolicyUpdate, Metrics]:
        """Upload the rollout, fit the critic and compute the correction."""
        config = self._resolve_config()
        adapter = create_policy_adapter(self.policy, self.uses_get_distribution)
        metadata = self._collection_metadata
        self._collection_metadata = None
        if metadata is not None and not metadata.describes_buffer(self.rollout_buffer):
            metadata = None
        custom_buffer = None if is_stock_buffer(self.rollout_buffer) else self.rollout_buffer
        samples = None
        if custom_buffer is None:
            samples = upload_samples(self.rollout_buffer)
        elif metadata is not None:
            samples = upload_samples(metadata.buffer)
        if metadata is not None and samples is not None:
            samples = metadata.drop_reset_steps(samples)

        self.policy.set_training_mode(False)
        has_control_variate = config["control_variate"] is not None
        is_supported = False
        if samples is not None and (has_control_variate or config["stabilize"] or self._needs_distribution()):
            is_supported = adapter.has_supported_distribution(samples.inputs, samples.actions)
        metrics: Metrics = {}
        rollout = None
        if has_control_variate:
            if metadata is None or samples is None:
                self._report_fallback("the rollout buffer was not filled by the last call of collect_rollouts")
            elif not is_supported:
                self._report_fallback(f"{type(self.policy).__name__} has an unsupported action distribution")
            else:
                assert self.critic is not None
                rollout = build_rollout(samples, metadata, adapter, self.critic.network.uses_policy_features)
                samples, metrics = self._correct_samples(samples, rollout, metadata, adapter, config)
            if samples is None or samples.correction is None:
                config = self._resolve_config(control_variate=None)

        stabilizers = self._create_stabilizers(adapter, config)
        fixed_log_std = None
        may_explore = self.is_exploring and metadata is not None and not metadata.has_edited_advantages()
        if may_explore and stabilizers is not None and rollout is not None:
            fixed_log_std = compute_exploration_log_std(
                stabilizers, rollout, self.trained_steps, self.n_envs, self._may_be_pretrained()
            )
        update = PolicyUpdate(
            adapter=adapter,
            config=config,
            samples=samples,
            custom_buffer=custom_buffer,
            metadata=metadata,
            has_supported_distribution=is_supported,
            normalize_advantage=self.normalize_advantage,
            # A custom buffer may rescale the advantages when it samples them.
            signal_variance=self._compute_running_variance(samples, config) if custom_buffer is None else None,
            stabilizers=stabilizers,
            fixed_log_std=fixed_log_std,
            report_fallback=self._report_fallback,
            graph_recorder=self._graph_recorder,
        )
        return update, metrics

    def _correct_samples(
        self, samples: Minibatch, rollout: Rollout, metadata: CollectionMetadata, adapter: PolicyAdapter, config: Config
    ) -> tuple[Minibatch, Metrics]:
        if not matches_collection(rollout, samples, adapter):
            self._report_fallback("the policy that is being updated did not sample the actions in the rollout buffer")
            return samples, {}
        correction, metrics = self._fit_and_correct(rollout, adapter, config)
        if correction is None:
            self._report_fallback("the critic diverged and was restored; lower critic_learning_rate if this recurs")
            return samples, metrics
        advantages = rollout.trajectories.advantages
        if metadata.buffer is not self.rollout_buffer:  # each minibatch is rescaled against these advantages
            return replace(samples, advantages=advantages, correction=correction), metrics
        if metadata.has_edited_advantages():
            correction = rescale_correction(correction, advantages, samples.advantages)
        samples = replace(samples, correction=correction)
        if config["stabilize"] and self.normalize_advantage:
            samples = downweight_outliers(samples, rollout)
        return samples, metrics

    def _may_be_pretrained(self) -> bool:
        """Return whether the policy's parameters are not known to come from SB3's initialization and our updates."""
        if self._policy_checksum is None:  # a loaded model, or a policy of another class
            return self.trained_steps == 0
        return compute_parameter_checksum(self.policy) != self._policy_checksum

    def _prepare_learning(self, reset_num_timesteps: bool) -> None:
        self._validate_attributes()
        self._collector.is_last_observation_stale = not reset_num_timesteps and self._last_obs is not None

    def _get_policy_from_name(self, policy_name: str) -> Any:
        if "Lstm" in policy_name and policy_name not in self.policy_aliases:
            raise ValueError(f"Policy {policy_name} unknown to {type(self).__name__}: use RecurrentSteinPPO")
        return super()._get_policy_from_name(policy_name)

    def _check_policy_class(self) -> None:
        if not isinstance(self.policy_class, type):
            return
        for base_class, algorithm_name in POLICY_ALGORITHMS.items():
            is_subclass = issubclass(self.policy_class, base_class)
            if not is_subclass and self.algorithm_name == algorithm_name:
                raise ValueError(f"Policy must subclass {base_class.__name__}")  # sb3-contrib's wording
            if is_subclass and self.algorithm_name != algorithm_name:
                raise ValueError(
                    f"{type(self).__name__} cannot train {self.policy_class.__name__}: use {algorithm_name}"
                )

    def _warn_about_ignored_masks(self) -> None:
        if self.env is not None and has_action_masks(self.env):
            self._warn_once(f"{type(self).__name__} ignores the environment's action_masks(): use MaskableSteinPPO")

    def _report_fallback(self, reason: str) -> None:
        """Warn, once per model and reason, that an update has no control variate."""
        self._warn_once(f"{type(self).__name__} takes {self.parent_name}'s update, with no control variate: {reason}")

    def _needs_distribution(self) -> bool:
        """Return whether ``_update_policy`` reads the action distribution even without a control variate."""
        return False

    def _compute_running_variance(self, samples: Minibatch | None, config: Config) -> float | None:
        if config["scale_steps"] is None or samples is None or len(samples) < 2:
            return None
        rollout_variance = compute_signal_variance(samples.advantages, samples.correction).item()
        window_size = min(config["scale_steps"], self.trained_steps + len(samples))
        return update_running_variance(self.signal_variance, rollout_variance, len(samples) / window_size)

    def _create_stabilizers(self, adapter: PolicyAdapter, config: Config) -> ActionStabilizers | None:
        if config["stabilize"] and isinstance(self.action_space, spaces.Box):
            relative_std = None if "log_std_init" in self.policy_kwargs else self.initial_relative_std
            return ActionStabilizers(adapter, config, relative_std, self.policy_class in STOCK_POLICY_CLASSES)
        return None

    def _record_metrics(self, metrics: Metrics) -> None:
        buffer = self.rollout_buffer
        metrics["train/explained_variance"] = explained_variance(buffer.values.ravel(), buffer.returns.ravel())
        if hasattr(self.policy, "log_std"):
            metrics["train/std"] = self.policy.log_std.detach().exp().mean()
        for key, value in transfer_scalars(metrics).items():
            self.logger.record(key, value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _excluded_save_params(self) -> list[str]:
        transient = ["last_correction", "_collector", "_collection_metadata", "_graph_recorder", "_policy_checksum"]
        return [*super()._excluded_save_params(), *transient]
