"""A job that is killed, stopped or short of disk goes on from its checkpoint."""

import os
import resource
import shutil
import signal
from functools import cache, partial
from itertools import count
from unittest.mock import patch

import numpy as np
import pytest
import torch.distributed as dist

import mf_scale as mf
from mf_scale.cli import main
from mf_scale.embedding import summarise as embedding
from mf_scale.fqi.anderson import Anderson
from mf_scale.parallel import job
from mf_scale.storage import archive
from tests import samples
from tests.parallel.ranks import run
from tests.shards import fit, write_shards

SHARDS = 8
NYSTROM, CG = {"centers": 64}, {"solver": "cg"}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("log"))


@pytest.fixture(scope="module")
def uninterrupted(log):
    return cache(partial(fit, log))


@pytest.fixture(scope="module")
def expected(uninterrupted):
    return uninterrupted(**NYSTROM)[0]


def assert_same(found, expected):
    assert np.abs(found - expected).max() <= 1e-5 * expected.std()


def interrupted(log, folder, stage, how, victim, **options):
    """Every step is saved if the signal is SIGKILL, and otherwise none is due."""
    job._LEAST_SECONDS, job._WORK_PER_SAVE = (0 if how == signal.SIGKILL else 1e6), 0
    owner, name, nth = {
        "embedding": (embedding, "averages", 2),
        "iteration": (Anderson, "next_point", 4),
        "save": (archive, "_write", 3),
    }[stage]
    original, calls = getattr(owner, name), count(1)

    def fatal(*given):
        result = original(*given)
        is_counted = stage != "save" or (
            "anderson" in given[2]["tree"] and hasattr(given[0], "name")
        )
        if is_counted and next(calls) == nth:
            if stage == "save":
                given[0].truncate(given[0].tell() // 2)
            os.kill(os.getpid(), how)
        return result

    if dist.get_rank() == victim:
        setattr(owner, name, fatal)
    return fit(log, folder, **options)


@pytest.mark.parametrize(
    ("stage", "victim", "options", "before", "after", "step"),
    [
        ("embedding", 0, NYSTROM, 1, 2, 0),
        ("embedding", 1, NYSTROM, 2, 3, 0),
        ("iteration", 1, NYSTROM, 2, 1, 3),
        ("iteration", 0, CG, 3, 2, 3),
        ("save", 0, NYSTROM, 2, 3, 1),
    ],
)
def test_killed_and_resumed_on_other_ranks(
    log, uninterrupted, tmp_path, stage, victim, options, before, after, step
):
    outcomes = run(before, interrupted, log, tmp_path, stage, signal.SIGKILL, victim, **options)
    assert outcomes.pop(victim) == -signal.SIGKILL
    assert all(isinstance(error, ConnectionError) for error in outcomes)
    finished = len(list(tmp_path.glob("embedding/populations-*")))
    assert 1 <= finished < SHARDS if stage == "embedding" else finished == SHARDS
    assert bool(list(tmp_path.rglob(".*.part"))) == (stage == "save")

    values, summary = run(after, fit, log, tmp_path, **options)[0]
    expected, whole = uninterrupted(**options)
    assert_same(values, expected)
    assert summary["job"]["shards"] == {"embedded": SHARDS - finished, "resumed": finished}
    assert summary["job"]["resumed_at_step"] == step
    assert summary["iteration"]["steps"] == whole["iteration"]["steps"]
    assert summary["why"] == whole["why"]
    assert not list(tmp_path.rglob(".*.part"))


@pytest.mark.parametrize(
    ("how", "raised"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)
@pytest.mark.parametrize(("stage", "step"), [("embedding", 0), ("iteration", 4)])
def test_a_signal_to_one_rank_saves_and_stops_all(
    log, expected, tmp_path, how, raised, stage, step
):
    leader, victim = run(2, interrupted, log, tmp_path, stage, how, 1, **NYSTROM)
    assert isinstance(victim, raised)
    assert isinstance(leader, raised if step else InterruptedError)
    values, summary = fit(log, tmp_path, **NYSTROM)
    assert_same(values, expected)
    assert summary["job"]["resumed_at_step"] == step
    assert summary["job"]["shards"]["resumed"] >= 1


def test_the_programs_own_handler_is_called_and_put_back(log, tmp_path, monkeypatch):
    heard = []
    before = signal.signal(signal.SIGTERM, own := lambda number, _: heard.append(number))
    monkeypatch.setattr(embedding, "averages", lambda *_: signal.raise_signal(signal.SIGTERM))
    try:
        with pytest.raises(SystemExit, match="143"):
            fit(log, tmp_path)
        assert signal.getsignal(signal.SIGTERM) is own
    finally:
        signal.signal(signal.SIGTERM, before)
    assert heard == [signal.SIGTERM]


def test_ctrl_c_on_the_command_line(log, tmp_path, monkeypatch, capsys):
    command = ["embed", str(log), "--out", str(tmp_path / "b.mf"), "--checkpoint", str(tmp_path)]
    with monkeypatch.context() as patch:
        patch.setattr(embedding, "averages", lambda *_: signal.raise_signal(signal.SIGINT))
        assert main(command) == 130
    assert f"goes on from {tmp_path}" in capsys.readouterr().err
    assert main(command) == 0
    assert len(mf.load(tmp_path / "b.mf")) == 300


@pytest.fixture(scope="module")
def saved_at_every_step(log, tmp_path_factory):
    with patch.multiple(job, _LEAST_SECONDS=0, _WORK_PER_SAVE=0):
        fit(log, folder := tmp_path_factory.mktemp("work"), **NYSTROM)
    return folder


@pytest.fixture
def finished(saved_at_every_step, tmp_path):
    """A checkpoint that holds the state before the last step."""
    return shutil.copytree(saved_at_every_step, tmp_path / "work")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_finished_shards_are_not_embedded_again(log, expected, finished, monkeypatch):
    monkeypatch.setattr(embedding, "averages", None)
    assert_same(fit(log, finished, memory="200MB", **NYSTROM)[0], expected)


def test_an_edit_that_leaves_no_trace_in_the_files_times_is_noticed(tmp_path):
    for name, array in samples.log().items():
        np.save(tmp_path / f"{name}.npy", array)
    data, states = mf.Transitions.from_chunks(tmp_path), np.load(tmp_path / "next_states.npy", "r+")
    mf.embed(data, features=8, checkpoint=tmp_path / "work")
    states[3, 7, 1] += 1
    with pytest.raises(mf.InputError, match="the agents in next_states"):
        mf.embed(data, features=8, checkpoint=tmp_path / "work")


@pytest.mark.parametrize(("features", "name"), [(8, "states"), ("exact", "next_states")])
def test_scales_are_not_kept_for_agents_that_changed_before_their_turn(tmp_path, features, name):
    log = samples.log(20, 10)
    mf.embed(mf.Transitions(**log), features=features, checkpoint=tmp_path)
    for path in tmp_path.glob("embedding/populations-*"):
        path.unlink()
    log[name][3, 7, 1] += 1
    with pytest.raises(mf.InputError, match="the agents that set the scales"):
        mf.embed(mf.Transitions(**log), features=features, checkpoint=tmp_path)


def test_batches_with_the_same_moments_are_told_apart(tmp_path):
    log = samples.log()
    first = mf.embed(mf.Transitions(**log), features=16)
    mf.MFFQI(0, **samples.FIXED | {"inner": "auto"}).fit(first, tmp_path)
    log["next_states"][3, :2, 0] = log["next_states"][3, 1::-1, 0]
    second = mf.embed(mf.Transitions(**log), features=16)
    with pytest.raises(mf.InputError, match="the data's populations"):
        mf.MFFQI(0, **samples.FIXED | {"inner": "auto"}).fit(second, tmp_path)


def test_a_copy_of_the_log_resumes_too(log, finished, tmp_path):
    _, summary = fit(shutil.copytree(log, tmp_path / "copy"), finished, **NYSTROM)
    assert summary["job"]["shards"] == {"embedded": 0, "resumed": SHARDS}


def test_a_fit_goes_on_from_an_embedding(log, expected, tmp_path):
    mf.embed(mf.Transitions.from_chunks(log), features=32, device="cpu", checkpoint=tmp_path)
    values, summary = fit(log, tmp_path, **NYSTROM)
    assert_same(values, expected)
    assert summary["job"]["shards"]["resumed"] == SHARDS


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"gamma": 0.8}, r"gamma \(0.9 against 0.8\)"),
        ({"seed": 1}, r"seed \(0 against 1\)"),
        ({"initial_q": [0, 1, 2]}, "initial_q"),
        ({"rewards": 3}, "the data's actions, rewards"),
        ({"states": (0, 0, 0)}, "the data's populations"),
        ({"states": (3, 7, 1)}, r"its data \(the agents in states of .*part2.npz\)"),
    ],
)
def test_another_jobs_checkpoint_is_refused_and_left_alone(log, finished, tmp_path, change, reason):
    other, before = shutil.copytree(log, tmp_path / "other"), contents(finished)
    arrays, options = dict(np.load(other / "part2.npz")), NYSTROM | change
    for name in arrays.keys() & change:
        arrays[name][options.pop(name)] += 0.5
    np.savez(other / "part2.npz", **arrays)
    with pytest.raises(mf.InputError, match=f"is from a job that differs in {reason}"):
        fit(other, finished, **options)
    assert contents(finished) == before


