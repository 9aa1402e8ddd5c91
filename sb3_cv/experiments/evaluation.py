"""The returns of a trained policy and of a random policy, in a bounded number of steps."""

import contextlib
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3.common.vec_env import VecEnv

from sb3_cv.rollout.extra_inputs import has_action_masks, requires_action_masks

GREEDY_EPISODE_COUNT = 10
MAX_TRUNCATED_EPISODE_COUNT = 3  # more would cost a full step limit each, and show the same cycle
RANDOM_EPISODE_COUNT = 20
RANDOM_STEP_LIMIT = 10_000
MIN_EPISODE_STEP_LIMIT = 1000


def get_episode_step_limit(env: VecEnv, training_steps: int, shortest_episode_length: int) -> int:
    """Return the number of steps after which an evaluation episode is truncated.

    A deterministic policy can cycle forever in an environment that has no time limit.

    :param env: The environment. A time limit in its spec is used as it is.
    :param training_steps: The step budget of the training.
    :param shortest_episode_length: The length of the shortest training episode, which covers a fixed episode length.
    """
    spec = env.get_attr("spec", 0)[0]
    if spec is not None and spec.max_episode_steps is not None:
        return spec.max_episode_steps
    return max(MIN_EPISODE_STEP_LIMIT, training_steps // GREEDY_EPISODE_COUNT, 2 * shortest_episode_length)


def measure_greedy_returns(model: Any, step_limit: int) -> tuple[list[float], int]:
    """Return the deterministic policy's episode returns, and the number of episodes truncated at ``step_limit``.

    :param model: A model with its environment, whose normalization statistics are frozen here. Action masks and
        recurrent states are passed to ``predict``.
    :param step_limit: The maximum length of an episode.
    """
    env = model.get_env()
    if (normalizer := model.get_vec_normalize_env()) is not None:
        normalizer.training = False
    uses_masks = requires_action_masks(model, env)
    returns: list[float] = []
    truncated_count = 0
    while len(returns) < GREEDY_EPISODE_COUNT and truncated_count < MAX_TRUNCATED_EPISODE_COUNT:
        # One episode per environment and reset, so that short episodes are not overrepresented.
        active_indices = set(range(min(env.num_envs, GREEDY_EPISODE_COUNT - len(returns))))
        observations = env.reset()
        states = None
        episode_starts = np.ones(env.num_envs, bool)
        for _ in range(step_limit):
            mask_kwargs = {"action_masks": get_action_masks(env)} if uses_masks else {}
            actions, states = model.predict(
                observations, state=states, episode_start=episode_starts, deterministic=True, **mask_kwargs
            )
            observations, _, episode_starts, infos = env.step(actions)
            for index in sorted(active_indices):
                if "episode" in infos[index]:
                    returns.append(infos[index]["episode"]["r"])
                    active_indices.remove(index)
            if not active_indices:
                break
        truncated_count += len(active_indices)
        returns += map(sum, env.get_attr("rewards", sorted(active_indices)))  # Monitor's unnormalized rewards
    return returns, truncated_count


def measure_random_return(make_env: Callable[[], VecEnv]) -> float:
    """Return the mean return of a uniformly random policy, or NaN if no episode ends.

    :param make_env: Returns one seeded environment.
    """
    returns: list[float] = []
    with contextlib.suppress(Exception), contextlib.closing(make_env()) as env:  # the runs report a faulty environment
        space = env.action_space
        uses_masks = has_action_masks(env)
        env.reset()
        for _ in range(RANDOM_STEP_LIMIT):
            mask = _convert_action_mask(space, get_action_masks(env)[0]) if uses_masks else None
            (info,) = env.step(np.array([space.sample(mask)]))[3]
            if "episode" in info:
                returns.append(info["episode"]["r"])
            if len(returns) == RANDOM_EPISODE_COUNT:
                break
    return float(np.mean(returns)) if returns else np.nan


def _convert_action_mask(space: gym.Space, flat_mask: np.ndarray) -> Any:
    """Return MaskablePPO's mask, which has one entry per choice of each component, as ``space.sample`` takes it."""
    mask = flat_mask.astype(np.int8).ravel()
    if isinstance(space, gym.spaces.MultiDiscrete):
        return tuple(np.split(mask, np.cumsum(space.nvec)[:-1]))
    if isinstance(space, gym.spaces.MultiBinary):
        allows_zero, allows_one = mask.reshape(-1, 2).T
        return allows_one + (allows_zero & allows_one)  # Gymnasium samples the components that are 2
    return mask if isinstance(space, gym.spaces.Discrete) else None
