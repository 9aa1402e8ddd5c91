"""Fitting the critic: to Retrace targets from the replay buffer, or to one rollout's advantages (FitQ, MinVar)."""

from collections.abc import Callable

import numpy as np
import torch as th
from torch.nn import functional as F

from sb3_cv.batches import Observations, select_rows
from sb3_cv.config import Config
from sb3_cv.critic.heads import LinearReadoutHead
from sb3_cv.critic.losses import RegressionLoss, differentiate_error_weighted_loss, differentiate_squared_loss
from sb3_cv.critic.network import QNetwork
from sb3_cv.critic.targets import MAX_UPDATES_PER_REFRESH, plan_refreshes, sample_targets
from sb3_cv.estimators.coefficients import compute_min_var_loss
from sb3_cv.estimators.distributions import DiagonalGaussian
from sb3_cv.estimators.expectations import differentiate_q
from sb3_cv.policies.adapters import PolicyAdapter
from sb3_cv.rollout.builder import Rollout
from sb3_cv.rollout.replay_buffer import ReplayBuffer
from sb3_cv.torch_support.cuda_graphs import MIN_STEP_COUNT, GradientStep, GraphRecorder
from sb3_cv.torch_support.fused_adam import create_fused_step, create_optimizer_step

WEIGHT_DECAY = 0.02

# Sets the parameters' gradients for the minibatch with the given indices, and returns its detached loss.
type GradientFunction = Callable[[th.Tensor], th.Tensor]


