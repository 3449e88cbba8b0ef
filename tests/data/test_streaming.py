"""A log gives the same answer however it is cut up, and is never whole in memory."""

import os
import sys
import weakref
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mf_scale as mf
from mf_scale.runtime import mapped
from tests import samples

LOG = samples.log()
from_chunks = mf.Transitions.from_chunks


def cut(arrays, *places):
    return [
        {name: array[a:b] for name, array in arrays.items()}
        for a, b in pairwise((0, *places, None))
    ]


def on_disk(path, array, mode="r"):
    np.save(path, array)
    return np.load(path, mmap_mode=mode)


@pytest.mark.parametrize(
    ("form", "places"),
    [
        (dict, ()),
        (dict, range(1, 90)),
        (lambda chunk: mf.Transitions(**chunk), (1, 2, 50)),
        (lambda chunk: tuple(chunk.values()), (1, 2, 50)),
    ],
    ids=["whole", "rows", "transitions", "tuples"],
)
def test_chunks_change_nothing(model, probes, form, places):
    data = from_chunks(lambda: map(form, cut(LOG, *places)))
    assert_array_equal(data.actions, LOG["actions"])
    assert_allclose(
        samples.on_the_log(0.9).fit(data).q_values(probes), model.q_values(probes), atol=1e-6
    )


def test_chunks_with_ragged_weighted_masked_populations_that_each_lack_actions(probes):
    rng, visited = np.random.default_rng(0), samples.ragged(90)
    actions = np.sort(np.array(["b", "ccc", "a"])[LOG["actions"]])[::-1]
    allowed = (rng.random((90, 3)) < 0.7) | (actions[:, None] == ["a", "b", "ccc"])
    weights, hour = [1 + p[:, 0] ** 2 for p in visited], rng.random(90)
    arrays = {
        "populations": mf.Populations(visited, weights=weights, context=hour, allowed=allowed),
        "actions": actions,
        "rewards": LOG["rewards"],
        "episodes": 9 - np.arange(90) // 10,
    }
    whole, chunked = (
        mf.Transitions.from_trajectories(**arrays),
        from_chunks(lambda: cut(arrays, 10, 60)),
    )
    assert_array_equal(chunked._steps.episode, whole._steps.episode)
    found = [
        samples.on_the_log(0.5).fit(data).q_values(probes, hour[:15]) for data in (whole, chunked)
    ]
    assert_allclose(*found, atol=1e-6)
    with pytest.warns(UserWarning, match="such as 8, appear in several chunks"):
        assert len(from_chunks(lambda: cut(arrays, 15))) == len(whole) - 1


@pytest.mark.parametrize("kind", ["npz", "folders"])
def test_a_folder_of_shards_is_read_in_the_order_of_its_numbers(tmp_path, model, probes, kind):
    (tmp_path / "README.txt").write_text("Not a shard.")
    for number, chunk in enumerate(cut(LOG, *range(8, 90, 8))):
        if kind == "npz":
            np.savez(tmp_path / f"part{number}.npz", **chunk)
            continue
        (tmp_path / f"part{number}").mkdir()
        for name, array in chunk.items():
            np.save(tmp_path / f"part{number}" / name, array)
    found = samples.on_the_log(0.9).fit(from_chunks(tmp_path)).q_values(probes)
    assert_allclose(found, model.q_values(probes), atol=1e-6)


def test_no_shard_is_lost_in_silence(tmp_path):
    (tmp_path / "day2").mkdir()
    for name, chunk in zip(["day1", "day2/a", "day2/b", "day3"], cut(LOG, 30, 30, 60), strict=True):
        np.savez(tmp_path / name, **chunk)
    with pytest.warns(UserWarning, match=r"no transition and are skipped, such as .*a\.npz"):
        assert_array_equal(from_chunks(tmp_path).rewards, LOG["rewards"])
    for name, array in cut(LOG, 5)[0].items():
        np.save(tmp_path / name, array)
    with pytest.warns(UserWarning, match="other shards in it are ignored"):
        assert len(from_chunks(tmp_path)) == 5
    (tmp_path / "day4").symlink_to(tmp_path / "unmounted")
    with pytest.raises(mf.InputError, match="day4 is a link to nothing"):
        from_chunks(tmp_path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_the_large_arrays_of_an_npz_file_are_mapped(tmp_path, save):
    large = np.pad(LOG["states"], [(0, 0), (0, 50_000), (0, 0)]).astype(np.float64)
    save(path := tmp_path / "log.npz", **LOG | {"states": large})
    states = from_chunks(path).states.values
    assert mapped.is_mapped(states)
    assert np.array_equal(states, large.reshape(-1, 2))
    damaged = bytearray(path.read_bytes())
    damaged[5000] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(mf.InputError, match="damaged"):
        from_chunks(path)


def test_chunks_are_let_go_as_they_are_read():
    alive, most, passes = weakref.WeakValueDictionary(), [], []

    def chunks():
        passes.append(None)
        for number, chunk in enumerate(cut(LOG, *range(5, 90, 5))):
            most.append(len(alive))
            alive[number] = states = chunk["states"].copy()
            yield chunk | {"states": states}

    mf.embed(from_chunks(chunks))
    assert max(most) <= 2
    assert len(passes) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"states": LOG["states"][:9] * np.nan}, "in chunk 1, states: population 0, agent 0"),
        ({"rewards": [0]}, "in chunk 1, rewards has shape"),
        ({"actions": ["up"] * 9}, "actions of chunk 0 and chunk 1 differ in type"),
        ({"episodes": [0] * 9}, "chunk 0 has no episodes"),
        (dict.fromkeys(["states", "next_states"], np.ones((9, 2, 3))), "states of chunk 1 has 3"),
    ],
)
def test_a_bad_chunk_is_named(change, message):
    first = cut(LOG, 9)[0]
    with pytest.raises(mf.InputError, match=message):
        from_chunks(lambda: [first, first | change])


