"""The manual's examples run, and the benchmarks still start."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from bench import contest, disk, scaling

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(EXAMPLE.findall(page.read_text())), names)
    assert names["model"].summary()["iteration"]["converged"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_benchmarks_run(tmp_path, monkeypatch):
    for part in (contest, scaling, disk):  # A process for each fit would take minutes.
        monkeypatch.setattr(part, "apart", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(contest, "_ENOUGH_STEPS", 1000)  # Logs so small rank policies by chance.
    line = f"bench --quick --peers scikit-learn gpytorch --out {tmp_path}"
    monkeypatch.setattr(sys, "argv", line.split())
    runpy.run_module("bench", run_name="__main__")
    assert (tmp_path / "results.md").read_text().count("\n| --- ") == 10
    assert (tmp_path / "scaling.png").read_bytes().startswith(b"\x89PNG")
