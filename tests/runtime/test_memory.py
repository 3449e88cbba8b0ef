"""The budget decides what is kept, and never the answer."""

import os
import re
import shutil
import sys

import pytest
import torch
from numpy.testing import assert_allclose

import mf_scale as mf
from mf_scale.embedding.agent_sample import AgentSample
from mf_scale.estimators import mffqi
from mf_scale.ridge import plan
from mf_scale.runtime.host import free_host_bytes
from tests import alarms, samples


def least_budget(model, data):
    """What the refusal says that the fit needs."""
    with pytest.raises(mf.InputError, match="raise memory= or") as refusal:
        model.set_params(memory="1kB").fit(data)
    return re.search(r"needs (.*?B)", str(refusal.value))[1]


@pytest.mark.parametrize(
    ("options", "rounds"),
    [
        ({}, True),
        ({"variant": "paper"}, False),
        ({"ridge": 1e-8}, False),
        ({"tol": 1e-4}, False),
    ],
    ids=["usual", "paper", "small ridge", "tight tol"],
)
def test_the_least_budget_gives_the_same_answer(probes, monkeypatch, options, rounds):
    monkeypatch.setattr(plan, "_FLOAT32_FROM", 0)
    data = mf.Transitions(**samples.log(8000))
    model = mf.MFFQI(0.5, centers=300, device="cpu", **samples.FIXED | options)
    expected, ample = model.fit(data).q_values(probes), model.summary()
    model.set_params(memory=least_budget(model, data)).fit(data)
    tight = model.summary()
    assert ample["engine"]["stored_blocks"] == ["float32" if rounds else "float64"] * 2
    assert (tight["engine"]["solver"], tight["engine"]["stored_blocks"]) == ("nystrom", [])
    assert tight["engine"]["centers"] == ample["engine"]["centers"]
    assert_allclose(
        model.q_values(probes), expected, atol=1e-3 * expected.std() if rounds else 1e-6, rtol=0
    )


def test_a_block_is_kept_as_far_as_it_fits(probes):
    batch = mf.embed(mf.Transitions(**samples.log(2000)), features=16, inner=samples.FIXED["inner"])
    model = mf.MFFQI(0.9, solver="direct", **samples.FIXED)
    expected = model.fit(batch).q_values(probes)
    model.set_params(memory="65MB").fit(batch)
    assert 500 < model.summary()["engine"]["stored_rows"] < 1500
    assert_allclose(model.q_values(probes), expected, atol=1e-8)


@pytest.mark.parametrize("solver", ["direct", "nystrom", "cg"])
def test_embeddings_that_do_not_fit_go_to_disk(data, probes, solver):
    model = samples.on_the_log(0.9, solver=solver)
    expected = model.fit(data).q_values(probes)
    assert not model.summary()["data"]["embeddings_on_disk"]
    model.set_params(memory=least_budget(model, data)).fit(data)
    assert model.summary()["data"]["embeddings_on_disk"]
    assert_allclose(model.q_values(probes), expected, atol=1e-5)


@alarms.few_agents
@pytest.mark.parametrize(
    ("memory", "remedy"),
    [
        ("110MB", {"solver": "nystrom", "centers": 256}),
        ("70MB", {"solver": "nystrom", "centers": 256, "rank": 16}),
    ],
)
def test_the_remedy_of_a_refusal_works(memory, remedy):
    data = mf.Transitions(**samples.log(3000, agents=2))
    with pytest.raises(mf.InputError) as refusal:
        mf.MFFQI(0, memory=memory).fit(data)
    assert re.findall(r"(\w+)=", str(refusal.value).split(" or use ")[1]) == list(remedy)
    assert mf.MFFQI(0, memory=memory, **remedy).fit(data).summary()["iteration"]["converged"]


