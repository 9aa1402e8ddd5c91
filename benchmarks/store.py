"""The stored runs of all benchmarks, so that each benchmark can be interrupted and resumed."""

import json
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import joblib

from benchmarks.publish import RESULTS_DIRECTORY
from sb3_cv.experiments.curves import Curves
from sb3_cv.experiments.runs import Run

type Record = dict[str, Any]


def get_record_path(name: str, model_class: type) -> Path:
    """Return the file of a run. A new release of the class's package gets a new directory.

    :param name: Identifies the run.
    :param model_class: The class that is trained.
    """
    package = model_class.__module__.partition(".")[0]
    return RESULTS_DIRECTORY / "runs" / f"{package} {version(package)}" / f"{name}.json"


def load_or_train(path: Path, train: Callable[[], Record]) -> Record:
    """Return a stored record, after training it if it is missing.

    :param path: The result of ``get_record_path``.
    :param train: Returns the record.
    """
    if not path.exists():
        text = json.dumps(train())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return json.loads(path.read_text())


def get_run_path(run: Run) -> Path:
    """Return the file of a run, whose name depends on all its settings.

    :param run: The run.
    """
    settings_hash = joblib.hash(json.dumps(run.get_settings(), sort_keys=True))[:8]
    task_name = getattr(run.task, "__name__", run.task)
    return get_record_path(f"{task_name} {run.variant.algorithm} {run.seed} {settings_hash}", run.variant.model_class)


def load_run(run: Run) -> Record:
    """Return the record of a run, after training it if it is missing.

    :param run: The run.
    """
    return load_or_train(get_run_path(run), lambda: run.train_and_evaluate().record)


def train_runs(runs: Iterable[Run]) -> None:
    """Train the missing runs on all cores.

    :param runs: The runs.
    """
    joblib.Parallel(n_jobs=-1, batch_size=1)(map(joblib.delayed(load_run), runs))


def load_curves(runs: list[Run]) -> Curves | None:
    """Return the curves of a variant's runs, or ``None`` unless all are stored.

    :param runs: One for each seed.
    """
    if all(get_run_path(run).exists() for run in runs):
        return Curves.from_records([load_run(run) for run in runs])
    return None
