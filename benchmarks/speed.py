"""Steps per second beside the parents, and the other interfaces: ``python -m benchmarks.speed [TABLE ...]``."""

import io
import subprocess
import sys
import time
import timeit
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

from benchmarks.publish import MUJOCO_TASKS, publish_section
from sb3_cv.diagnostics import measure_variance
from sb3_cv.environments import Task
from sb3_cv.experiments import Variant
from sb3_cv.experiments.runs import Run
from sb3_cv.tables import format_markdown_table

DEFAULT_THREADS = th.get_num_threads()


def make_image_cartpole() -> gym.Env:
    """Return CartPole with a constant frame, so that only the algorithm is timed."""
    frame = np.random.default_rng(0).integers(256, size=(4, 84, 84), dtype=np.uint8)
    space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda _: frame, space)


@dataclass
class SpeedCase:
    task: Task
    n_envs: int = 1
    kwargs: dict[str, Any] = field(default_factory=dict)
    threads: int = 1
    rollout_steps: int = 2048  # of the stock PPO and TRPO, and the length of each timing
    repeats: int = 2

    def build_model(self, algorithm: str, **kwargs: Any) -> BaseAlgorithm:
        """Return an untrained model.

        :param algorithm: As in ``Variant``.
        :param kwargs: Arguments of its class.
        """
        if algorithm in ("ppo", "trpo"):  # their cost per step does not depend on it, and 64 × 2,048 steps is long
            kwargs["n_steps"] = self.rollout_steps // self.n_envs
        return Run(self.task, Variant(algorithm, self.kwargs | kwargs, n_envs=self.n_envs), 0, 0).build_model()[0]

    def measure_speeds(self, models: dict[str, BaseAlgorithm]) -> dict[str, float]:
        """Return each model's best steps per second. Timings are interleaved, so that load affects all models.

        :param models: The models by name.
        """
        th.set_num_threads(self.threads)
        best = dict.fromkeys(models, 0.0)
        for _ in range(self.repeats):
            for name, model in models.items():
                start_step = model.num_timesteps
                start_time = time.perf_counter()
                model.learn(self.rollout_steps, reset_num_timesteps=False)
                best[name] = max(best[name], (model.num_timesteps - start_step) / (time.perf_counter() - start_time))
        return best


MODELS = {
    "PPO": "ppo",
    "TRPO": "trpo",
    "A2C": "a2c",
    "SBX PPO": "sbx:PPO",
    "SteinPPO": "stein_ppo",
    "SteinTRPO": "stein_trpo",
    "QPropPG": "qprop",
    "VanillaPG": "vanilla_pg",
}
PARENTS = [("SteinPPO", "PPO"), ("SteinTRPO", "TRPO"), ("QPropPG", "A2C"), ("VanillaPG", "A2C")]


def measure_ratios(case: SpeedCase, pairs: list[tuple[str, str]]) -> dict[str, float]:
    """Return PPO's steps per second and the speed ratio of each pair, by column title.

    :param case: The task and its settings.
    :param pairs: Keys of ``MODELS``, as numerator and denominator.
    """
    names = dict.fromkeys(name for pair in pairs for name in pair)
    speed = case.measure_speeds({name: case.build_model(MODELS[name]) for name in names})
    return {"PPO, steps/s": speed["PPO"]} | {
        f"{candidate} ÷ {peer}": speed[candidate] / speed[peer] for candidate, peer in pairs
    }


def measure_mujoco() -> str:
    pairs = [("SteinPPO", "PPO"), ("SteinPPO", "SBX PPO"), ("SteinTRPO", "TRPO")]
    columns = [measure_ratios(SpeedCase(task, repeats=5), pairs) for task in MUJOCO_TASKS]
    return format_markdown_table(
        ["", *MUJOCO_TASKS], [(label, *(column[label] for column in columns)) for label in columns[0]]
    )


def measure_cases(cases: dict[str, SpeedCase]) -> str:
    """Return the table of speed ratios to the parent classes.

    :param cases: The rows by name.
    """
    rows = {name: measure_ratios(case, PARENTS) for name, case in cases.items()}
    return format_markdown_table(
        ["Case", *next(iter(rows.values()))], [(name, *row.values()) for name, row in rows.items()]
    )


def measure_threads() -> str:
    sizes = {"Reacher": {}, "Reacher, 256-wide networks": {"policy_kwargs": {"net_arch": [256, 256]}}}
    return measure_cases(
        {
            f"{name}, {DEFAULT_THREADS} threads": SpeedCase("Reacher-v5", kwargs=kwargs, threads=DEFAULT_THREADS)
            for name, kwargs in sizes.items()
        }
    )


def measure_interfaces() -> str:
    def measure_milliseconds(function: Callable[[], Any], number: int, repeat: int = 3) -> float:
        return 1e3 * min(timeit.repeat(function, number=number, repeat=repeat)) / number

    th.set_num_threads(1)
    rows = []
    for task in ("Pendulum-v1", "Humanoid-v5"):
        for algorithm in ("ppo", "stein_ppo", "trpo", "stein_trpo", "a2c", "qprop", "vanilla_pg"):
            model = SpeedCase(task, rollout_steps=256).build_model(algorithm).learn(1)
            file = io.BytesIO()
            model.save(file)
            predict = partial(model.predict, model.observation_space.sample(), deterministic=True)
            calls = (predict, 300), (lambda model=model: model.save(io.BytesIO()), 3), (partial(model.load, file), 3)
            rows.append([task, type(model).__name__, *(measure_milliseconds(*call) for call in calls)])
    table = format_markdown_table(["Task", "Class", "predict, ms", "save, ms", "load, ms"], rows)

    case = SpeedCase("Pendulum-v1", repeats=3)
    model = case.build_model("stein_ppo", replay_size=10**6).learn(1)
    empty_model = case.build_model("stein_ppo", replay_size=10**6).learn(1)
    replay = model.replay_buffer
    while len(replay) < replay.capacity:
        replay.add_transitions(replay.copy_transitions())
    speed = case.measure_speeds({"full": model, "empty": empty_model})
    run_measurement = partial(
        measure_variance, model, n_rollouts=8, fit_steps=5000, fit_updates=500, reference_rollouts=32
    )
    other_rows = [
        ("SteinPPO's steps/s with 1M steps in replay ÷ with under 8k", speed["full"] / speed["empty"]),
        (
            "measure_variance on Pendulum at an eighth to a tenth of its default sizes, s",
            measure_milliseconds(run_measurement, 1, 1) / 1e3,
        ),
    ]
    for modules in ("stable_baselines3, sb3_contrib", "sb3_cv; sb3_cv.SteinPPO"):
        command = partial(subprocess.run, [sys.executable, "-c", f"import {modules}"], check=True)
        other_rows.append((f"import {modules}, s", measure_milliseconds(command, 1) / 1e3))
    return f"{table}\n\n{format_markdown_table(['', 'Measured'], other_rows)}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    tables = {
        "mujoco": measure_mujoco,
        "threads": measure_threads,
        "interfaces": measure_interfaces,
    }
    for name in sys.argv[1:] or tables:
        publish_section(name, tables[name]())
