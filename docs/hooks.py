"""Gives the site the README, the changelog, and a page of docstrings for each table of api.md."""

import json
import re
from functools import cache
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
ROW = re.compile(r"(?m)^\| `([\w.]+)` \|[^|\n]*\|(.*)$")
NEVER_CONSTRUCTED = ("mf.Controller", "mf.Embedded", "mf.Rule", "mf.LOGGED")


class Doctests(griffe.Extension):
    """griffe reads a section as doctests only if its title is plural."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")


def on_files(files, config):
    pages = {
        "index.md": "---\nhide: [navigation]\n---\n" + _from_root("README.md"),
        "changelog.md": _from_root("CHANGELOG.md"),
    }
    for section in (ROOT / "docs/api.md").read_text().split("\n## ")[1:]:
        title = section.splitlines()[0]
        entries = [_entry(name, members) for name, members in ROW.findall(section)]
        pages[f"api/{title.lower().replace(' ', '-')}.md"] = "\n\n".join([f"# {title}", *entries])
    for path, content in pages.items():
        files.append(File.generated(config, path, content=content))
    return files


def on_page_markdown(markdown, page, **_):
    """Link each name in api.md to its docstring."""
    if page.file.src_uri != "api.md":
        return markdown
    return re.sub(r"(?m)^\| `([\w.]+)`", lambda row: f"| [`{row[1]}`][{_path(row[1])}]", markdown)


def _from_root(name):
    text = (ROOT / name).read_text()
    return text.replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md")


def _entry(name, listed):
    found = _package().modules_collection[_path(name)].all_members
    # The other members are described under "Attributes", or by scikit-learn.
    members = [
        each for each in re.findall(r"`(\w+)`", listed) if each in found and found[each].docstring
    ]
    options = {"heading": name, "toc_label": name, "members": members}
    options["merge_init_into_class"] = name.startswith("mf.") and name not in NEVER_CONSTRUCTED
    return f"::: {_path(name)}\n    options: {json.dumps(options)}"


def _path(name):
    """Where mkdocstrings finds a public name, or the class of a result."""
    if name == "mf.LOGGED":  # `help` shows its class's docstring, too.
        return "mf_scale.evaluation.policies._Marker"
    if name.startswith("mf."):
        return name.replace("mf.", "mf_scale.", 1)
    sources = ROOT.glob("mf_scale/**/*.py")
    (home,) = (each for each in sources if re.search(rf"(?m)^class {name}\b", each.read_text()))
    return ".".join([*home.relative_to(ROOT).with_suffix("").parts, name])


@cache
def _package():
    return griffe.load("mf_scale", search_paths=[ROOT])
