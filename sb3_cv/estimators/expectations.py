"""E_a Q and its derivatives, derived from Q alone, so that both terms of the estimator use the same function."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch as th

from sb3_cv.batches import split_rows
from sb3_cv.estimators.distributions import DiagonalGaussian, Distribution, sample_antithetic_noise

# From features [N, F] and encoded actions [K, N, A] to Q [K, N]. For discrete actions, Q is affine in the action.
type QFunction = Callable[[th.Tensor, th.Tensor], th.Tensor]


@dataclass(frozen=True, slots=True, kw_only=True)
class CriticOutput:
    """A control variate at N states, in the units of Q.

    :param q_values: [N], at the sampled actions.
    :param expected_q: [N], under the policy.
    :param mean_gradient: [N, A], the derivative of ``expected_q`` in the policy's mean or probabilities.
    :param std_gradient: [N, A], its derivative in the policy's standard deviation.
    :param noise_effects: [N], an estimate of the derivative of E_a Q in the log of a factor on σ, even for a linear φ.
    """

    q_values: th.Tensor
    expected_q: th.Tensor
    mean_gradient: th.Tensor | None = None
    std_gradient: th.Tensor | None = None
    noise_effects: th.Tensor | None = None


def differentiate_q(
    q_function: QFunction, features: th.Tensor, actions: th.Tensor, create_graph: bool = False
) -> tuple[th.Tensor, th.Tensor]:
    """Return Q, [K, N], and its gradient in the action, [K, N, A].

    :param q_function: The critic.
    :param features: [N, F].
    :param actions: [K, N, A].
    :param create_graph: Whether both results are differentiable in the critic's parameters.
    """
    q_chunks = []
    gradient_chunks: list[th.Tensor] = []
    for rows in split_rows(features, len(actions)):
        with th.enable_grad():
            chunk_actions = actions[:, rows].detach().requires_grad_()
            q_values = q_function(features[rows], chunk_actions)
            gradient_chunks += th.autograd.grad(q_values.sum(), chunk_actions, create_graph=create_graph)
        q_chunks.append(q_values if create_graph else q_values.detach())
    return th.cat(q_chunks, 1), th.cat(gradient_chunks, 1)


def estimate_expected_q(
    q_function: QFunction,
    features: th.Tensor,
    actions: th.Tensor,
    distribution: Distribution,
    sample_count: int,
    generator: th.Generator,
) -> CriticOutput:
    """Return Q and its expectation, without derivatives. The expectation is exact for discrete actions.

    :param q_function: The critic.
    :param features: [N, F].
    :param actions: [N, A], the sampled actions.
    :param distribution: The policy at the same states.
    :param sample_count: The number of actions per state for a Gaussian policy.
    :param generator: The source of those actions.
    """
    if isinstance(distribution, DiagonalGaussian):
        new_actions = distribution.compute_actions(sample_antithetic_noise(sample_count, actions, generator))
    else:
        new_actions = distribution.mean[None]
    q_values = _evaluate_in_chunks(q_function, features, th.cat([actions[None], new_actions]))
    return CriticOutput(q_values=q_values[0], expected_q=q_values[1:].mean(0))


def linearize_q(
    q_function: QFunction,
    features: th.Tensor,
    actions: th.Tensor,
    distribution: Distribution,
    at_sampled_actions: bool = False,
) -> CriticOutput:
    """Return Q's first-order expansion at the mean action (Gu et al., 2017), which is Q itself for discrete actions.

    :param q_function: The critic.
    :param features: [N, F].
    :param actions: [N, A], the sampled actions.
    :param distribution: The policy at the same states.
    :param at_sampled_actions: Whether to estimate the derivative in σ from the sampled actions. Its expectation is 0.
    """
    (expected_q,), (mean_gradient,) = differentiate_q(q_function, features, distribution.mean[None])
    std_gradient = None
    if at_sampled_actions and isinstance(distribution, DiagonalGaussian):
        std_gradient = mean_gradient * distribution.compute_noise(actions)
    q_values = expected_q + (mean_gradient * (actions - distribution.mean)).sum(-1)
    return CriticOutput(
        q_values=q_values, expected_q=expected_q, mean_gradient=mean_gradient, std_gradient=std_gradient
    )


def differentiate_expected_q(
    q_function: QFunction,
    features: th.Tensor,
    actions: th.Tensor,
    distribution: DiagonalGaussian,
    noise: th.Tensor,
    at_sampled_actions: bool,
) -> CriticOutput:
    """Return Q, its expectation, and the reparameterization gradients of that expectation.

    :param q_function: The critic.
    :param features: [N, F].
    :param actions: [N, A], the sampled actions.
    :param distribution: The policy at the same states.
    :param noise: [K, N, A], standard normal, for new actions.
    :param at_sampled_actions: Whether to differentiate at the sampled actions (Liu et al., 2018), not the new ones.
    """
    new_actions = distribution.compute_actions(noise)
    if at_sampled_actions:
        (q_values,), action_gradients = differentiate_q(q_function, features, actions[None])
        new_q_values = _evaluate_in_chunks(q_function, features, new_actions)
        noise = distribution.compute_noise(actions)[None]
    else:
        (q_values,) = _evaluate_in_chunks(q_function, features, actions[None])
        new_q_values, action_gradients = differentiate_q(q_function, features, new_actions)
    std_gradient = (action_gradients * noise).mean(0)
    return CriticOutput(
        q_values=q_values,
        expected_q=new_q_values.mean(0),
        mean_gradient=action_gradients.mean(0),
        std_gradient=std_gradient,
        noise_effects=(std_gradient * distribution.std).sum(-1),
    )


def add_noise_effects(
    output: CriticOutput, q_function: QFunction, features: th.Tensor, actions: th.Tensor, distribution: Distribution
) -> CriticOutput:
    """Return the result of ``linearize_q`` with ``noise_effects``, from the curvature of Q that the expansion omits.

    :param output: That result, for a Gaussian policy.
    :param q_function: The critic.
    :param features: [N, F].
    :param actions: [N, A], the sampled actions.
    :param distribution: The policy at the same states.
    """
    _, (action_gradients,) = differentiate_q(q_function, features, actions[None])
    # The gradient at the mean contributes only variance.
    effects = (action_gradients - output.mean_gradient) * (actions - distribution.mean)
    return replace(output, noise_effects=effects.sum(-1))


@th.no_grad()
def _evaluate_in_chunks(q_function: QFunction, features: th.Tensor, actions: th.Tensor) -> th.Tensor:
    return th.cat([q_function(features[rows], actions[:, rows]) for rows in split_rows(features, len(actions))], 1)