def test_what_cannot_be_read_again_is_refused():
    with pytest.raises(mf.InputError, match="give a function"):
        from_chunks(iter([LOG]))
    with pytest.raises(mf.InputError, match="no chunks"):
        from_chunks(list)
    with pytest.raises(mf.InputError, match="chunk 0 is a ndarray"):
        from_chunks(lambda: [LOG["states"]])
    with pytest.raises(mf.InputError, match="make it yield"):
        from_chunks(lambda: None)
    with pytest.raises(mf.InputError, match="never whole"):
        _ = from_chunks(lambda: [LOG]).states
    spent, rng, growing = iter([LOG]), np.random.default_rng(0), []

    def longer():
        growing.append(LOG)
        return growing

    for make in (lambda: spent, lambda: [LOG | {"states": rng.random((90, 2, 2))}], longer):
        with pytest.raises(mf.InputError, match="not what it was on the first pass"):
            mf.embed(from_chunks(make))


@pytest.mark.parametrize("memory", ["auto", "2kB"])
def test_every_kind_of_map_gives_the_features_of_an_array(tmp_path, memory, monkeypatch):
    monkeypatch.setattr(mapped, "_WINDOW", 300)
    dense, weights = samples.gaussians(12, 9), np.arange(108.0).reshape(12, 9)

    def embedded(given):
        return mf.MeanEmbedding(4).fit(given).set_params(memory=memory).transform(given)

    for given in (
        on_disk(tmp_path / "pairs.npy", np.stack([dense + 1, dense], axis=1))[:, 1],
        on_disk(tmp_path / "reversed.npy", dense[::-1])[::-1],
        on_disk(tmp_path / "by_agent.npy", dense.swapaxes(0, 1).copy()).swapaxes(0, 1),
        on_disk(tmp_path / "fortran.npy", np.asfortranarray(dense)),
        [on_disk(tmp_path / f"{row}.npy", agents) for row, agents in enumerate(dense)],
    ):
        assert_allclose(embedded(given), embedded(dense), atol=1e-6)
        assert_array_equal(mf.Populations(given)[[7, 2]].values, dense[[7, 2]].reshape(-1, 2))
    weighted = [
        mf.Populations(dense, weights=w) for w in (weights, on_disk(tmp_path / "w.npy", weights))
    ]
    assert_array_equal(*map(embedded, weighted))


def test_a_bad_value_in_a_strided_map_is_named(tmp_path):
    pairs = np.stack([LOG["states"], LOG["next_states"]], axis=1)
    pairs[40, 1, 3, 1] = np.inf
    pairs = on_disk(tmp_path / "pairs.npy", pairs)
    data = mf.Transitions(pairs[:, 0], LOG["actions"], LOG["rewards"], pairs[:, 1])
    with pytest.raises(mf.InputError, match="next_states: population 40, agent 3, column 1 is inf"):
        mf.embed(data)


@pytest.mark.parametrize("mode", ["c", "r+"])
def test_unsaved_changes_to_a_map_are_kept(tmp_path, mode):
    states = on_disk(tmp_path / "states.npy", 0 * LOG["states"], mode)
    states[:] = LOG["states"]
    mf.MeanEmbedding(4).fit_transform(states)
    assert_array_equal(states, LOG["states"])


def test_a_gather_across_windows(tmp_path):
    table = np.arange(3e6).reshape(-1, 3)
    rows = np.random.default_rng(0).integers(len(table), size=200)
    assert len(table) > 2 * mapped.rows_per_window(table)
    assert_array_equal(mapped.gather(on_disk(tmp_path / "table.npy", table), rows), table[rows])


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak resident size")
def test_neither_agents_nor_embeddings_pile_up_in_memory(tmp_path):
    """320 MB of agents become 400 MB of embeddings, under a budget of 200 MB."""
    script = """
import re, sys, numpy as np, mf_scale as mf
def peak_after(n, agents):
    path, rng = f"{sys.argv[1]}/{n}", np.random.default_rng(0)
    with open(path, "wb") as file:
        for _ in range(n // 100):
            rng.random((100, 2, agents, 1), dtype=np.float32).tofile(file)
    pairs = np.memmap(path, np.float32, "r", shape=(n, 2, agents, 1))
    data = mf.Transitions(pairs[:, 0], np.arange(n) % 2, rng.random(n), pairs[:, 1])
    mf.embed(data, features=512, memory="200MB", out=path + ".mf")
    mf.MFFQI(0.5, backup="log", rank=4, centers=64, memory="200MB").fit(mf.load(path + ".mf"))
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
before = peak_after(100, 400)
print(peak_after(100_000, 400) - before)
"""
    # Otherwise glibc keeps a varying amount of what has been freed.
    tidy = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(2**20)}
    assert int(samples.run_python("-c", script, tmp_path, check=True, env=tidy).stdout) < 200e6


def test_a_chunk_that_was_empty_and_has_gained_rows_is_refused():
    log, sizes = samples.log(), [0]

    def chunks():
        yield log
        yield {name: column[: sizes[0]] for name, column in log.items()}

    with pytest.warns(UserWarning, match="hold no transition"):
        data = mf.Transitions.from_chunks(chunks)
    sizes[0] = 5
    with pytest.raises(mf.InputError, match="chunk 1 is not what it was"):
        mf.embed(data, features=4)
    with pytest.raises(mf.InputError, match="chunk 1 is not what it was"):
        list(data._store.select(set()))  # As a rank does whose chunks are elsewhere.
