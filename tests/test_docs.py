"""The manual's examples run, its links lead somewhere, and its reference matches the code."""

import re
from inspect import signature
from itertools import pairwise
from operator import attrgetter
from pathlib import Path

import pytest

import mf_scale as mf

ROOT = Path(__file__).resolve().parent.parent
README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, *sorted(DOCS.rglob("*.md"))]
EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def prose_of(page):
    """The text without code blocks, in which a comment would look like a heading."""
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links_of(page):
    """Each local link's file and anchor."""
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page))
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in found]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=name_of
)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(compile("\n".join(EXAMPLE.findall(page.read_text())), name_of(page), "exec"), names)
    assert "result" in names or not names["model"].summary()["warnings"]
    for model in names.values():
        if isinstance(model, mf.MFFQI):
            assert model.summary()["iteration"]["converged"]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    for target, anchor in links_of(page):
        assert target.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", prose_of(target).lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_readme_links_to_every_page():
    assert set(PAGES) - {target for target, _ in links_of(README)} == {README}


def test_each_page_of_the_guide_leads_to_the_next_in_the_readme():
    order = re.findall(r"(?m)^\| \[.*?\]\(docs/guide/(.*?)\)", README.read_text())
    assert sorted(order) == sorted(page.name for page in (DOCS / "guide").glob("*.md"))
    for name, following in pairwise(order):
        assert re.search(rf"Next: \[.*\]\({following}\)", (DOCS / "guide" / name).read_text())


def test_the_api_page_has_every_public_name_and_only_real_arguments():
    text = (DOCS / "api.md").read_text()
    assert set(re.findall(r"`mf\.(\w+)", text)) == set(mf.__all__)
    for path, listed in re.findall(r"`mf\.([\w.]+)\((.*?)\)`", text):
        assert set(re.findall(r"\w+", listed)) <= set(signature(attrgetter(path)(mf)).parameters)


@pytest.mark.parametrize(("page", "call"), [("options.md", "MFFQI"), ("tables.md", "read_table")])
def test_the_reference_has_a_row_for_every_argument(page, call):
    first_cells = re.findall(r"(?m)^\| (`.*?) \|", (DOCS / "reference" / page).read_text())
    listed = re.findall(r"`(\w+)`", " ".join(first_cells))
    assert set(listed) == set(signature(getattr(mf, call)).parameters)