def test_refusals_come_before_any_embedding(data, monkeypatch, tmp_path):
    monkeypatch.delattr(AgentSample, "draw")
    model = mf.MFFQI()
    model.set_params(memory=least_budget(model, data))
    with pytest.raises(mf.InputError, match=r"180 embeddings needs .* out=\.\.\."):
        mf.embed(data, memory="100kB")
    nearly_full = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    with pytest.raises(mf.InputError, match=r"of disk.*TMPDIR"):
        model.fit(data)
    with pytest.raises(mf.InputError, match=r"of disk.*elsewhere"):
        mf.embed(data, out=tmp_path / "batch.mf")


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak resident size")
def test_wide_fits_keep_to_the_budget_that_their_refusal_names():
    script = r"""
import re, numpy as np, mf_scale as mf
def status(name):
    return int(re.search(name + r":\s*(\d+)", open("/proc/self/status").read())[1]) / 1024
def log(columns):
    x = np.random.default_rng(0).standard_normal((40, 20, columns))
    return mf.Transitions(x, np.arange(40) % 2, x[:, :, 0].mean(1), x)
mf.MFFQI(0.5, device="cpu").fit(log(2))
before = status("VmRSS")
for data, features in (log(200), 512), (log(2), 2**17):
    try:
        mf.MFFQI(0.5, features=features, memory="64MiB", device="cpu").fit(data)
    except mf.InputError as refusal:
        least = re.search(r"needs (.*?) MiB", str(refusal))[1]
    mf.MFFQI(0.5, features=features, memory=least + "MiB", device="cpu").fit(data)
    print((status("VmHWM") - before) / float(least))
"""
    tidy = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(2**17)}
    shares = samples.run_python("-c", script, check=True, env=tidy).stdout.split()
    assert [0.4 < float(share) < 1 for share in shares] == [True, True], shares


def test_a_wide_embedding_is_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.delattr(AgentSample, "draw")
    states = samples.gaussians(30, 2, width=1000)
    data = mf.Transitions(states, [0, 1] * 15, range(30), states)
    for call in (
        lambda: mf.embed(data, memory="256MiB"),
        lambda: mf.embed(data, memory="256MiB", out=tmp_path / "batch.mf"),
        lambda: mf.MeanEmbedding(memory="256MiB").fit(states),
        lambda: mf.evaluate(mf.LOGGED, data, gamma=0.5, memory="256MiB"),
    ):
        with pytest.raises(mf.InputError, match=r"needs 4\d\d\.\d MiB"):
            call()


V2, V1 = "sys/fs/cgroup/", "sys/fs/cgroup/memory/"


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 1024_000),
        ({"proc/self/cgroup": "0::/", V2 + "memory.max": "max"}, 1024_000),
        (
            {
                "proc/self/cgroup": "0::/job/step",
                V2 + "job/step/memory.max": "max",
                V2 + "job/memory.max": "9000",
                V2 + "job/memory.current": "5000",
                V2 + "job/memory.stat": "anon 2000\ninactive_file 1000\nactive_file 2000\n",
            },
            7000,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu,cpuacct:/\n4:memory:/docker/unseen\n",
                V1 + "memory.limit_in_bytes": "9000",
                V1 + "memory.usage_in_bytes": "5000",
                V1 + "memory.stat": "inactive_file 7\ntotal_inactive_file 1000\n",
            },
            5000,
        ),
        (
            {
                "proc/self/limits": "Max data size  unlimited  9\nMax address space  9000  10000",
                "proc/self/status": "VmPeak:\t8 kB\nVmSize:\t5 kB\nVmData:\t1 kB",
            },
            9000 - 5 * 1024,
        ),
    ],
    ids=["no cgroup", "no limit", "a scheduler's limit", "a container on version 1", "ulimit -v"],
)
def test_what_is_free(tmp_path, files, free):
    for name, text in (files | {"proc/meminfo": "MemFree: 5 kB\nMemAvailable:  1000 kB\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_host_bytes(tmp_path) == free


@pytest.mark.parametrize("method", ["q_values", "predict", "decide", "explain"])
def test_torchs_failure_to_allocate_becomes_a_memory_error(model, probes, method, monkeypatch):
    monkeypatch.setattr(mffqi, "as_batches", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(MemoryError, match="set memory= below"):
        getattr(model, method)(probes)
