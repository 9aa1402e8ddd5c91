"""The package as users get it: built, installed and run outside the checkout; and the examples."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import optuna
import pytest

from sb3_cv import SteinPPO

from test_cli import SMALL_SIZE_FLAGS

ROOT = Path(__file__).parent.parent
NETWORK_AUDIT_HOOK = """
import sys
def reject_network_access(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise SystemExit(f"The network was used: {arguments}")
sys.addaudithook(reject_network_access)
"""


def run_process(*command, **kwargs):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **kwargs)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install_package(source, site_directory):
    """Returns an environment in which ``sb3_cv`` is that installation, and any use of the network is fatal."""
    run_process(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        site_directory,
        source,
    )
    (site_directory / "sitecustomize.py").write_text(NETWORK_AUDIT_HOOK)
    return os.environ | {"PYTHONPATH": str(site_directory)}


def test_git_installation_trains_without_optional_dependencies(tmp_path):
    shutil.copytree(ROOT / "sb3_cv", tmp_path / "repo/sb3_cv")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path / "repo")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run_process("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments, cwd="repo")
    script = """
import sys
optional_modules = "rl_zoo3 optuna joblib scipy ruamel yaml distributed matplotlib pandas rich tqdm".split()
sys.modules.update(dict.fromkeys(optional_modules))
import sb3_cv, sb3_cv.diagnostics
print(sb3_cv.__file__, sb3_cv.SteinPPO("MlpPolicy", "Hopper-v5").learn(1).critic.trainer.update_count > 0)
"""
    environment = install_package(f"git+{(tmp_path / 'repo').as_uri()}", tmp_path / "site")
    assert run_process(sys.executable, "-c", script, env=environment).split() == [
        str(tmp_path / "site/sb3_cv/__init__.py"),
        "True",
    ]
    assert (tmp_path / "site/sb3_cv/py.typed").exists()


@pytest.mark.parametrize("arguments", ["--help", "compare --help", "variance --help"])
def test_help_does_not_import_torch(arguments):
    script = "import sys; sys.modules['torch'] = None; from sb3_cv.cli import main; main()"
    assert run_process(sys.executable, "-c", script, *arguments.split()).startswith("usage: sb3-cv")


def test_zoo_commands_run_from_an_installed_wheel(tmp_path):
    run_process(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", ROOT)
    environment = install_package(next(Path("dist").resolve().iterdir()), tmp_path / "site")

    def run_command(text):
        return run_process(tmp_path / "site/bin/sb3-cv", *text.split(), env=environment)

    common = "--algo stein_ppo --env Pendulum-v1 -f logs"
    run_directory = "logs/stein_ppo/Pendulum-v1_1"
    output = run_command(f"train {common} -n 1000 --eval-freq 500 --eval-episodes 1 --save-replay-buffer -tb board")
    assert f"{tmp_path}/site/sb3_cv/zoo/hyperparams.yml" in output and list(Path("board").glob("*/SteinPPO_1/events*"))
    output = run_command(
        f"train {common} -n 1000 --eval-freq 500 --eval-episodes 1 -i {run_directory}/Pendulum-v1.zip"
        " -params trace_lambda:0.5"
    )
    resumed = SteinPPO.load("logs/stein_ppo/Pendulum-v1_2/Pendulum-v1")
    assert "Loading replay buffer" in output and (resumed.trained_steps, resumed.trace_lambda) == (2048, 0.5)
    assert "Mean reward" in run_command(f"enjoy {common} -n 200 --no-render")
    assert "| SteinPPO " in run_command(f"variance {run_directory} {SMALL_SIZE_FLAGS}")
    plots = """
import sys
from rl_zoo3.plots import all_plots, plot_train
sys.argv[1:] = "-a stein_ppo -e Pendulum-v1 -f logs -w 2".split()
plot_train()
sys.argv[1:] = "-a stein_ppo -e Pendulum-v1 -f logs -l stein --no-display".split()
all_plots()
"""
    assert "STEIN_PPO" in run_process(sys.executable, "-c", plots, env=environment)

    study = f"train {common} -n 100 --seed 2 --storage study.log --study-name two --eval-episodes 1"
    run_command(f"{study} -optimize --n-trials 2 --n-evaluations 1 --no-optim-plots --sampler random")
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("study.log"))
    trials = optuna.load_study(study_name="two", storage=storage).trials
    assert [trial.state.name for trial in trials] == ["COMPLETE"] * 2
    run_command(f"{study} --trial-id 0 --eval-freq -1 -params n_steps:64")
    assert SteinPPO.load("logs/stein_ppo/Pendulum-v1_4/Pendulum-v1").trace_lambda == trials[0].params["trace_lambda"]


EXPECTED_OUTPUTS = {
    "demo": "results/demo/curves.png",
    "swap": "Mean return: -",
    "pipeline": "Mean return under plain PPO",
    "custom_env": "Is the critic of stein_ppo worth it on Dock-v0?",
    "zoo": "Mean reward",
    "knapsack": "Mean packed value",
    "dispatch": " of 6",
    "variance_ladder": "| Trajectory-wise ",
}


@pytest.mark.parametrize(
    "path", sorted(set((ROOT / "examples").glob("*.py")) - {ROOT / "examples/dock.py"}), ids=lambda path: path.stem
)
def test_example_prints_its_result(path):
    steps = 100 if path.stem == "custom_env" else 1024  # it trains 15 models
    assert EXPECTED_OUTPUTS[path.stem] in run_process(sys.executable, path, steps)
