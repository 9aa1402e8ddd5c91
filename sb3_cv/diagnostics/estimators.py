"""Gradient estimators outside any training, specified by the arguments that select them in the algorithms."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch as th
from sb3_contrib import TRPO
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_cv.batches import PolicyInput
from sb3_cv.config import OPTION_DEFAULTS, resolve_config, validate_option_names, validate_options
from sb3_cv.critic.control_variate import ControlVariate
from sb3_cv.estimators.baselines import RETURN_CONSTRAINTS, ReturnEstimator, ReturnSettings, get_default_returns
from sb3_cv.estimators.returns import recompute_gae
from sb3_cv.estimators.surrogate import Correction, compute_surrogate
from sb3_cv.policies.adapters import PolicyAdapter
from sb3_cv.policies.factory import create_policy_adapter
from sb3_cv.rollout.builder import Rollout
from sb3_cv.torch_support.copying import copy_module
from sb3_cv.validation import FRACTION, validate_arguments

type Specification = dict[str, Any]

LADDER: dict[str, Specification] = {
    "Total return": {"returns": "total", "baseline": "none"},
    "Reward to go": {"returns": "reward_to_go", "baseline": "none"},
    "Time baseline": {"returns": "reward_to_go", "baseline": "time"},
    "Value baseline": {"returns": "reward_to_go", "baseline": "value"},
    "Q-Prop": {"control_variate": "linear", "eta": "fixed", "fit_critic": "after", "gae_lambda": 1.0},
    "Stein, one step": {"trace_lambda": None, "fit_critic": "after", "gae_lambda": 1.0},
    "Trajectory-wise": {"trace_lambda": 1.0, "fit_critic": "after", "critic_weight": 1.0},
}

PAPER_ESTIMATORS: dict[str, Specification] = {
    "Q-Prop, η=1": {"control_variate": "linear", "eta": "fixed", "fit_critic": "after"},
    "Q-Prop, conservative": {"control_variate": "linear", "eta": "conservative", "fit_critic": "after"},
    **{
        f"Stein {form}, {label}": {"control_variate": form, "critic_objective": label.lower(), "fit_critic": "after"}
        for form in ("linear", "quadratic", "mlp")
        for label in ("FitQ", "MinVar")
    },
}


def create_frozen_adapter(model: OnPolicyAlgorithm) -> PolicyAdapter:
    """Return an adapter of a copy of the model's policy, in evaluation mode.

    :param model: The model.
    """
    policy = copy_module(model.policy)
    policy.set_training_mode(False)
    return create_policy_adapter(policy, uses_get_distribution=isinstance(model, TRPO))


def compute_policy_gradient(
    adapter: PolicyAdapter,
    inputs: PolicyInput,
    actions: th.Tensor,
    advantages: th.Tensor,
    correction: Correction | None,
) -> dict[str, th.Tensor]:
    """Return the gradient that the algorithms follow, before any normalization, by parameter name.

    :param adapter: A copy of the policy that sampled the actions. Its ``grad`` attributes are overwritten.
    :param inputs: N states.
    :param actions: [N, action_dim].
    :param advantages: [N].
    :param correction: The control variate for the same samples.
    """
    output = adapter.evaluate_actions(inputs, actions)
    log_ratios = output.log_probs - output.log_probs.detach()
    objective = compute_surrogate(log_ratios, output.distribution, advantages, correction).objective
    adapter.policy.zero_grad()
    objective.backward()
    parameters = adapter.policy.named_parameters()
    return {name: parameter.grad for name, parameter in parameters if parameter.grad is not None}


class GradientEstimator:
    """One estimator on a frozen policy.

    :param specification: ``VanillaPG``'s ``returns``, ``baseline`` and ``discount_weighting``, or any of ``Options``;
        and ``gae_lambda``, if it is not the model's.
    :param adapter: The policy.
    :param gae_lambda: The model's λ for GAE.
    :param seed: The seed of the critic.
    """

    def __init__(self, specification: Specification, adapter: PolicyAdapter, gae_lambda: float, seed: int) -> None:
        constraints = {"gae_lambda": FRACTION, **RETURN_CONSTRAINTS}
        arguments = validate_arguments({"gae_lambda": gae_lambda, **specification}, constraints)
        self.adapter = adapter
        self.gae_lambda = arguments.pop("gae_lambda")
        return_arguments = {name: arguments.pop(name) for name in RETURN_CONSTRAINTS if name in arguments}
        if return_arguments and arguments:
            raise ValueError(
                f"{sorted(return_arguments)} select an estimator without a critic, and exclude {sorted(arguments)}"
            )
        baseline = return_arguments.get("baseline", "value")
        self.return_settings = ReturnSettings(
            returns=return_arguments.get("returns", get_default_returns(baseline)),
            baseline=baseline,
            discount_weighting=return_arguments.get("discount_weighting", False),
        )
        self.return_estimator = ReturnEstimator()

        validate_option_names(arguments, "The estimator")
        options = validate_options(OPTION_DEFAULTS | arguments, adapter.policy.action_space)
        self.critic = None
        if not return_arguments and options["control_variate"] is not None:
            self.critic = ControlVariate(options, adapter, seed)
            self.config = resolve_config(
                options,
                gae_lambda=self.gae_lambda,
                action_space=adapter.policy.action_space,
                critic_budget=self.critic.resolve_budget(options, None),
            )

    def fit_rollout(self, rollout: Rollout, update_count: int) -> None:
        """Train the baseline and the critic on a rollout that will not be measured.

        :param rollout: The data.
        :param update_count: The number of the critic's gradient steps.
        """
        rollout = self._prepare_rollout(rollout)
        self._compute_advantages(rollout, self.return_estimator)
        if self.critic is not None:
            self.critic.fit_critic(rollout, self.adapter, self.config, update_count)

    def estimate_gradient(self, rollout: Rollout, seed: int) -> dict[str, th.Tensor]:
        """Return the estimate from one rollout, by parameter name. The rollout does not affect later estimates.

        :param rollout: The data.
        :param seed: The seed of the critic's generators for this estimate.
        """
        rollout = self._prepare_rollout(rollout)
        correction = None
        if (critic := self.critic) is not None:
            critic.trainer.set_seed(seed)
            if self.config["fit_critic"] == "before":
                critic = copy_module(critic)
                critic.fit_critic(rollout, self.adapter, self.config)
            correction, _ = critic.compute_correction(rollout, self.config)
        advantages = self._compute_advantages(rollout, copy.deepcopy(self.return_estimator))
        samples = rollout.select_samples(rollout.transitions)
        return compute_policy_gradient(self.adapter, samples.inputs, samples.actions, advantages, correction)

    def _compute_advantages(self, rollout: Rollout, estimator: ReturnEstimator) -> th.Tensor:
        inputs = rollout.select_samples(rollout.transitions.inputs)
        extract_features = partial(self.adapter.extract_value_features, inputs.split_sequences())
        return estimator.compute_advantages(
            rollout.trajectories, self.return_settings, extract_features, is_independent=False
        )

    def _prepare_rollout(self, rollout: Rollout) -> Rollout:
        advantages = recompute_gae(rollout.trajectories, self.gae_lambda)
        if self.critic is not None and self.critic.network.uses_policy_features:
            rows = rollout.transitions
            _, policy_features = self.adapter.compute_detached_outputs(
                rows.inputs.split_sequences(), rows.actions, keeps_features=True
            )
            rollout = replace(rollout, policy_features=policy_features)
        return replace(rollout, trajectories=replace(rollout.trajectories, advantages=advantages))
