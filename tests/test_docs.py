"""The manual's examples run, its links lead somewhere, and every public name is documented."""

import doctest
import inspect
import re
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest

import mf_scale as mf
from mf_scale.envs.simulator import Simulator
from mf_scale.evaluation.results import Evaluation
from mf_scale.policy.explanation import Explanation
from mf_scale.policy.greedy import Decisions
from mf_scale.report.agents.assessment import AgentAssessment
from mf_scale.report.assessment import Assessment
from mf_scale.two_sample.permutation import MMDTest

ROOT = Path(__file__).resolve().parent.parent
README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)
RESULTS = {
    kind.__name__: kind
    for kind in (
        AgentAssessment,
        Assessment,
        Decisions,
        Evaluation,
        Explanation,
        MMDTest,
        Simulator,
    )
}
PLOTS = [f"mf.plots.{name}" for name in mf.plots.__all__]
WITH_EXAMPLES = [f"mf.{name}" for name in mf.__all__] + PLOTS
SHARE_A_REPORT = ["mf.assess", "mf.Rule", "mf.plots", *PLOTS]  # The first makes it.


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


def public(name):
    return eval(name, {"mf": mf, **RESULTS})


def api_rows():
    """Each name on the API page, and its members."""
    rows = re.findall(r"(?m)^\| `([\w.]+)` \|[^|\n]*\|(.*)$", (DOCS / "api.md").read_text())
    return {name: re.findall(r"`(\w+)`", members) for name, members in rows}


def examples_of(name):
    return doctest.DocTestParser().get_doctest(public(name).__doc__ or "", {}, name, name, 0)


def test_the_api_page_has_every_public_name():
    assert set(api_rows()) == {f"mf.{name}" for name in mf.__all__} | set(RESULTS)
    assert set(api_rows()["mf.plots"]) == set(mf.plots.__all__)


def faults_of(name, found):
    # A dataclass without a docstring is given its signature.
    if not found.__doc__ or found.__doc__.startswith(f"{getattr(found, '__name__', name)}("):
        yield f"{name} has no docstring"
    elif callable(found) and not inspect.isclass(found):
        returns = inspect.signature(found).return_annotation is not None
        if returns and "Returns:" not in found.__doc__:
            yield f"{name} does not say what it returns"


def test_every_public_name_is_documented():
    faults = [f"{name} has no example" for name in WITH_EXAMPLES if not examples_of(name).examples]
    for name, members in api_rows().items():
        owner = public(name)
        faults += faults_of(name, owner)
        for member in members:
            found = getattr(owner, member, None)
            if getattr(found, "__module__", "").startswith("sklearn"):
                continue
            is_property = isinstance(found, property | cached_property)
            if callable(found) or (is_property and found.__doc__):
                faults += faults_of(f"{name}.{member}", found)
            elif f" {member}:" not in owner.__doc__:
                faults.append(f"{name}.{member} is not in the docstring of {name}")
    assert not faults


@pytest.mark.parametrize(
    "names",
    [SHARE_A_REPORT, *([name] for name in WITH_EXAMPLES if name not in SHARE_A_REPORT)],
    ids=lambda names: names[0],
)
def test_docstring_examples(names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner, given = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS), {}
    for name in names:
        examples = examples_of(name)
        examples.globs = {"mf": mf, "np": np, **given}
        runner.run(examples, clear_globs=False)
        given = {key: value for key, value in examples.globs.items() if key == "report"}
    assert runner.tries
    assert not runner.failures
