"""The benchmarks still run."""

import re
import runpy
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

import mf_scale as mf
from bench import (
    common,
    contest,
    disk,
    evaluation_logs,
    per_agent,
    scaling,
    solvers,
    tables,
)
from bench import evaluation as benchmark
from bench.engine import limits, real, regression, sets, two_sample
from bench.evaluation_peers import by_importance_sampling, with_extra_trees
from bench.gpu import __main__ as gpu_command
from bench.gpu import measurements
from mf_scale.control import search
from tests import alarms
from tests.evaluation import chain


@alarms.few_agents
@alarms.poor_policy
def test_the_benchmarks_run(tmp_path, monkeypatch):
    for part in (contest, scaling, disk, tables):  # A process for each fit would take minutes.
        monkeypatch.setattr(part, "apart", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(contest, "_ENOUGH_STEPS", 1000)  # Logs so small rank policies by chance.
    monkeypatch.setattr(solvers, "best_times", lambda work, _: common.best_times(work, 1))
    monkeypatch.setattr(mf.envs, "NAMES", mf.envs.NAMES[:1])  # Each is one more row of a table.
    parts = "peers embedding solvers scaling disk generator tables"
    line = f"bench --quick --parts {parts} --peers scikit-learn gpytorch --out {tmp_path}"
    monkeypatch.setattr(sys, "argv", line.split())
    runpy.run_module("bench", run_name="__main__")
    assert (tmp_path / "results.md").read_text().count("\n| --- ") == 12
    assert (tmp_path / "scaling.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.filterwarnings(
    "ignore:Too few agents", "ignore:Barely logged", "ignore:The logging rule"
)
@pytest.mark.parametrize(
    "step", ["embedding", "products", "whole_fit", "streaming", "cg", "regression", "estimators"]
)
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, run python -m bench.gpu")
def test_the_gpu_measurements_run_on_a_cpu(step, capsys):
    pytest.importorskip("triton")
    assert any(step in arguments for arguments, _ in gpu_command.STEPS.values())
    getattr(measurements, step)(torch.device("cpu"))
    names, _, row, *_ = re.findall(r"(?m)^\| .*", capsys.readouterr().out)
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


@alarms.poor_policy
@alarms.no_signal
def test_the_evaluation_benchmark_runs(monkeypatch, capsys):
    def run(work, *cell):
        return [work(*cell, 40, 5, seed) for seed in (1, 2)]

    monkeypatch.setattr(evaluation_logs, "_START_STATES", 16)
    benchmark.coverage([("epidemic", "operator")], run)
    benchmark.means([("epidemic", "covered")], run)
    assert capsys.readouterr().out.count("\n| epidemic, operator |") == 1


@pytest.mark.parametrize("peer", [with_extra_trees, by_importance_sampling])
def test_the_evaluation_peers_find_a_known_value(peer):
    data, always = chain.trajectories(100, 6), np.tile([0.0, 1.0], (600, 1))
    truths = [chain.exact(each)[3] for each in (always[:4], chain.HABIT)]
    assert peer(data, [(always, always), None], chain.GAMMA) == pytest.approx(truths, abs=0.25)


def test_the_engine_benchmarks_run(monkeypatch, capsys):
    x, y, _ = regression.smooth(60, 3, 0)
    monkeypatch.setattr(regression, "real", lambda _: (x, y, x, y))
    monkeypatch.setattr(real, "split", lambda _: (x, y, x, y))
    monkeypatch.setattr(real, "boosted_trees", lambda x, y, new: Ridge().fit(x, y).predict(new))
    real.compare(["made up"])
    regression.preconditioners(60)
    monkeypatch.setattr(limits, "apart", lambda function, *arguments: function(*arguments))
    limits.share_of_peak([3], 10, 5, 10)
    limits.from_disk([60])
    sets.accuracy(["made up"], 1, lambda _: (list(x.reshape(20, 3, 3)), np.arange(20) % 2), 2)
    two_sample.false_alarms(1)
    two_sample.power(1, 10)
    two_sample.speed([20])
    assert capsys.readouterr().out.count("\n| --- ") == 8


def test_the_gpu_command_names_real_test_files():
    named = [
        each for step, _ in gpu_command.STEPS.values() for each in step if each.endswith(".py")
    ]
    assert named
    assert [name for name in named if not (gpu_command.ROOT / name).is_file()] == []


@pytest.mark.filterwarnings("ignore:The logging rule hardly varied", "ignore:Too few agents")
def test_the_control_benchmarks_run(monkeypatch, capsys):
    monkeypatch.setattr(per_agent, "AGENTS", 5)
    monkeypatch.setattr(search, "_EVALUATIONS", 2)
    per_agent.rivals([partial(per_agent.Fishing, 0)], [1])
    assert capsys.readouterr().out.count("\n| ") == 6