class CriticTrainer:
    """Owns the critic's optimizer, update budget and random number generators.

    :param network: The network to train, on its final device.
    :param seed: The seed of the generators.
    :ivar pending_update_count: Gradient steps that are due and not yet taken.
    :ivar update_count: Gradient steps taken so far.
    :ivar loss: The mean loss of the last group of steps.
    """

    def __init__(self, network: QNetwork, seed: int) -> None:
        self.network = network
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        is_real = all(parameter.is_floating_point() for parameter in self.parameters)
        self.optimizer = th.optim.AdamW(self.parameters, weight_decay=WEIGHT_DECAY, fused=is_real)
        self.pending_update_count = 0.0
        self.update_count = 0
        self.loss: th.Tensor | float = 0.0
        self._graph_recorder = GraphRecorder()
        self.set_seed(seed)

    def set_seed(self, seed: int) -> None:
        """Replace the generators, which are independent of the global ones.

        :param seed: The model's seed.
        """
        self.rng = np.random.default_rng([seed, 1])
        self.generator = th.Generator().manual_seed(int(self.rng.integers(2**62)))

    def fit_replay(self, replay_buffer: ReplayBuffer, rollout: Rollout, adapter: PolicyAdapter, config: Config) -> None:
        """Take the pending steps, in complete refreshes once the first is done.

        :param replay_buffer: The data, which includes ``rollout``.
        :param rollout: The newest rollout, which supplies the normalization and the discount factor.
        :param adapter: The current policy, whose Q is estimated.
        :param config: The iteration's options.
        """
        plan = plan_refreshes(self.network, replay_buffer, rollout, config)
        while self.pending_update_count >= (1 if self.update_count < plan.step_count else plan.step_count):
            step_count = min(int(self.pending_update_count), plan.step_count)
            self.pending_update_count -= step_count
            inputs, actions, targets = sample_targets(
                self.network, replay_buffer, plan, rollout, adapter, config, self.rng, self.generator
            )
            if len(targets):
                set_gradients = self._prepare_regression(inputs, actions, targets, differentiate_error_weighted_loss)
                self._run_gradient_steps(set_gradients, len(targets), step_count, config, plan.step_count // 2)

    def fit_rollout(self, rollout: Rollout, config: Config) -> None:
        """Take the pending steps on FitQ or MinVar (Liu et al., 2018), for which the network's output is φ itself.

        :param rollout: The data.
        :param config: The iteration's options.
        """
        network = self.network
        inputs = network.preprocess_inputs(
            rollout.select_samples(rollout.transitions.inputs), rollout.select_samples(rollout.policy_features)
        )
        actions = rollout.select_samples(rollout.encoded_actions)
        targets = rollout.trajectories.advantages * rollout.normalizer.reward_scale
        distribution = rollout.select_samples(rollout.old_distribution)
        is_regression = config["critic_objective"] == "fitq" and config["control_variate"] != "linear"
        if is_regression or not isinstance(distribution, DiagonalGaussian):
            set_gradients = self._prepare_regression(inputs, actions, targets, differentiate_squared_loss)
        else:
            set_gradients = self._prepare_action_gradient_loss(inputs, actions, targets, distribution, config)
        step_count = int(self.pending_update_count)
        self.pending_update_count -= step_count
        if step_count:
            self._run_gradient_steps(set_gradients, len(targets), step_count, config, MAX_UPDATES_PER_REFRESH // 2)

    def _prepare_regression(
        self,
        inputs: Observations,
        actions: th.Tensor,
        raw_targets: th.Tensor,
        differentiate_loss: RegressionLoss,
    ) -> GradientFunction:
        encoder = self.network.observation_encoder
        head = self.network.head
        action_inputs = self.network.action_encoder(actions)
        targets = self.network.adapt_to_targets(raw_targets)

        def set_gradients(indices: th.Tensor) -> th.Tensor:
            if encoder.has_learned_features:
                encoder.zero_grad()
            features = self.network.encode_inputs(select_rows(inputs, indices))
            batch_actions = action_inputs.index_select(0, indices)
            return head.set_gradients(features, batch_actions, targets.index_select(0, indices), differentiate_loss)

        return set_gradients

    def _prepare_action_gradient_loss(
        self,
        inputs: Observations,
        actions: th.Tensor,
        raw_targets: th.Tensor,
        distribution: DiagonalGaussian,
        config: Config,
    ) -> GradientFunction:
        """Return MinVar, or FitQ for a linear φ: the losses that contain Q's gradient in the action."""
        network = self.network
        targets = network.adapt_to_targets(raw_targets)
        is_linear = config["control_variate"] == "linear"

        def compute_minibatch_loss(indices: th.Tensor) -> th.Tensor:
            features = network.encode_inputs(select_rows(inputs, indices))
            batch_distribution = distribution[indices]
            batch_actions = actions[indices]
            expansion_points = batch_distribution.mean if is_linear else batch_actions
            (phi,), (gradients,) = differentiate_q(
                network.compute_normalized_q, features, expansion_points[None], create_graph=True
            )
            if is_linear:
                phi = (gradients * (batch_actions - batch_distribution.mean)).sum(-1)
            if config["critic_objective"] == "fitq":
                return F.mse_loss(phi, targets[indices])
            return compute_min_var_loss(batch_distribution, batch_actions, targets[indices] - phi, gradients)

        def set_gradients(indices: th.Tensor) -> th.Tensor:
            loss = compute_minibatch_loss(indices)
            network.zero_grad()
            loss.backward()
            return loss.detach()

        return set_gradients

    @th.enable_grad()
    def _run_gradient_steps(
        self, set_gradients: GradientFunction, row_count: int, step_count: int, config: Config, averaging_window: int
    ) -> None:
        """The weights become their mean over the last steps, which removes much of the optimizer's noise."""
        weights = [parameter.detach() for parameter in self.parameters]
        averaged_weights = [th.zeros_like(weight) for weight in weights]
        averaged_steps = range(step_count - 1, max(step_count - 1 - averaging_window, -1), -2)
        minibatch_indices = np.resize(self.rng.permutation(row_count), (step_count, config["critic_batch_size"]))
        losses = []
        self.optimizer.param_groups[0]["lr"] = config["critic_learning_rate"]
        step_optimizer = create_optimizer_step(self.optimizer)

        def take_step(indices: th.Tensor) -> dict[str, th.Tensor]:
            loss = set_gradients(indices)
            step_optimizer()
            return {"loss": loss}

        run_step: GradientStep = take_step
        if (
            config["use_cuda_graphs"]
            and weights[0].is_cuda
            and step_count >= MIN_STEP_COUNT
            and self._is_recordable(config)
        ):
            run_step = self._graph_recorder.accelerate_step(take_step)
        self.network.train()
        with th.random.fork_rng(devices=[]):  # for dropout in a user's module
            th.default_generator.manual_seed(self.generator.initial_seed() + self.update_count)
            for step, indices in enumerate(th.as_tensor(minibatch_indices, device=weights[0].device)):
                losses.append(run_step(indices)["loss"])
                if step in averaged_steps:
                    th._foreach_add_(averaged_weights, weights, alpha=1 / len(averaged_steps))
        th._foreach_copy_(weights, averaged_weights)
        self.network.eval()
        self.update_count += step_count
        self.loss = th.stack(losses).mean()

    def _is_recordable(self, config: Config) -> bool:
        """Return whether a gradient step runs only this package's kernels, without autograd."""
        network = self.network
        if network.observation_encoder.has_learned_features or not isinstance(network.head, LinearReadoutHead):
            return False
        return config["critic_objective"] == "td" and create_fused_step(self.optimizer) is not None
