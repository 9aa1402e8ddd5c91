"""The import directions of docs/architecture.md."""

import ast
from pathlib import Path

import pytest

import sb3_cv

PACKAGE_DIRECTORY = Path(sb3_cv.__file__).parent
# A component imports only itself and components of earlier layers.
LAYERS = [
    ["validation", "batches", "environments", "files", "tables", "yaml_loader"],
    ["config", "estimators", "torch_support"],
    ["policies"],
    ["rollout"],
    ["critic"],
    ["serialization"],
    ["algorithms"],
    ["__init__"],
    ["diagnostics", "zoo"],
    ["experiments"],
    ["cli"],
]
LAYER_INDICES = {component: index for index, components in enumerate(LAYERS) for component in components}
SB3_PREFIXES = ("stable_baselines3", "sb3_contrib")
MODEL_PREFIXES = ("stable_baselines3.common.base_class", "stable_baselines3.common.on_policy_algorithm")


def get_imported_modules(source):
    """Return the absolute names of all imports, including lazy ones and those inside functions."""
    modules = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "relative imports would escape this test"
            modules += [f"{node.module}.{alias.name}" for alias in node.names]
    return modules


def find_violations(relative_path, source):
    component = Path(relative_path).parts[0].removesuffix(".py")
    may_use_model = LAYER_INDICES[component] >= LAYER_INDICES["algorithms"] or relative_path == "rollout/collector.py"
    violations = []
    for module in get_imported_modules(source):
        package, _, remainder = module.partition(".")
        if package == "sb3_cv":
            imported = remainder.partition(".")[0]
            imported_layer = LAYER_INDICES.get(imported, LAYER_INDICES["__init__"])
            is_allowed = imported == component or imported_layer < LAYER_INDICES[component]
        elif component in ("batches", "estimators"):
            is_allowed = package not in (*SB3_PREFIXES, "gymnasium")
        else:
            is_model = module.startswith(MODEL_PREFIXES) or (package in SB3_PREFIXES and "common" not in remainder)
            is_allowed = may_use_model or not is_model
        if not is_allowed:
            violations.append(f"{relative_path} imports {module}")
    return violations


def test_imports_point_to_earlier_layers():
    paths = list(PACKAGE_DIRECTORY.rglob("*.py"))
    assert paths
    for path in paths:
        assert not find_violations(path.relative_to(PACKAGE_DIRECTORY).as_posix(), path.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    "relative_path, source",
    [
        ("critic/trainer.py", "from sb3_cv.algorithms.base import ControlVariateAlgorithm"),
        ("critic/trainer.py", "def fit():\n    from sb3_cv import SteinPPO"),
        ("critic/trainer.py", "from stable_baselines3 import PPO"),
        ("estimators/returns.py", "import gymnasium"),
        ("config.py", "from sb3_cv.estimators import returns"),
    ],
)
def test_forbidden_import_is_detected(relative_path, source):
    assert find_violations(relative_path, source)
