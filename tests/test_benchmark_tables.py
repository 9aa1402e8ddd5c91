"""The benchmarks' stored runs, and the tables that they update row by row."""

from dataclasses import replace

import pytest

from benchmarks import publish, store
from sb3_cv.experiments import Variant
from sb3_cv.experiments.runs import Run


def test_publishing_replaces_measured_rows_and_keeps_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(publish, "DOCS_DIRECTORY", tmp_path)
    page = tmp_path / "page.md"
    other_section = "<!-- other -->\nunchanged\n<!-- end -->\n"
    page.write_text(f"<!-- scores -->\n<!-- end -->\n{other_section}", encoding="utf-8")
    publish.publish_rows("scores", ["Task", "Return"], {"a †": ["1 ± 2"], "b": [3], "c": [4]})
    publish.publish_rows("scores", ["Task", "Return"], {"a †": None, "b": [5000], "unmeasured": None})
    text = page.read_text(encoding="utf-8")
    rows = [" ".join(line.split()) for line in text.splitlines() if line.startswith("|")]
    assert rows[2:] == ["| a † | 1 ± 2 |", "| b | 5,000 |"]
    assert text.endswith(other_section)


def test_stored_run_is_reused_only_for_the_same_settings_and_version(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "RESULTS_DIRECTORY", tmp_path)
    run = Run("CartPole-v1", Variant("stein_ppo"), 100, 1)
    store.load_or_train(store.get_run_path(run), lambda: {"steps": 100})
    assert store.load_or_train(store.get_run_path(run), pytest.fail) == {"steps": 100}
    for other in (replace(run, steps=200), replace(run, variant=Variant("stein_ppo", {"gamma": 0.9}))):
        assert store.load_curves([run, other]) is None
    monkeypatch.setattr(store, "version", lambda package: "0.0")
    assert store.load_curves([run]) is None
