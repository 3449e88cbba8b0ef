"""The benchmarks still run."""

import re
import runpy
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import mf_scale as mf
from bench import baseline, common, contest, disk, scaling, solvers, tables
from bench import evaluation as benchmark
from bench.gpu import __main__ as gpu_command
from bench.gpu import measurements
from tests import alarms


@alarms.few_agents
@alarms.poor_policy
def test_the_benchmarks_run(tmp_path, monkeypatch):
    for part in (contest, scaling, disk, tables):  # A process for each fit would take minutes.
        monkeypatch.setattr(part, "apart", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(contest, "_ENOUGH_STEPS", 1000)  # Logs so small rank policies by chance.
    monkeypatch.setattr(solvers, "best_times", lambda work, _: common.best_times(work, 1))
    monkeypatch.setattr(mf.envs, "NAMES", mf.envs.NAMES[:1])  # Each is one more row of a table.
    monkeypatch.setattr(baseline, "_SEEDS", [1])
    monkeypatch.setattr(baseline, "_DECISIONS", 2)
    monkeypatch.setattr(baseline, "run", lambda _, task, *given: getattr(baseline, task)(*given))
    parts = "peers embedding solvers scaling disk generator tables"
    line = (
        f"bench --quick --parts {parts} --peers scikit-learn gpytorch --baseline . --out {tmp_path}"
    )
    monkeypatch.setattr(sys, "argv", line.split())
    runpy.run_module("bench", run_name="__main__")
    assert (tmp_path / "results.md").read_text().count("\n| --- ") == 13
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
        "hangs": (["-c", "import time; print('so far'); time.sleep(600)"], 7),
        "dies": (["-c", "import os; os.kill(os.getpid(), 9)"], 60),
        "streaming": gpu_command.STEPS["streaming"],
    }
    wait = subprocess.Popen.wait

    def wait_by_progress(process, timeout=None):
        """Time runs out for the step that hangs once it has spoken, and never for the others."""
        if timeout != 7:
            return wait(process)
        while "so far" not in (tmp_path / "gpu.md").read_text() and process.poll() is None:
            time.sleep(0.01)
        return wait(process, 0)

    monkeypatch.setattr(subprocess.Popen, "wait", wait_by_progress)
    monkeypatch.setattr(gpu_command, "STEPS", steps)
    monkeypatch.setattr(sys, "argv", ["bench.gpu", "--out", str(tmp_path)])
    with pytest.raises(SystemExit, match="failed or ran out of time"):
        gpu_command.main()
    pattern = r"so far.*hangs: out of time.*dies: failed.*GB a second.*streaming: done"
    assert re.search(pattern, (tmp_path / "gpu.md").read_text(), re.DOTALL)


def test_the_evaluation_benchmark_runs(monkeypatch, capsys):
    line = "evaluation --problems epidemic --repetitions 1 --n 20 --agents 5 --sizes 20"
    monkeypatch.setattr(sys, "argv", line.split())
    monkeypatch.setattr(benchmark, "LOGS", {"operator's trajectories": 0.5})
    monkeypatch.setattr(benchmark, "_START_STATES", 16)
    monkeypatch.setattr(benchmark, "best_times", lambda work, _: {k: bool(work[k]()) for k in work})
    monkeypatch.setattr(benchmark, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    benchmark.main()
    assert capsys.readouterr().out.count("\n| --- ") == 3


def test_the_gpu_command_names_real_test_files():
    named = [
        each for step, _ in gpu_command.STEPS.values() for each in step if each.endswith(".py")
    ]
    assert named
    assert [name for name in named if not (gpu_command.ROOT / name).is_file()] == []
