"""The package as users get it: built, installed elsewhere, and on machines that lack things."""

import json
import shutil
from pathlib import Path

import pytest

from tests import samples

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder with the package installed from its wheel."""
    folder = tmp_path_factory.mktemp("installed")
    source = folder / "source"
    shutil.copytree(
        ROOT / "mf_scale", source / "mf_scale", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = ("-m", "pip", "--quiet")
    samples.run_python(*pip, "wheel", "--no-deps", "--wheel-dir", folder, source, check=True)
    wheel = next(folder.glob("*.whl"))
    samples.run_python(
        *pip, "install", "--no-deps", "--no-compile", "--target", folder / "site", wheel, check=True
    )
    return folder / "site"


def test_the_demo_runs_from_the_wheel_with_no_compiler_and_nowhere_to_write(installed, tmp_path):
    # A file where a folder should be stops even the superuser.
    (tmp_path / "home").touch()
    (installed / "mf_scale" / "backends" / "sums" / "__pycache__").touch()
    bare = samples.environment(HOME=tmp_path / "home", PATH=tmp_path, PYTHONPATH=installed)
    arguments = ("demo", "herding", "--n", 300, "--agents", 100, "--no-progress", "--json")
    result = samples.run_python(installed / "bin" / "mf-scale", *arguments, env=bare, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["gap_closed"] > 0.8
    assert result.stderr.count("warning:") == result.stderr.count("NUMBA_CACHE_DIR") == 1
