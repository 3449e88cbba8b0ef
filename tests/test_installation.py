"""The package as users get it: built, installed elsewhere, and on machines that lack things."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import mf_scale as mf
from mf_scale.backends.products import choose as products
from mf_scale.backends.setup import keops_setup
from mf_scale.errors import report_fallback
from tests import samples

ROOT = Path(__file__).parent.parent

FIT_TWICE = """
import sys, warnings, mf_scale as mf
warnings.simplefilter("always")
data = mf.envs.make("herding").sample(60, 20)
for _ in range(2):
    model = mf.MFFQI(0.5, rank=3, solver="cg", backend=sys.argv[1]).fit(data)
print(model.summary()["engine"]["backend"])
"""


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


def environment(**changes):
    dropped = ("CXX", "KEOPS_CACHE_FOLDER", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME")
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    return kept | {name: str(value) for name, value in changes.items()}


def test_the_demo_runs_from_the_wheel_with_no_compiler_and_nowhere_to_write(installed, tmp_path):
    # A file where a folder should be stops even the superuser.
    (tmp_path / "home").touch()
    (installed / "mf_scale" / "backends" / "__pycache__").touch()
    bare = environment(HOME=tmp_path / "home", PATH=tmp_path, PYTHONPATH=installed)
    arguments = ("demo", "--n", 300, "--agents", 100, "--no-progress", "--json")
    result = samples.run_python(installed / "bin" / "mf-scale", *arguments, env=bare, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["gap_closed"] > 0.8
    assert result.stderr.count("warning:") == result.stderr.count("NUMBA_CACHE_DIR") == 1


def test_keops_with_no_writable_home_says_once_where_it_compiles(tmp_path):
    (tmp_path / "home").touch()
    result = samples.run_python("-c", FIT_TWICE, "keops", env=environment(HOME=tmp_path / "home"))
    assert result.stdout == "keops\n", result.stderr
    assert result.stderr.count("FallbackWarning") == result.stderr.count("KEOPS_CACHE_FOLDER") == 1
    assert "Traceback" not in result.stderr


def test_keops_by_name_with_a_broken_compiler_raises(tmp_path):
    broken = environment(CXX=shutil.which("false"), KEOPS_CACHE_FOLDER=tmp_path)
    result = samples.run_python("-c", FIT_TWICE, "keops", env=broken)
    assert "InputError: backend='keops' cannot run: it could not compile" in result.stderr


def test_auto_without_a_compiler_falls_back_once(monkeypatch, tmp_path, data):
    for cached in (keops_setup.lazy_tensor, products.product_fault, report_fallback):
        cached.cache_clear()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(products, "_ranking", lambda _: ["keops", "torch"])  # As on a GPU.
    with pytest.raises(mf.InputError, match=r"no C\+\+ compiler.*backend='torch'"):
        mf.MFFQI(0.5, backend="keops").fit(data)
    with pytest.warns(mf.FallbackWarning, match="fell back to torch") as caught:
        chosen = [
            products.choose_backend(
                "auto", products.Shape("rbf", 8, 1, torch.float32, torch.device("cpu"))
            )
            for _ in range(2)
        ]
    assert chosen == ["torch", "torch"]
    assert len(caught) == 1
    products.product_fault.cache_clear()
