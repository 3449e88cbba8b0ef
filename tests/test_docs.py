"""The manual's examples run, and the benchmarks still start."""

import re
import runpy
import sys
from pathlib import Path

import pytest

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


@pytest.mark.parametrize(
    ("line", "table_lines"),
    [("bench.embedding --agents 4000 --rounds 1", 6), ("bench.solvers --rows 200 --widths 4", 6)],
)
def test_benchmarks(line, table_lines, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", line.split())
    runpy.run_module(sys.argv[0], run_name="__main__")
    assert capsys.readouterr().out.count("|\n") == table_lines