@pytest.mark.parametrize(
    "name", ["embedding/populations-0-150", "embedding/maps", "fit/setting", "fit/iteration"]
)
@pytest.mark.parametrize("is_cut", [False, True])
def test_a_damaged_file_is_noticed_and_redone(log, expected, finished, name, is_cut):
    path = finished / f"{name}.mf"
    whole = path.read_bytes()
    path.write_bytes(whole[:-9] if is_cut else whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:])
    with pytest.warns(mf.FallbackWarning, match=f"{name}.mf is damaged"):
        values, summary = fit(log, finished, **NYSTROM)
    assert_same(values, expected)
    assert summary["job"]["shards"]["embedded"] == ("populations" in name)


def test_the_iteration_is_not_resumed_on_other_agents(log, finished, tmp_path):
    other = shutil.copytree(log, tmp_path / "other")
    arrays = dict(np.load(other / "part2.npz"))
    arrays["states"][3, 7, 1] += 1
    np.savez(other / "part2.npz", **arrays)
    shutil.rmtree(finished / "embedding")
    with pytest.raises(mf.InputError, match=r"differs in the data's agents.*delete .*fit"):
        fit(other, finished, **NYSTROM)


def short_of_disk(log, folder):
    job._LEAST_SECONDS = 0
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    return fit(log, folder, **NYSTROM)


def test_a_full_disk_is_told_and_leaves_earlier_files_whole(log, expected, finished):
    before = contents(finished)
    for error in run(2, short_of_disk, log, finished):
        assert isinstance(error, OSError)
        assert f"could not write {finished}/fit/iteration.mf, which is unchanged" in str(error)
    assert contents(finished) == before
    assert_same(fit(log, finished, **NYSTROM)[0], expected)


@pytest.mark.parametrize("given", [__file__, f"{__file__}/below", 3, ""])
def test_a_checkpoint_must_be_a_folder(data, given):
    with pytest.raises(mf.InputError, match="checkpoint"):
        mf.MFFQI().fit(data, checkpoint=given)
