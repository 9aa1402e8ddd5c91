"""Shared constants of the benchmarks, and the functions that write their tables into the docs."""

import re
from pathlib import Path
from typing import Any

from sb3_cv.tables import format_markdown_table, format_number
lazy from sb3_cv.experiments.statistics import compute_mean_interval

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
RESULTS_DIRECTORY = Path(__file__).parent.parent / "results"
MUJOCO_TASKS = ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")
FIRST_SEED = 101  # the defaults were tuned on lower seeds
SEEDS = range(FIRST_SEED, FIRST_SEED + 3)


def format_mean(scores: Any) -> str:
    """Return the mean and the half-width of its 95% interval.

    :param scores: [seed].
    """
    mean, low, _ = compute_mean_interval(scores)
    return f"{format_number(mean)} ± {format_number(float(f'{mean - low:.2g}'))}"


def publish_section(name: str, text: str) -> None:
    """Print ``text``, and write it between ``<!-- name -->`` and ``<!-- end -->`` on the page that has these markers.

    :param name: The name in the opening marker.
    :param text: Markdown.
    """
    print(text)
    page, section = _find_section(name)
    content = section.string
    page.write_text(f"{content[: section.start()]}\n{text}\n\n{content[section.end() :]}", encoding="utf-8")


def publish_rows(name: str, header: list[str], rows: dict[str, list[Any] | None]) -> None:
    """Update the section's table, so that its rows can be measured separately.

    :param name: As for ``publish_section``.
    :param header: The column titles.
    :param rows: By first cell, the other cells, or ``None`` to keep the published ones if there are any.
    """
    lines = _find_section(name)[1].group().strip().splitlines()[2:]
    published = {cells[0]: cells[1:] for cells in (re.split(r"\s*\|\s*", line)[1:-1] for line in lines)}
    table = [[key, *cells] for key in rows if (cells := rows[key] or published.get(key))]
    publish_section(name, format_markdown_table(header, table))


def _find_section(name: str) -> tuple[Path, re.Match[str]]:
    pattern = re.compile(f"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    for page in DOCS_DIRECTORY.glob("*.md"):
        if section := pattern.search(page.read_text(encoding="utf-8")):
            return page, section
    raise ValueError(f"No page in {DOCS_DIRECTORY} has the marker <!-- {name} -->")
