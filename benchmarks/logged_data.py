"""What logged data saves, and what bad data costs: ``python -m benchmarks.logged_data``."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
import torch as th
from joblib import Parallel, delayed

from benchmarks.publish import FIRST_SEED, publish_section
from benchmarks.scaling import record_training
from benchmarks.store import Record, get_record_path, load_or_train
from benchmarks.workloads import Workload
from sb3_cv import LoggedData, SteinPPO
from sb3_cv.batches import map_tensors
from sb3_cv.experiments import Variant
from sb3_cv.experiments.curves import Curves
from sb3_cv.experiments.statistics import compute_mean_interval
from sb3_cv.tables import format_markdown_table

LOGGED_STEP_COUNT = 50_000


@dataclass(frozen=True)
class LoggedDataTask:
    """A task, the training steps of its mediocre policy, and the number of seeds."""

    workload: Workload
    mediocre_steps: int
    seed_count: int


DEFAULTS = Variant("stein_ppo", n_envs=4)
TASKS = [
    LoggedDataTask(Workload("Acrobot-v1", 20_000, DEFAULTS), 8000, 8),
    LoggedDataTask(Workload("Hopper-v5", 30_000, DEFAULTS), 30_000, 5),
]
DATA_KINDS = (
    "none",
    "mediocre policy",
    "random actions",
    "mediocre policy, shuffled rewards",
    "mediocre policy, negated rewards",
)


def record_data(task: LoggedDataTask, is_random: bool) -> LoggedData:
    """Return raw transitions of uniform actions, or of a briefly trained policy with its exploration noise.

    :param task: The task.
    :param is_random: Whether the actions are uniform.
    """
    model = task.workload.build_model(is_parent=False, seed=0).learn(0 if is_random else task.mediocre_steps)
    normalizer = model.get_vec_normalize_env()
    env = normalizer.venv.envs[0]
    env.action_space.seed(0)
    observation, _ = env.reset(seed=0)
    rows = []
    for _ in range(LOGGED_STEP_COUNT):
        action = env.action_space.sample() if is_random else model.predict(normalizer.normalize_obs(observation))[0]
        next_observation, reward, terminated, truncated, _ = env.step(action)
        row = LoggedData(
            observations=observation,
            actions=action,
            rewards=np.array(reward),
            next_observations=next_observation,
            terminations=terminated,
            truncations=truncated,
        )
        rows.append(row)
        observation = env.reset()[0] if terminated or truncated else next_observation
    return map_tensors(lambda *values: np.array(values), *rows)


def train_with_data(workload: Workload, kind: str, data: LoggedData | None, seed: int) -> Record:
    """Return the stored record of a run, after training it if it is missing.

    :param workload: The task and its settings.
    :param kind: One of ``DATA_KINDS``.
    :param data: The logged data.
    :param seed: The seed of the run.
    """

    def train() -> Record:
        th.set_num_threads(1)
        model = workload.build_model(is_parent=False, seed=seed)
        if data is not None:
            model.add_logged_data(data)
        with warnings.catch_warnings(record=True, action="always") as records:
            record = record_training(model, workload, workload.steps)
        return record | {"is_discarded": any("was discarded" in str(each.message) for each in records)}

    return load_or_train(get_record_path(f"{workload.task}, logged data {kind} {seed}", SteinPPO), train)


def measure_task(task: LoggedDataTask) -> str:
    """Return one task's table, after training the missing runs on all cores.

    :param task: The task.
    """
    data = record_data(task, is_random=False)
    shuffled_data = replace(data, rewards=np.random.default_rng(0).permutation(data.rewards))
    datasets = (None, data, record_data(task, is_random=True), shuffled_data, replace(data, rewards=-data.rewards))
    seeds = range(FIRST_SEED, FIRST_SEED + task.seed_count)
    curves = {}
    for kind, dataset in zip(DATA_KINDS, datasets, strict=True):
        records = Parallel(n_jobs=-1)(delayed(train_with_data)(task.workload, kind, dataset, seed) for seed in seeds)
        curves[kind] = Curves.from_records(records)
    target = curves["none"].final.mean()
    rows = []
    for kind, each in curves.items():
        intervals = ["{:.0f} ({:.0f} to {:.0f})".format(*compute_mean_interval(x)) for x in (each.area, each.final)]
        steps = each.find_first_crossing(target)
        discarded_count = sum(record["is_discarded"] for record in each.records)
        rows.append([kind, *intervals, "not reached" if np.isnan(steps) else round(steps, -2), discarded_count])
    header = ["Logged data", "Mean return", "Final return", "Steps to the first row's final return", "Discarded"]
    data_return = data.rewards.sum() / np.sum(data.terminations | data.truncations)
    title = f"{task.workload.task}: {task.workload.steps:,} steps, {task.seed_count} seeds."
    return f"{title} The mediocre policy's return is {data_return:.0f}.\n\n{format_markdown_table(header, rows)}"


if __name__ == "__main__":
    th.set_num_threads(1)
    publish_section("logged_data", "\n\n".join(map(measure_task, TASKS)))
