"""An SB3 ``VecEnv`` around a Gymnasium ``VectorEnv``.

SB3 expects the step that ends an episode to return the first observation of the next one. ``SAME_STEP`` autoreset does
that, and a partial reset after the step is equivalent. Where neither is available, the adapter reports the reset as an
episode of one step, a *reset step*, which the collector excludes from the samples.
"""

import time
import warnings
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import RecordEpisodeStatistics, vectorize_action, vectorize_observation, vectorize_reward
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, is_vecenv_wrapped
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_cv.batches import select_rows, split_observations

RESET_STEP_KEY = "is_reset_step"  # in the info of a step that only reset its environment

_STATISTICS = ("episode_returns", "episode_lengths", "episode_start_times")
_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_STATELESS_WRAPPER_MODULES = frozenset(
    module.__name__ for module in (vectorize_action, vectorize_observation, vectorize_reward)
)


class GymnasiumVecEnv(VecEnv):
    """Adapts a ``gymnasium.vector.VectorEnv`` to SB3's interface, and records episode statistics as ``Monitor`` does.

    :param env: The vector environment, in any autoreset mode. It must accept and return numpy arrays.
    :ivar vector_env: That environment.
    :ivar has_reset_steps: Whether each episode is followed by a step that ignores its action and only resets. Such a
        step has reward 0, ``done=True`` and ``info["is_reset_step"]``, and has no ``info["episode"]``.
    """

    def __init__(self, env: VectorEnv) -> None:
        if not isinstance(env, VectorEnv):
            raise TypeError(f"env must be a gymnasium.vector.VectorEnv, not {type(env).__name__}")
        _check_spaces(env)
        self.vector_env = env
        self._base_env = env.unwrapped
        self._autoreset_mode = _get_autoreset_mode(env)
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)
        self.metadata = dict(env.metadata) | self.metadata
        self.has_reset_steps = self._autoreset_mode is AutoresetMode.NEXT_STEP and not _supports_partial_reset(env)
        # A monitor of a sub-environment defines the episodes, which may span several ``dones`` (Atari's lives).
        self._has_inner_monitor = self._is_sub_env_wrapped(Monitor)[0]
        self._is_reset_pending = np.zeros(self.num_envs, bool)
        self._episode_returns = np.zeros(self.num_envs)
        self._episode_lengths = np.zeros(self.num_envs, int)
        self._start_time = time.time()
        self._recent_infos: list[list[dict[str, Any]]] = [[{}] * self.num_envs for _ in range(2)]  # oldest first

    def reset(self) -> VecEnvObs:
        """Reset all environments, with the values last passed to ``seed`` and ``set_options``."""
        observations, infos = self.vector_env.reset(seed=self._seeds[0], options=self._options[0] or None)
        self._reset_seeds()
        self._reset_options()
        self._is_reset_pending = np.zeros(self.num_envs, bool)
        self._episode_returns[:] = 0
        self._episode_lengths[:] = 0
        self.reset_infos = self._split_infos(infos)
        return self._copy_observations(observations)

    def set_options(self, options: list[dict] | dict | None = None) -> None:
        """Set the options of the next ``reset``.

        :param options: One dictionary, which all environments share.
        """
        if isinstance(options, list):
            raise ValueError("A VectorEnv takes one options dictionary for all environments, not a list")
        super().set_options(options)

    def step_async(self, actions: np.ndarray) -> None:
        """Store the actions of the next ``step_wait``.

        :param actions: [env, ...].
        """
        self._actions = np.asarray(actions, self.action_space.dtype)

    def step_wait(self) -> VecEnvStepReturn:
        """Step all environments. Return the observations [env, ...], rewards [env], dones [env] and infos."""
        observations, rewards, terminated, truncated, batched_infos = self.vector_env.step(self._actions)
        observations = self._copy_observations(observations)
        terminated = np.array(terminated, bool)
        dones = terminated | np.asarray(truncated, bool)
        rewards = np.where(self._is_reset_pending, 0.0, rewards)
        self._episode_returns += rewards
        self._episode_lengths += ~self._is_reset_pending
        infos = self._split_infos(batched_infos)
        done_indices = np.flatnonzero(dones)
        if len(done_indices):
            if self._autoreset_mode is AutoresetMode.SAME_STEP:
                self._read_final_steps(infos, done_indices)
            else:
                final_observations = select_rows(observations, done_indices)  # a copy, [done, ...]
                for row, index in enumerate(done_indices.tolist()):
                    infos[index]["terminal_observation"] = _get_row(final_observations, row)
                if not self.has_reset_steps:
                    self._reset_finished_envs(observations, dones)
            self._record_episodes(infos, done_indices, terminated)
        if self.has_reset_steps:
            dones = self._mark_reset_steps(observations, dones, infos)
        return observations, rewards.astype(np.float32), dones, infos

    def close(self) -> None:
        """Close the vector environment."""
        self.vector_env.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        """Return one frame per environment."""
        frames: Any = self.vector_env.render()
        return [None] * self.num_envs if frames is None else list(frames)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Return an attribute of each sub-environment. A natively vectorized environment's own is repeated.

        :param attr_name: The attribute.
        :param indices: The environments. The default is all.
        """
        base_env = self._base_env
        if attr_name == "render_mode":
            values = [self.vector_env.render_mode] * self.num_envs
        elif isinstance(base_env, SyncVectorEnv | AsyncVectorEnv):
            # An exception in a worker would terminate that worker.
            if not all(base_env.call("has_wrapper_attr", attr_name)):
                raise AttributeError(f"A sub-environment has no attribute {attr_name!r}")
            values = list(base_env.call("get_wrapper_attr", attr_name))
        else:
            values = [getattr(base_env, attr_name)] * self.num_envs
        return [values[index] for index in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Set an attribute of the sub-environments, or of a natively vectorized environment itself.

        :param attr_name: The attribute.
        :param value: Its new value.
        :param indices: The environments. The default is all, and only a ``SyncVectorEnv`` accepts a subset.
        """
        if isinstance(self._base_env, SyncVectorEnv | AsyncVectorEnv):
            self.env_method("set_wrapper_attr", attr_name, value, indices=indices)
        else:
            self._check_selects_all(indices)
            setattr(self._base_env, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """Call a method of each sub-environment, or once of a natively vectorized environment itself.

        :param method_name: The method.
        :param args: Its positional arguments.
        :param indices: The environments. The default is all, and only a ``SyncVectorEnv`` accepts a subset.
        :param kwargs: Its keyword arguments.
        """
        base_env = self._base_env
        if isinstance(base_env, SyncVectorEnv):
            sub_envs = [base_env.envs[index] for index in self._get_indices(indices)]
            return [sub_env.get_wrapper_attr(method_name)(*args, **kwargs) for sub_env in sub_envs]
        self._check_selects_all(indices)
        if isinstance(base_env, AsyncVectorEnv):
            return list(base_env.call(method_name, *args, **kwargs))
        result = getattr(base_env, method_name)(*args, **kwargs)
        return list(result) if method_name == "action_masks" else [result] * self.num_envs  # masks have one row each

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """Return whether each sub-environment has a wrapper. The adapter counts as a ``Monitor``.

        :param wrapper_class: The wrapper's class.
        :param indices: The environments. The default is all.
        """
        results = [True] * self.num_envs if wrapper_class is Monitor else self._is_sub_env_wrapped(wrapper_class)
        return [results[index] for index in self._get_indices(indices)]

    def _is_sub_env_wrapped(self, wrapper_class: type[gym.Wrapper]) -> list[bool]:
        if isinstance(self._base_env, SyncVectorEnv):
            return [is_wrapped(sub_env, wrapper_class) for sub_env in self._base_env.envs]
        if isinstance(self._base_env, AsyncVectorEnv):  # a worker reveals its wrappers only as "<Outer<Inner<...>>>"
            return [f"<{wrapper_class.__name__}<" in text for text in self._base_env.call("__str__")]
        return [False] * self.num_envs

    def _check_selects_all(self, indices: VecEnvIndices) -> None:
        if list(self._get_indices(indices)) != list(range(self.num_envs)):
            raise ValueError(f"indices={indices}: {type(self._base_env).__name__} can only address all environments")

    def _copy_observations(self, observations: Any) -> Any:
        """Return a copy with the space's dtypes, because a vector environment may reuse its arrays."""
        space = self.observation_space
        if isinstance(space, spaces.Dict):
            return {key: np.array(observations[key], subspace.dtype) for key, subspace in space.items()}
        return np.array(observations, space.dtype)

    def _split_infos(self, batched_infos: Any) -> list[dict[str, Any]]:
        """Convert Gymnasium's dictionary of [env, ...] columns and ``_key`` masks to one dictionary per environment."""
        if not isinstance(batched_infos, dict):
            type_name = type(batched_infos).__name__
            raise TypeError(f"The VectorEnv's info must be a dict, not {type_name}: remove DictInfoToList")
        # Each allocation frees a dictionary from two steps ago, so the garbage collector's net allocation count stays
        # constant. A list comprehension triggers collections, which make it ten times slower at 4,096 environments.
        self._recent_infos.reverse()
        infos = self._recent_infos[-1]
        for index in range(self.num_envs):
            infos[index] = {}
        _scatter_columns(batched_infos, infos, np.arange(self.num_envs), self.num_envs)
        return infos.copy()

    def _read_final_steps(self, infos: list[dict[str, Any]], done_indices: np.ndarray) -> None:
        """Convert the ``final_obs`` and ``final_info`` entries of ``SAME_STEP`` autoreset."""
        for index in done_indices.tolist():
            info = infos[index]
            final_observation = info.pop("final_obs", None)
            final_info = info.pop("final_info", None) or {}
            self.reset_infos[index] = info.copy()
            info.update(final_info)
            if final_observation is not None:
                info["terminal_observation"] = self._copy_observations(final_observation)

    def _reset_finished_envs(self, observations: Any, dones: np.ndarray) -> None:
        """Reset the environments selected by ``dones``, [env], and overwrite their rows of ``observations``."""
        # Gymnasium 1.4's RecordEpisodeStatistics restarts the statistics of all environments at a partial reset.
        recorders = [each for each in _list_wrappers(self.vector_env) if isinstance(each, RecordEpisodeStatistics)]
        statistics = [
            (recorder, name, getattr(recorder, name).copy()) for recorder in recorders for name in _STATISTICS
        ]
        reset_observations, batched_infos = self.vector_env.reset(options={"reset_mask": dones.copy()})
        for recorder, name, values in statistics:
            getattr(recorder, name)[~dones] = values[~dones]
        reset_parts = split_observations(reset_observations)
        is_native = not isinstance(self.vector_env, SyncVectorEnv | AsyncVectorEnv | VectorWrapper)
        for key, part in split_observations(observations).items():
            reset_part = np.asarray(reset_parts[key], part.dtype)
            if is_native and not np.array_equal(part[~dones], reset_part[~dones], equal_nan=True):
                raise ValueError(
                    f"{type(self.vector_env).__name__} has AutoresetMode.DISABLED, but its reset changed the "
                    "observations of environments outside options['reset_mask']"
                )
            part[dones] = reset_part[dones]
        done_indices = np.flatnonzero(dones)
        reset_infos: list[dict[str, Any]] = [{} for _ in done_indices]
        _scatter_columns(batched_infos, reset_infos, done_indices, self.num_envs)
        for index, info in zip(done_indices.tolist(), reset_infos, strict=True):
            self.reset_infos[index] = info

    def _record_episodes(self, infos: list[dict[str, Any]], done_indices: np.ndarray, terminated: np.ndarray) -> None:
        """Add ``TimeLimit.truncated`` and ``episode`` to the infos of finished episodes."""
        elapsed_time = round(time.time() - self._start_time, 6)
        columns = (terminated, self._episode_returns, self._episode_lengths)  # each [env]
        rows = zip(done_indices.tolist(), *(column[done_indices].tolist() for column in columns), strict=True)
        for index, is_terminated, episode_return, episode_length in rows:
            info = infos[index]
            info["TimeLimit.truncated"] = not is_terminated
            if not (self._has_inner_monitor or "episode" in info):
                info["episode"] = {"r": episode_return, "l": episode_length, "t": elapsed_time}
        self._episode_returns[done_indices] = 0
        self._episode_lengths[done_indices] = 0

    def _mark_reset_steps(self, observations: Any, dones: np.ndarray, infos: list[dict[str, Any]]) -> np.ndarray:
        """Return ``dones``, [env], with the reset steps included, so that outer wrappers clear their state again."""
        is_reset_step = self._is_reset_pending
        self._is_reset_pending = dones
        if (is_reset_step & dones).any():
            raise ValueError(
                f"{type(self._base_env).__name__} ended an episode in the step after another one ended, which "
                "AutoresetMode.NEXT_STEP excludes: correct its metadata['autoreset_mode']"
            )
        reset_observations = select_rows(observations, is_reset_step)  # a copy, [reset, ...]
        for row, index in enumerate(np.flatnonzero(is_reset_step).tolist()):
            self.reset_infos[index] = infos[index]
            infos[index] = {
                RESET_STEP_KEY: True,
                "TimeLimit.truncated": False,
                "terminal_observation": _get_row(reset_observations, row),  # VecFrameStack requires the key
            }
        return dones | is_reset_step


def adapt_vector_env(env: Any) -> Any:
    """Return a ``VectorEnv`` as a ``VecEnv``, and any other environment unchanged.

    :param env: The environment that was passed to a model.
    """
    if isinstance(env, VectorEnv):
        return GymnasiumVecEnv(env)
    base_env = env.unwrapped if isinstance(env, VecEnv) else None
    if isinstance(base_env, GymnasiumVecEnv) and base_env.has_reset_steps and is_vecenv_wrapped(env, VecMonitor):
        raise ValueError(
            "VecMonitor would count each reset step of this VectorEnv as an episode: remove it, "
            "because GymnasiumVecEnv records the episode statistics"
        )
    return env


def find_reset_steps(dones: np.ndarray, infos: Sequence[dict[str, Any]]) -> np.ndarray:
    """Return whether the step only reset each environment, [env].

    :param dones: [env], as a ``VecEnv`` returned them.
    :param infos: The infos of the same step.
    """
    is_reset_step = np.zeros(len(dones), bool)
    for index in dones.nonzero()[0].tolist():
        is_reset_step[index] = RESET_STEP_KEY in infos[index]
    return is_reset_step


def _check_spaces(env: VectorEnv) -> None:
    space = env.single_observation_space
    parts = space.values() if isinstance(space, spaces.Dict) else [space]
    if not all(isinstance(part, _ARRAY_SPACES) for part in parts):
        raise ValueError(
            f"SB3 does not support the observation space {space}: apply FlattenObservation to each environment"
        )
    if not isinstance(env.single_action_space, _ARRAY_SPACES):
        raise ValueError(f"SB3 does not support the action space {env.single_action_space}")


def _get_autoreset_mode(env: VectorEnv) -> AutoresetMode:
    mode = env.metadata.get("autoreset_mode")
    if mode is None:
        message = f"{type(env.unwrapped).__name__} has no metadata['autoreset_mode']: assuming AutoresetMode.NEXT_STEP"
        warnings.warn(message, stacklevel=3)
        return AutoresetMode.NEXT_STEP
    return AutoresetMode(mode)


def _list_wrappers(env: VectorEnv) -> list[VectorWrapper]:
    wrappers = []
    while isinstance(env, VectorWrapper):
        wrappers.append(env)
        env = env.env
    return wrappers


def _supports_partial_reset(env: VectorEnv) -> bool:
    """Return whether a reset with ``reset_mask`` is known to replace the ``NEXT_STEP`` autoreset exactly.

    A natively vectorized environment may ignore the mask, and a stateful wrapper may clear or reject it.
    """
    if any(type(wrapper).__module__ not in _STATELESS_WRAPPER_MODULES for wrapper in _list_wrappers(env)):
        return False
    base_env = env.unwrapped
    if type(base_env) is AsyncVectorEnv:
        # Without shared memory, a worker of Gymnasium 1.4 still autoresets in the step after an explicit reset.
        return base_env.shared_memory
    return type(base_env) is SyncVectorEnv


def _get_row(observations: Any, row: int) -> Any:
    if isinstance(observations, dict):
        return {key: part[row] for key, part in observations.items()}
    return observations[row]


def _scatter_columns(columns: dict, infos: list[dict[str, Any]], env_indices: np.ndarray, env_count: int) -> None:
    """Write the rows ``env_indices``, [len(infos)], of each column to ``infos``. Masked rows cost no Python work."""
    for key, column in columns.items():
        if isinstance(key, str) and key.startswith("_") and key[1:] in columns:
            continue
        selected_infos = infos
        selected_indices = env_indices
        if (mask := columns.get(f"_{key}")) is not None:
            rows = np.flatnonzero(np.asarray(mask)[env_indices])
            if len(rows) < len(infos):
                selected_infos = [infos[row] for row in rows.tolist()]
                selected_indices = env_indices[rows]
        values: Any
        if isinstance(column, dict):
            values = [{} for _ in selected_infos]
            _scatter_columns(column, values, selected_indices, env_count)
        elif isinstance(column, np.ndarray) and column.shape[:1] == (env_count,):
            values = column[selected_indices].tolist() if column.ndim == 1 else column[selected_indices]
        elif isinstance(column, list | tuple) and len(column) == env_count:
            values = [column[index] for index in selected_indices.tolist()]
        else:  # one value for all environments
            values = [column] * len(selected_infos)
        for info, value in zip(selected_infos, values, strict=True):
            info[key] = value
