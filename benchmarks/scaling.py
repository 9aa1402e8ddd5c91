"""Steps and time to the parent's final return on each workload: ``python -m benchmarks.scaling [PATTERN]``.

Each run has one thread. Its result is stored at once, so the benchmark can be resumed. The machine's speed drifts, so
times come from the first seed's run alone, which is interleaved with rollouts of the parent.
"""

import re
import sys
import time
import warnings
from typing import Any

import numpy as np
import torch as th
from joblib import Parallel, delayed
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.publish import FIRST_SEED, SEEDS, publish_section
from benchmarks.store import Record, get_record_path, load_or_train
from benchmarks.workloads import WORKLOADS, Workload
from sb3_cv.algorithms.ppo_update import PPOAlgorithm
from sb3_cv.environments import make_task_env
from sb3_cv.experiments.curves import BIN_COUNT, Curves
from sb3_cv.tables import format_markdown_table

BUDGET_FRACTION = 0.6  # of the parent's steps, for the subclasses of PPO, whose target is half
EVALUATION_EPISODE_COUNT = 32
MIN_TIMED_STEPS = 512  # per call of the parent's ``learn``
TIMED_PARENT_FRACTION = 0.12  # of the steps of the run with which it is interleaved


class ReturnRecorder(BaseCallback):
    """Records returns against steps and CPU time: of training episodes, or of evaluations with sampled actions.

    :param workload: The workload that is trained.
    :param steps: The step budget.
    :param timed_parent: A trained model whose further rollouts are timed between those of the recorded one.
    """

    def __init__(self, workload: Workload, steps: int, timed_parent: BaseAlgorithm | None) -> None:
        super().__init__()
        self.timed_parent = timed_parent
        self.parent_step_count = 0
        self.parent_seconds = 0.0
        self.evaluation_env = None
        if workload.is_evaluated:
            env = make_task_env(workload.task, {}, (), n_envs=EVALUATION_EPISODE_COUNT)
            self.evaluation_env = VecNormalize(env, training=False)
        self.evaluation_interval = steps / BIN_COUNT
        self.episodes: dict[str, list[float]] = {"step": [], "seconds": [], "return": []}
        self.start_time = time.process_time()

    def get_seconds(self) -> float:
        """Return the CPU time of the training so far, without evaluations and the parent's rollouts."""
        return time.process_time() - self.start_time

    def _on_rollout_start(self) -> None:
        parent = self.timed_parent
        if parent is None or self.parent_step_count >= TIMED_PARENT_FRACTION * self.num_timesteps:
            return
        numpy_state = np.random.get_state()
        start_step = parent.num_timesteps
        with th.random.fork_rng(devices=[]):
            start_time = time.process_time()
            parent.learn(MIN_TIMED_STEPS, reset_num_timesteps=False)
            seconds = time.process_time() - start_time
        np.random.set_state(numpy_state)
        self.parent_step_count += parent.num_timesteps - start_step
        self.parent_seconds += seconds
        self.start_time += seconds

    def _on_step(self) -> bool:
        if self.evaluation_env is None:
            for index in np.flatnonzero(self.locals["dones"]):
                self._record_return(self.locals["infos"][index]["episode"]["r"])
        elif self.num_timesteps >= (len(self.episodes["step"]) + 0.5) * self.evaluation_interval:
            self._evaluate_policy(self.evaluation_env)
        return True

    def _evaluate_policy(self, env: VecNormalize) -> None:
        seconds = self.get_seconds()
        env.obs_rms = self.model.get_vec_normalize_env().obs_rms
        env.seed(0)
        mean_return, _ = evaluate_policy(self.model, env, EVALUATION_EPISODE_COUNT, deterministic=False)
        self.start_time = time.process_time() - seconds
        self._record_return(mean_return)

    def _record_return(self, value: Any) -> None:
        self.episodes["step"].append(self.num_timesteps)
        self.episodes["seconds"].append(round(self.get_seconds(), 3))
        self.episodes["return"].append(float(value))


