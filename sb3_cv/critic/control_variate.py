"""The composition of the critic's network, replay buffer, trainer and monitor."""

from typing import Any

import torch as th

from sb3_cv.batches import Metrics, PolicyInput
from sb3_cv.config import Config, Options
from sb3_cv.critic.budget import ParentWork, compute_share_factor, resolve_budget
from sb3_cv.critic.correction import build_correction, evaluate_control_variate
from sb3_cv.critic.monitor import CriticMonitor
from sb3_cv.critic.network import QNetwork
from sb3_cv.critic.trainer import CriticTrainer
from sb3_cv.estimators.expectations import CriticOutput
from sb3_cv.estimators.surrogate import Correction
from sb3_cv.policies.adapters import PolicyAdapter
from sb3_cv.rollout.builder import Rollout
from sb3_cv.rollout.extra_inputs import CriticInputs
from sb3_cv.rollout.replay_buffer import ReplayBuffer
from sb3_cv.torch_support.copying import ModuleSnapshot

DEFAULT_REPLAY_SIZE = 200_000
MIN_REPLAYED_ROLLOUTS = 8


def get_critic_structure(options: Options) -> dict[str, Any]:
    """Return, by option name, what is fixed when a critic is constructed.

    :param options: Options with a control variate.
    """
    return {
        "control_variate": options["control_variate"] == "quadratic",
        "critic_arch": tuple(options["critic_arch"]),
        "critic_class": options["critic_class"],
        "critic_kwargs": options["critic_kwargs"],
        "privileged_info": options["privileged_info"],
        "critic_features": options["critic_features"],
        "replay_size": options["replay_size"],
        "replay_bytes": options["replay_bytes"],
    }


