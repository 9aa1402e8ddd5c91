"""The documentation's examples run, its relative links resolve, and it lists every option."""

import re
from pathlib import Path

import pytest

from sb3_cv import MaskableSteinPPO, RecurrentSteinPPO
from sb3_cv.algorithms.base import ControlVariateAlgorithm
from sb3_cv.config import OPTION_DEFAULTS

REPOSITORY_ROOT = Path(__file__).parent.parent
PAGE_PATHS = [
    REPOSITORY_ROOT / "README.md",
    REPOSITORY_ROOT / "CHANGELOG.md",
    *sorted((REPOSITORY_ROOT / "docs").glob("*.md")),
]
PYTHON_BLOCK_PATTERN = re.compile(r"```python\n(.*?)```", re.DOTALL)
RELATIVE_LINK_PATTERN = re.compile(r"\]\(([^)#:]*)(?:#([^)]*))?\)")  # captures the path and the anchor
HEADING_PATTERN = re.compile(r"^#+ (.*)", re.MULTILINE)
OPTION_ROW_PATTERN = re.compile(r"^\| `(\w+)`", re.MULTILINE)


def read_page(path):
    return path.read_text(encoding="utf-8")


def make_anchor(heading):
    """Return the anchor that GitHub generates for ``heading``."""
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


@pytest.mark.parametrize(
    "page_name", ["stein_ppo", "stein_trpo", "qprop", "vanilla_pg", "masks", "memory", "custom_critic", "logged_data"]
)
def test_algorithm_examples_train(page_name, monkeypatch):
    # Skip each example's own call of learn, and train its model on one rollout instead.
    original_learn = ControlVariateAlgorithm.learn
    for cls in (ControlVariateAlgorithm, MaskableSteinPPO, RecurrentSteinPPO):
        monkeypatch.setattr(cls, "learn", lambda model, total_timesteps: model)
    namespace = {}
    for code_block in PYTHON_BLOCK_PATTERN.findall(read_page(REPOSITORY_ROOT / f"docs/{page_name}.md")):
        exec(code_block, namespace)
        model = namespace.pop("model")
        assert original_learn(model, 1).trained_steps > 0
    assert namespace, "the page has no Python code block"


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda path: path.name)
def test_relative_links_resolve(page_path):
    for link_path, anchor in RELATIVE_LINK_PATTERN.findall(read_page(page_path)):
        target_path = page_path.parent / (link_path or page_path.name)
        assert target_path.exists(), link_path
        if anchor:
            headings = HEADING_PATTERN.findall(read_page(target_path))
            assert anchor in [make_anchor(heading) for heading in headings]


def test_every_option_is_documented():
    documented_names = OPTION_ROW_PATTERN.findall(read_page(REPOSITORY_ROOT / "docs/options.md"))
    assert set(OPTION_DEFAULTS) == set(documented_names)