def record_training(
    model: BaseAlgorithm, workload: Workload, steps: int, timed_parent: BaseAlgorithm | None = None
) -> dict[str, Any]:
    """Train a model, and return the entries that ``Curves`` reads.

    :param model: The untrained model.
    :param workload: Its task and settings.
    :param steps: The step budget.
    :param timed_parent: As in ``ReturnRecorder``.
    """
    recorder = ReturnRecorder(workload, steps, timed_parent)
    model.learn(steps, recorder)
    return {
        "settings": {"steps": steps, "n_envs": model.n_envs},
        "steps": model.num_timesteps,
        "seconds": recorder.get_seconds(),
        "episodes": recorder.episodes,
        "timed_parent": {"steps": recorder.parent_step_count, "seconds": recorder.parent_seconds},
    }


def load_workload_run(name: str, workload: Workload, is_parent: bool, seed: int) -> Record:
    """Return the stored record of a run, after training it if it is missing.

    :param name: The name under which it is stored.
    :param workload: The task and its settings.
    :param is_parent: Whether to train the parent class.
    :param seed: The seed of the run.
    """
    model_class = workload.get_model_class(is_parent)

    def train() -> Record:
        warnings.simplefilter("ignore")
        th.set_num_threads(1)
        steps = int(BUDGET_FRACTION * workload.steps) if issubclass(model_class, PPOAlgorithm) else workload.steps
        timed_parent = workload.build_model(True, seed).learn(1) if seed == FIRST_SEED and not is_parent else None
        return record_training(workload.build_model(is_parent, seed), workload, steps, timed_parent)

    return load_or_train(get_record_path(f"{name} {seed}", model_class), train)


def compare_curves(curves: Curves, parent_curves: Curves) -> dict[str, Any]:
    """Return the cells of one row by column title.

    :param curves: The runs of this package's class.
    :param parent_curves: The runs of the parent.
    """
    target = parent_curves.final.mean()
    parent_steps = parent_curves.find_first_crossing(target)
    steps = curves.find_first_crossing(target)
    seed_steps = [Curves.from_records([record]).find_first_crossing(target) for record in curves.records]

    timed_curve = Curves.from_records(curves.records[:1])
    timed_parent = curves.records[0]["timed_parent"]
    parent_speed = timed_parent["steps"] / timed_parent["seconds"]

    def format_ratio(ratio: float) -> str:
        return "not reached" if np.isnan(ratio) else f"{ratio:.2f}"

    def compute_time_ratio(score: float) -> float:
        seconds = timed_curve.convert_to_seconds(curves.find_first_crossing(score))
        return seconds * parent_speed / parent_curves.find_first_crossing(score)

    initial_return = parent_curves.returns[:, 0].mean()
    return {
        "Parent's final return": target,
        "Parent's steps to it": int(round(parent_steps, -3)),
        "Steps ratio": format_ratio(steps / parent_steps),
        "By seed": ", ".join(format_ratio(value / parent_steps) for value in seed_steps),
        "Time ratio": format_ratio(compute_time_ratio(target)),
        "Time ratio at 90%": format_ratio(compute_time_ratio(initial_return + 0.9 * (target - initial_return))),
        "Steps/s ratio": f"{timed_curve.steps_per_second.mean() / parent_speed:.2f}",
    }


def compare_workloads(workloads: dict[str, Workload], seeds: range) -> str:
    """Return the table, after training the missing runs on all cores.

    :param workloads: The rows by name.
    :param seeds: The seeds of both classes.
    """
    jobs = [(*item, is_parent, seed) for item in workloads.items() for seed in seeds for is_parent in (True, False)]
    Parallel(n_jobs=-1, batch_size=1)(delayed(load_workload_run)(*job) for job in jobs)
    rows = []
    for name, workload in workloads.items():
        records = [
            [load_workload_run(name, workload, is_parent, seed) for seed in seeds] for is_parent in (False, True)
        ]
        title = name + " †" * workload.is_tuning_task
        rows.append({"Workload": title} | compare_curves(*map(Curves.from_records, records)))
    return format_markdown_table(list(rows[0]), [list(row.values()) for row in rows])


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(
            compare_workloads({name: each for name, each in WORKLOADS.items() if re.search(sys.argv[1], name)}, SEEDS)
        )
    else:
        publish_section("scaling", compare_workloads(WORKLOADS, SEEDS))