class ControlVariate:
    """A critic with all of its state.

    :param options: The options that determine its structure.
    :param adapter: The policy, whose spaces, extractor and device it uses.
    :param seed: The seed of its initialization and generators. The global generators are not advanced.
    :param rollout_size: The steps per rollout, which determine the default ``replay_size``.
    """

    def __init__(self, options: Options, adapter: PolicyAdapter, seed: int, rollout_size: int = 0) -> None:
        policy = adapter.policy
        with th.random.fork_rng(devices=[]):
            th.default_generator.manual_seed((seed + 1) % 2**63)
            self.network = QNetwork(adapter, options)
        self.network.to(policy.device).eval()
        features = "policy" if self.network.uses_policy_features else "own"
        self.structure = get_critic_structure(options) | {"critic_features": features}
        self.trainer = CriticTrainer(self.network, seed)
        self.monitor = CriticMonitor()
        self._snapshot: ModuleSnapshot | None = None
        replay_size = options["replay_size"]
        self.replay_buffer = ReplayBuffer(
            policy.observation_space,
            policy.action_space,
            max(DEFAULT_REPLAY_SIZE, MIN_REPLAYED_ROLLOUTS * rollout_size) if replay_size == "auto" else replay_size,
            options["replay_bytes"],
            policy.device,
            _create_empty_inputs(self.network, adapter),
        )

    @property
    def required_inputs(self) -> CriticInputs:
        """What the collector must record for this critic."""
        return CriticInputs(privileged_sizes=self.network.privileged_sizes, has_history=self.network.history_size > 0)

    def resolve_budget(self, options: Options, work: ParentWork | None) -> tuple[float, int]:
        """Return the values of ``critic_updates_per_step`` and ``critic_batch_size``.

        :param options: The current options.
        :param work: The parent's computation, or ``None`` for no limit on the cost.
        """
        share_factor = 1.0
        # Elsewhere the unexplained variance is mostly that of the form of φ or of the rewards, and not a lack of fit.
        has_flexible_phi = options["control_variate"] == "mlp" and not self.network.action_encoder.is_discrete
        if has_flexible_phi and options["critic_objective"] == "td":
            share_factor = compute_share_factor(self.monitor.explained_variance.slope, self.monitor.predictive_power)
        return resolve_budget(
            options["critic_updates_per_step"], options["critic_batch_size"], work, self.network.sizes, share_factor
        )

    def fit_and_correct(
        self, rollout: Rollout, adapter: PolicyAdapter, config: Config
    ) -> tuple[Correction | None, Metrics]:
        """Train on a rollout and compute its correction, in the order that ``fit_critic`` gives.

        If the critic diverges, its training is undone and there is no correction.

        :param rollout: The new rollout.
        :param adapter: The policy that collected it.
        :param config: The iteration's options.
        """
        self._snapshot = ModuleSnapshot(self.network, self.trainer.optimizer)
        if config["fit_critic"] == "before":
            fit_metrics = self.fit_critic(rollout, adapter, config)
            correction, correction_metrics = self.compute_correction(rollout, config)
        else:
            correction, correction_metrics = self.compute_correction(rollout, config)
            fit_metrics = self.fit_critic(rollout, adapter, config)
        gradients = correction.gradients.mean_gradient
        if not self._snapshot.has_finite_weights(correction.advantage_offsets, correction.phi, gradients):
            self.undo_last_fit()
            return None, {"cv/critic_weight": 0.0}
        return correction, fit_metrics | correction_metrics

    def undo_last_fit(self) -> None:
        """After a divergence, restore the network, and discard the data and statistics that may have caused it."""
        if self._snapshot is not None:
            self._snapshot.restore_module()
        self.replay_buffer.clear_transitions()
        self.monitor = CriticMonitor()

    def fit_critic(
        self, rollout: Rollout, adapter: PolicyAdapter, config: Config, update_count: int | None = None
    ) -> Metrics:
        """Validate the critic on a rollout that it has not seen, then train it. Return the log values.

        :param rollout: The new rollout.
        :param adapter: The current policy.
        :param config: The iteration's options.
        :param update_count: The number of gradient steps, in place of that from ``critic_updates_per_step``.
        """
        network = self.network
        output, features = self._evaluate_rollout(rollout, config, is_validation=True)
        is_fitted = network.popart.variance > 0
        if self.monitor.update_validation_metrics(output, features, rollout, config, is_fitted):
            self.replay_buffer.clear_transitions()
        sample_inputs = rollout.select_samples(rollout.transitions.inputs)
        network.update_statistics(sample_inputs, rollout.select_samples(rollout.encoded_actions))

        if update_count is None:
            self.trainer.pending_update_count += len(rollout.sample_indices) * config["critic_updates_per_step"]
        else:
            self.trainer.pending_update_count += update_count
        if config["critic_objective"] == "td":
            self.replay_buffer.add_transitions(rollout.raw_transitions)
            self.trainer.fit_replay(self.replay_buffer, rollout, adapter, config)
        else:
            self.trainer.fit_rollout(rollout, config)
        trainer_metrics: Metrics = {"cv/critic_loss": self.trainer.loss, "cv/critic_updates": self.trainer.update_count}
        return self.monitor.get_metrics(config) | trainer_metrics

    def compute_correction(self, rollout: Rollout, config: Config) -> tuple[Correction, Metrics]:
        """Return the correction from the current critic, and its log values. Only the generator advances.

        :param rollout: The rollout to correct.
        :param config: The iteration's options.
        """
        output, features = self._evaluate_rollout(rollout, config, is_validation=False)
        fitted_eta = self.monitor.get_fitted_eta(rollout.select_samples(features), config)
        critic_weight = self.monitor.get_critic_weight(config)
        return build_correction(output, rollout, config, critic_weight, fitted_eta)

    @th.no_grad()
    def _evaluate_rollout(
        self, rollout: Rollout, config: Config, is_validation: bool
    ) -> tuple[CriticOutput, th.Tensor]:
        """Return the control variate and the features at the rollout's rows."""
        features = self.network.compute_features(rollout.transitions.inputs, rollout.policy_features)
        q_function = self.network.compute_q_values
        generator = self.trainer.generator
        output = evaluate_control_variate(q_function, features, rollout, config, generator, is_validation=is_validation)
        return output, features


def _create_empty_inputs(network: QNetwork, adapter: PolicyAdapter) -> PolicyInput:
    """Return the replay buffer's columns for the inputs other than the observations."""
    return PolicyInput(
        observations=None,
        action_masks=th.zeros(0, adapter.encoded_action_size, dtype=th.bool) if adapter.supports_masks else None,
        memory=adapter.create_empty_memory(),
        privileged_state={key: th.zeros(0, size) for key, size in network.privileged_sizes.items()} or None,
        history=th.zeros(0, network.history_size) if network.history_size else None,
    )
