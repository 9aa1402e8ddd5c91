"""Final returns beside the parent's: ``python -m benchmarks.returns [PATTERN]``.

It trains the missing runs of the rows whose name matches the regular expression, and publishes the complete rows.
"""

import argparse
import re
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

from benchmarks import hard_tasks
from benchmarks.publish import SEEDS, format_mean, publish_rows
from benchmarks.store import load_curves, train_runs
from benchmarks.workloads import PARENTS
from sb3_cv.environments import Task
from sb3_cv.experiments import Variant
from sb3_cv.experiments.curves import Curves
from sb3_cv.experiments.runs import Run
from sb3_cv.zoo.manager import read_entry

NO_CRITIC = {"control_variate": None, "stabilize": True}
STEIN_PPO = Variant("stein_ppo")
COMPARED_PARENTS = PARENTS | {"qprop": "vanilla_pg"}


@dataclass(frozen=True)
class Row:
    """A task, on which a class and its parent get the same budget and arguments.

    :param name: The first cell. † marks a task that took part in choosing the defaults.
    :param task: The environment.
    :param steps: The step budget.
    :param variant: This package's class and the arguments.
    """

    name: str
    task: Task
    steps: int
    variant: Variant = STEIN_PPO

    def list_runs(self) -> dict[str, list[Run]]:
        """Return the runs of the parent, of the class, and of its control. Under a Zoo config, that is the parent."""
        variant = self.variant
        variants = {"parent": replace(variant, algorithm=COMPARED_PARENTS[variant.algorithm]), "sb3_cv": variant}
        if not variant.zoo:
            variants["control"] = replace(variant, kwargs=variant.kwargs | NO_CRITIC)
        return {role: [Run(self.task, each, self.steps, seed) for seed in SEEDS] for role, each in variants.items()}


def make_gymnasium_row(task: str, steps: int, zoo_entry: str | None = None) -> Row:
    """Return a row of ``SteinPPO``.

    :param task: A Gymnasium id.
    :param steps: The step budget.
    :param zoo_entry: The key of the Zoo's PPO config, or ``None`` for each class's defaults under ``VecNormalize``.
    """
    name = task + " †" * (task not in HELD_OUT_TASKS)
    if zoo_entry is None:
        return Row(name, task, steps)
    return Row(f"{name}, Zoo", task, steps, Variant("stein_ppo", zoo=read_entry("ppo", zoo_entry, None)))


HELD_OUT_TASKS = ("InvertedPendulum-v5", "Humanoid-v5", "HumanoidStandup-v5")
# ``benchmarks.million`` has the five locomotion tasks at the defaults.
GYMNASIUM_ROWS = [
    make_gymnasium_row("CartPole-v1", 50_000),
    make_gymnasium_row("CartPole-v1", 100_000, "CartPole-v1"),
    make_gymnasium_row("Acrobot-v1", 60_000),
    make_gymnasium_row("Acrobot-v1", 200_000, "Acrobot-v1"),
    make_gymnasium_row("MountainCar-v0", 60_000),
    make_gymnasium_row("MountainCar-v0", 400_000, "MountainCar-v0"),
    make_gymnasium_row("MountainCarContinuous-v0", 40_000),
    make_gymnasium_row("MountainCarContinuous-v0", 20_000, "MountainCarContinuous-v0"),
    make_gymnasium_row("Pendulum-v1", 60_000),
    make_gymnasium_row("Pendulum-v1", 100_000, "Pendulum-v1"),
    make_gymnasium_row("InvertedPendulum-v5", 40_000),
    make_gymnasium_row("InvertedPendulum-v5", 40_000, "InvertedPendulum-v2"),
    make_gymnasium_row("InvertedDoublePendulum-v5", 100_000),
    make_gymnasium_row("InvertedDoublePendulum-v5", 60_000, "InvertedDoublePendulum-v2"),
    make_gymnasium_row("Reacher-v5", 80_000),
    make_gymnasium_row("Reacher-v5", 60_000, "Reacher-v2"),
    make_gymnasium_row("Pusher-v5", 80_000),
    make_gymnasium_row("Swimmer-v5", 80_000),
    make_gymnasium_row("Swimmer-v5", 300_000, "Swimmer-v4"),
    make_gymnasium_row("HumanoidStandup-v5", 50_000),
    make_gymnasium_row("HumanoidStandup-v5", 50_000, "HumanoidStandup-v2"),
    *(
        make_gymnasium_row(f"{name}-v5", 50_000, f"{name}-v4")
        for name in ("HalfCheetah", "Hopper", "Walker2d", "Ant", "Humanoid")
    ),
]
OTHER_ROWS = [
    Row("Walker2d-v5 †, gSDE", "Walker2d-v5", 80_000, Variant("stein_ppo", {"use_sde": True, "sde_sample_freq": 4})),
    Row("Hopper-v5 †, no VecNormalize", "Hopper-v5", 80_000, Variant("stein_ppo", normalize=False)),
    Row("Hopper-v5 †, SteinTRPO", "Hopper-v5", 80_000, Variant("stein_trpo")),
    Row("Hopper-v5 †, QPropPG", "Hopper-v5", 80_000, Variant("qprop")),
    Row("LunarLander-v3", "LunarLander-v3", 60_000),
    Row("BipedalWalker-v3", "BipedalWalker-v3", 80_000),
    Row("Noisy Pendulum †", hard_tasks.NoisyPendulum, 60_000),
    Row("Sparse Pendulum †", hard_tasks.SparsePendulum, 60_000),
    Row("CartPole without velocities †", hard_tasks.PositionOnlyCartPole, 30_000),
    Row("Pendulum whose reward flips †", hard_tasks.NonstationaryPendulum, 60_000),
]
TABLES = {"gymnasium": GYMNASIUM_ROWS, "other_tasks": OTHER_ROWS}
HEADER = ["Task", "Steps", "Training return", "Parent's", "Without the critic", "Greedy return", "Parent's", "Version"]


def format_cells(row: Row) -> list[Any] | None:
    """Return the cells after the row's name, or ``None`` unless all its runs are stored.

    :param row: The row.
    """
    curves = {role: load_curves(runs) for role, runs in row.list_runs().items()}
    if None in curves.values():
        return None
    pair: list[Curves] = [curves["sb3_cv"], curves["parent"]]
    control = format_mean(curves["control"].final) if "control" in curves else "–"
    training = [format_mean(each.final) for each in pair]
    return [row.steps, *training, control, *(format_mean(each.greedy) for each in pair), version("sb3_cv")]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", type=re.compile)
    pattern = parser.parse_args().pattern
    for marker, table_rows in TABLES.items():
        selected_rows = [row for row in table_rows if pattern.search(row.name)]
        train_runs(run for row in selected_rows for runs in row.list_runs().values() for run in runs)
        publish_rows(marker, HEADER, {row.name: format_cells(row) for row in table_rows})
