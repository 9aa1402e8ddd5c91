"""Default rollout sizes, minibatch sizes and learning rates, which depend on the number of environments."""

import math
from typing import Any

from gymnasium.vector import VectorEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_cv.validation import make_integer_constraint

# The parents' defaults.
PARENT_N_STEPS = 2048  # of PPO and TRPO
A2C_N_STEPS = 5
PPO_BATCH_SIZE = 64
TRPO_BATCH_SIZE = 128

MAX_LEARNING_RATE_FACTOR = 6.0
MIN_GRADIENT_STEPS = 16  # per rollout, where the default minibatch size permits


def resolve_n_steps(n_steps: int | None, env: Any, rollout_size: int, minimum: int, batch_size: Any = None) -> int:
    """Return the steps per environment. By default the environments share a rollout, so updates do not get rarer.

    :param n_steps: The user's value, or ``None``.
    :param env: The constructor's ``env`` argument.
    :param rollout_size: The default number of steps of all environments together.
    :param minimum: The lower bound of the default.
    :param batch_size: The user's minibatch size, not yet validated. The default rollout holds at least one minibatch.
    """
    if n_steps is not None:
        return n_steps
    env_count = _get_env_count(env)
    n_steps = max(2 ** round(math.log2(rollout_size / env_count)), minimum)
    if not make_integer_constraint(n_steps * env_count + 1).is_satisfied(batch_size):
        return n_steps
    # The shortest rollout without a truncated minibatch, unless it is longer than the parent's.
    exact_n_steps = int(batch_size) // math.gcd(int(batch_size), env_count)
    return min(exact_n_steps, max(PARENT_N_STEPS, math.ceil(batch_size / env_count)))


def compute_default_batch_size(n_steps: Any, env: Any, n_epochs: Any) -> int:
    """Return the default minibatch size: a quarter of the default rollout, or less for few epochs, and at least 64.

    :param n_steps: The steps per environment, not yet validated.
    :param env: The constructor's ``env`` argument.
    :param n_epochs: The passes over a rollout, not yet validated.
    """
    if not all(map(make_integer_constraint(1).is_satisfied, (n_steps, n_epochs))):
        return PPO_BATCH_SIZE  # the constructor goes on to report the argument
    env_count = _get_env_count(env)
    sample_count = int(n_steps) * env_count
    min_minibatch_count = 4  # a power of two, which divides the default rollout
    while (
        min_minibatch_count * n_epochs < MIN_GRADIENT_STEPS and sample_count >= 2 * min_minibatch_count * PPO_BATCH_SIZE
    ):
        min_minibatch_count *= 2
    target_size = min(max(sample_count // min_minibatch_count, PPO_BATCH_SIZE), max(256, 8 * env_count))
    minibatch_count = max(round(sample_count / target_size), 1)
    return max(math.ceil(sample_count / minibatch_count), 2)


def compute_learning_rate_factor(env: Any) -> float:
    """Return the factor of a default learning rate, for one step on a rollout that grows beyond 2 environments.

    :param env: The constructor's ``env`` argument.
    """
    return min(max(_get_env_count(env) / 2, 1.0), MAX_LEARNING_RATE_FACTOR)


def _get_env_count(env: Any) -> int:
    return env.num_envs if isinstance(env, VecEnv | VectorEnv) else 1
