"""The runner of the random problems, and its cache."""

import math
import re
import sys

import pytest

import mf_scale as mf
from bench import cache, memory
from bench.random_problems import PLAIN, Problem
from bench.trial import Trial

SMALL = PLAIN | {"agents": 50, "columns": 3, "shape": (20, 20), "operator": "random"}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "FOLDER", tmp_path / "cache")


def test_a_result_is_kept_until_its_key_or_source_changes(tmp_path):
    source, counter = tmp_path / "source.py", iter(range(9))
    source.write_text("old")
    found = [cache.cached(key, [source], counter.__next__) for key in "aab"]
    source.write_text("new")
    assert [*found, cache.cached("a", [source], counter.__next__)] == [0, 0, 1, 2]


def test_the_command_shows_that_a_fit_beats_a_random_operator(monkeypatch, capsys):
    monkeypatch.setattr(Problem, "memoryless_loss", Problem.tracking_loss)  # The search is slow.
    traits = [f"{name}={value}" for name, value in SMALL.items()]
    line = ["memory", "--tables", "problems", "--skip", "3", "--count", "1", "--traits", *traits]
    monkeypatch.setattr(sys, "argv", line)
    memory.main()
    printed = capsys.readouterr().out
    cells = re.search(r"\| 3 \| plain; N = 50.*", printed)[0].split("|")
    loss, operator, true_model = map(float, cells[3:6])
    assert true_model < 0.1
    assert loss < 0.5
    assert operator == pytest.approx(1, abs=0.15)
    assert "by over 0.05 | 0 of 1, 0 silent" in printed


def test_a_fit_that_raises_counts_as_silently_worse(monkeypatch, capsys):
    monkeypatch.setattr(mf.MFFQI, "fit", lambda *_: 1 / 0)
    trial = Trial(Problem(3, **SMALL))
    assert (trial.loss, trial.is_worse, trial.warnings) == (math.inf, True, [])
    assert "ZeroDivisionError" in capsys.readouterr().err
