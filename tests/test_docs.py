"""The manual's examples run, and its links lead somewhere."""

import re
from inspect import signature
from operator import attrgetter
from pathlib import Path

import pytest

import mf_scale as mf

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
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_api_page_has_every_public_name_and_only_real_arguments():
    text = (ROOT / "docs" / "api.md").read_text()
    assert set(re.findall(r"`mf\.(\w+)", text)) == set(mf.__all__)
    for path, listed in re.findall(r"`mf\.([\w.]+)\((.*?)\)`", text):
        assert set(re.findall(r"\w+", listed)) <= set(signature(attrgetter(path)(mf)).parameters)
