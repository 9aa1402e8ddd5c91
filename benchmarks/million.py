"""``SteinPPO``'s return after a million steps: ``python -m benchmarks.million [TASK ...]``."""

import argparse
from importlib.metadata import version
from typing import Any

from benchmarks.publish import MUJOCO_TASKS, format_mean, publish_rows
from benchmarks.store import load_curves, train_runs
from sb3_cv.experiments import Variant
from sb3_cv.experiments.runs import Run

SEEDS = range(111, 116)  # seeds 101 to 103 influenced some defaults
RUNS = {
    task: [Run(task, Variant("stein_ppo"), 1_000_000, seed) for seed in SEEDS]
    for task in (*MUJOCO_TASKS, "Ant-v5", "Humanoid-v5")
}
HEADER = ["Task", "Greedy return", "Lowest seed's", "Training return", "Seeds", "Version"]


def format_cells(runs: list[Run]) -> list[Any] | None:
    """Return the cells after a task's name, or ``None`` unless all its runs are stored.

    :param runs: One for each seed.
    """
    curves = load_curves(runs)
    if curves is None:
        return None
    return [format_mean(curves.greedy), curves.greedy.min(), format_mean(curves.final), len(runs), version("sb3_cv")]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", choices=list(RUNS))
    train_runs(run for task in parser.parse_args().tasks or RUNS for run in RUNS[task])
    publish_rows("million", HEADER, {task: format_cells(runs) for task, runs in RUNS.items()})
