"""State that the environments report in ``info``, which the critic reads and the policy does not."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from sb3_cv.batches import map_tensors
from sb3_cv.rollout.vector_env import RESET_STEP_KEY

type States = dict[str, np.ndarray]  # by key, [..., size]


class PrivilegedRecorder:
    """Records the privileged state of one rollout.

    :param sizes: The number of values under each key of ``info``.
    :param env: The environment.
    :param episode_starts: [env], whether each environment has just been reset.
    :param previous: The previous rollout's recorder. Without it, the state within an episode starts as zeros.
    """

    def __init__(
        self, sizes: Mapping[str, int], env: VecEnv, episode_starts: np.ndarray, previous: "PrivilegedRecorder | None"
    ) -> None:
        self.sizes = sizes
        self.layers = [env]  # innermost first; wrappers do not forward ``reset_infos``, and may have their own
        while isinstance(self.layers[0], VecEnvWrapper):
            self.layers.insert(0, self.layers[0].venv)
        states = {key: np.zeros((env.num_envs, size), np.float32) for key, size in sizes.items()}
        if previous is not None:
            states = previous.states[-1]
        self.states: list[States] = [self._apply_resets(states, episode_starts)]
        self.successors: list[States] = []  # after each step, before any reset

    def record_step(self, infos: Sequence[dict[str, Any]], dones: np.ndarray) -> None:
        """Add one step of all environments.

        :param infos: Of the step.
        :param dones: [env].
        """
        infos = [self._get_reset_info(index) if info.get(RESET_STEP_KEY) else info for index, info in enumerate(infos)]
        self.successors.append(self._read_infos(infos, "step"))
        self.states.append(self._apply_resets(self.successors[-1], dones))

    def get_states(self, final_steps: tuple[np.ndarray, np.ndarray]) -> tuple[States, States]:
        """Return the states before each step, [step, env, size], and the final states.

        :param final_steps: The step and the environment that precede each final state.
        """
        states = map_tensors(lambda *steps: np.stack(steps), *self.states[:-1])
        return states, map_tensors(lambda *steps: np.stack(steps)[final_steps], *self.successors)

    def _get_reset_info(self, env_index: int) -> dict[str, Any]:
        # A loaded ``VecNormalize`` has empty entries for the number of environments that it was saved with.
        infos = [info for layer in self.layers for info in layer.reset_infos[env_index : env_index + 1]]
        return {key: value for info in infos for key, value in info.items()}

    def _apply_resets(self, states: States, is_reset: np.ndarray) -> States:
        indices = np.flatnonzero(is_reset).tolist()
        states = map_tensors(np.copy, states)
        for key, rows in self._read_infos([self._get_reset_info(index) for index in indices], "reset").items():
            states[key][indices] = rows
        return states

    def _read_infos(self, infos: Sequence[dict[str, Any]], method_name: str) -> States:
        states = {key: np.empty((len(infos), size), np.float32) for key, size in self.sizes.items()}
        for key, rows in states.items():
            for row, info in zip(rows, infos, strict=True):
                if key not in info:
                    raise ValueError(f"privileged_info names {key!r}, which the info of env.{method_name}() lacks")
                values = np.ravel(info[key])
                if values.dtype.kind not in "biuf":
                    raise ValueError(f"info[{key!r}] must hold numbers, and is {info[key]!r}")
                if len(values) != len(row):
                    raise ValueError(f"info[{key!r}] has {len(values)} values, and privileged_info says {len(row)}")
                row[:] = values
            if not np.isfinite(rows).all():
                raise ValueError(f"info[{key!r}] of env.{method_name}() has a NaN or infinite value")
        return states
