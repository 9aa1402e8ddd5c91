"""``SteinPPO`` at two budgets beside SB3's PPO and SAC, at equal steps and equal time: ``python -m benchmarks.sac``."""

import numpy as np
from matplotlib.figure import Figure

from benchmarks.publish import DOCS_DIRECTORY, SEEDS, format_mean, publish_section
from benchmarks.store import load_run, train_runs
from sb3_cv.experiments import Variant
from sb3_cv.experiments.curves import Curves
from sb3_cv.experiments.plots import plot_task
from sb3_cv.experiments.runs import Run
from sb3_cv.tables import format_markdown_table

TASKS = ("HalfCheetah-v5", "Hopper-v5")
HIGH_BUDGET = {"critic_updates_per_step": 0.5}
EQUAL_STEPS = 30_000
EQUAL_SECONDS = 60
WINDOW_FRACTION = 0.2  # of either span, at its end, whose episodes are averaged
# Each variant with its step budget, which covers both spans.
VARIANTS = {
    "PPO": (Variant("ppo"), 100_000),
    "SteinPPO": (Variant("stein_ppo"), 150_000),
    "SteinPPO, high budget": (Variant("stein_ppo", HIGH_BUDGET), 60_000),
    "SAC": (Variant("sac", normalize=False), EQUAL_STEPS),
}
RUNS = {
    task: {name: [Run(task, variant, steps, seed) for seed in SEEDS] for name, (variant, steps) in VARIANTS.items()}
    for task in TASKS
}


def load_retimed_curves(runs: list[Run]) -> Curves:
    """Return the curves with every run at the speed of the fastest, because other load on the machine only adds time.

    :param runs: One for each seed.
    """
    records = [load_run(run) for run in runs]
    step_seconds = min(record["seconds"] / record["steps"] for record in records)
    for record in records:
        record["seconds"] = record["steps"] * step_seconds
        record["episodes"]["seconds"] = [step * step_seconds for step in record["episodes"]["step"]]
    return Curves.from_records(records)


def compute_window_returns(curves: Curves, clock: str, limit: float) -> np.ndarray:
    """Return the mean return of the episodes that ended shortly before a point of the training, [seed].

    :param curves: The runs.
    :param clock: "step" or "seconds".
    :param limit: The point.
    """
    means = []
    for record in curves.records:
        if record["steps" if clock == "step" else clock] < limit:
            raise ValueError(f"A run ended before {clock}={limit}: raise its budget in VARIANTS")
        ends = np.array(record["episodes"][clock])
        is_in_window = (ends > (1 - WINDOW_FRACTION) * limit) & (ends <= limit)
        means.append(np.array(record["episodes"]["return"])[is_in_window].mean())
    return np.array(means)


def format_table(curves: dict[str, dict[str, Curves]]) -> str:
    """Return one row for each variant.

    :param curves: By task and variant.
    """
    spans = {f"{EQUAL_STEPS:,} steps": ("step", EQUAL_STEPS), f"{EQUAL_SECONDS} s": ("seconds", EQUAL_SECONDS)}
    header = ["Training return after", *(f"{title}, {task}" for title in spans for task in TASKS), "Steps/s"]
    rows = []
    for name in VARIANTS:
        scores = [compute_window_returns(curves[task][name], *span) for span in spans.values() for task in TASKS]
        speed = np.mean([curves[task][name].steps_per_second for task in TASKS])
        rows.append([name, *map(format_mean, scores), round(speed)])
    return format_markdown_table(header, rows)


def make_figure(curves: dict[str, dict[str, Curves]]) -> Figure:
    """Return each task's curves against steps and against time.

    :param curves: By task and variant.
    """
    figure = Figure(figsize=(10, 6), layout="constrained")
    for row, task in zip(figure.subplots(len(TASKS), 2, sharey="row"), TASKS, strict=True):
        for axes, clock in zip(row, ("steps", "seconds"), strict=True):
            plot_task(axes, task, curves[task], list(VARIANTS), clock)
        row[0].set_ylabel("Training return")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


if __name__ == "__main__":
    train_runs(run for variants in RUNS.values() for runs in variants.values() for run in runs)
    all_curves = {task: {name: load_retimed_curves(runs) for name, runs in each.items()} for task, each in RUNS.items()}
    make_figure(all_curves).savefig(DOCS_DIRECTORY / "img/sac.png", dpi=100)
    publish_section("sac", format_table(all_curves))
