"""The manual's examples run, and the benchmarks still start."""

import re
import runpy
import sys
from inspect import signature
from operator import attrgetter
from pathlib import Path

import pytest
import torch

import mf_scale as mf
from bench import contest, disk, scaling, tables
from bench.gpu import __main__ as gpu_command
from bench.gpu import measurements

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


def test_the_benchmarks_run(tmp_path, monkeypatch):
    for part in (contest, scaling, disk, tables):  # A process for each fit would take minutes.
        monkeypatch.setattr(part, "apart", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(contest, "_ENOUGH_STEPS", 1000)  # Logs so small rank policies by chance.
    parts = "peers embedding solvers scaling disk tables"
    line = f"bench --quick --parts {parts} --peers scikit-learn gpytorch --out {tmp_path}"
    monkeypatch.setattr(sys, "argv", line.split())
    runpy.run_module("bench", run_name="__main__")
    assert (tmp_path / "results.md").read_text().count("\n| --- ") == 11
    assert (tmp_path / "scaling.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("step", ["embedding", "products", "whole_fit", "streaming", "cg"])
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, run python -m bench.gpu")
def test_the_gpu_measurements_run_on_a_cpu(step, capsys):
    pytest.importorskip("triton")
    assert any(step in arguments for arguments, _ in gpu_command.STEPS.values())
    getattr(measurements, step)(torch.device("cpu"))
    names, _, row = re.findall(r"(?m)^\| .*", capsys.readouterr().out)
    assert names.count("|") == row.count("|")


def test_the_gpu_command_outlives_its_steps(tmp_path, monkeypatch):
    steps = {
        "hangs": (["-c", "import time; print('so far'); time.sleep(600)"], 2),
        "dies": (["-c", "import os; os.kill(os.getpid(), 9)"], 60),
        "streaming": gpu_command.STEPS["streaming"],
    }
    monkeypatch.setattr(gpu_command, "STEPS", steps)
    monkeypatch.setattr(sys, "argv", ["bench.gpu", "--out", str(tmp_path)])
    with pytest.raises(SystemExit, match="failed or ran out of time"):
        gpu_command.main()
    pattern = r"so far.*hangs: out of time.*dies: failed.*GB a second.*streaming: done"
    assert re.search(pattern, (tmp_path / "gpu.md").read_text(), re.DOTALL)
