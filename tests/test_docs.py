"""The manual's examples run, its links lead somewhere, and its API page matches the code."""

import re
from pathlib import Path

import pytest

import mf_scale as mf

ROOT = Path(__file__).resolve().parent.parent
README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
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


def test_the_readme_and_the_site_lead_to_every_page():
    assert set(PAGES) - {target for target, _ in links_of(README)} == {README}
    in_menu = re.findall(r"(?m) (\S+\.md)$", (ROOT / "mkdocs.yml").read_text())
    assert set(DOCS.rglob("*.md")) <= {DOCS / name for name in in_menu}


def test_the_api_page_has_every_public_name_and_only_real_members():
    rows = re.findall(r"(?m)^\| `mf\.(\w+)` \|[^|\n]*\|(.*)$", (DOCS / "api.md").read_text())
    assert {name for name, _ in rows} == set(mf.__all__)
    for name, members in rows:
        owner = getattr(mf, name)
        for member in re.findall(r"`(\w+)`", members):
            # What a fit or a constructor sets is not on the class, but is in its docstring.
            assert hasattr(owner, member) or f" {member}:" in owner.__doc__, (name, member)
