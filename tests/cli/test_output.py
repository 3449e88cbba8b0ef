"""What the commands print, and what they leave on disk when things go wrong."""

import os
import resource
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mf_scale.storage.files import replacing
from tests import samples

LOG = samples.log()
EMBED = "embed log.npz --features 16 --out batch.mf"


@pytest.mark.filterwarnings("default::mf_scale.DataWarning")
def test_no_escape_character_reaches_the_terminal(run):
    column, labels = "x\x1b[2J", np.array(["\x1b[31mred", "bell\x07", "\x9b2J"])
    steps = {"t": np.arange(90), "a": labels[LOG["actions"]], "r": LOG["rewards"]}
    table = {name: cells.repeat(40) for name, cells in steps.items()}
    table |= {column: LOG["states"][..., 0].ravel(), "kind": labels[np.arange(3600) % 2]}
    pd.DataFrame(table).to_csv("log.csv", index=False)
    fit = f"fit log.csv --step t --state {column},kind --action a --reward r --gamma 0 --out p.mf"
    printed = [run(fit), run("evaluate p.mf log.csv"), run("predict p.mf \x1b[2J.csv", status=2)]
    assert r"\x1b[31mred" in printed[0].out
    assert all("".join(each).replace("\n", "").isprintable() for each in printed)


@pytest.mark.parametrize("out", ["folder", "log.npz", "."])
def test_a_failed_simulation_says_why_and_leaves_nothing(run, out):
    line, limits = f"simulate --n 50 --out {out}", resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        printed = run(line, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"could not write {out}," in printed.err
    assert "File too large" in printed.err
    assert not list(Path().iterdir())
    run(line)


def test_a_terminated_command_removes_its_scratch_file(run, monkeypatch):
    np.savez("log.npz", **LOG)
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        run(EMBED)
    assert list(Path().iterdir()) == [Path("log.npz")]


@pytest.mark.parametrize("line", [EMBED, "simulate --n 5 --out ."])
def test_the_next_command_removes_a_killed_writers_file_but_not_a_live_ones(run, line):
    np.savez("log.npz", **LOG)
    Path(".0123456789abcdef.part").write_text("half")
    with replacing("other") as (live,):
        run(line)
        assert [path.name for path in Path().glob(".*.part")] == [Path(live.name).name]
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize(
    "line",
    [
        "simulate",
        "embed log.npz",
        "fit log.npz --gamma 0",
        "predict policy.mf log.npz",
        "report policy.mf log.npz",
    ],
)
def test_a_read_only_file_is_not_replaced(run, line):
    (kept := Path("kept.npz")).write_text("mine")
    kept.chmod(0o444)
    assert "it is read-only" in run(f"{line} --out {kept}", status=2).err
    assert kept.read_text() == "mine"
