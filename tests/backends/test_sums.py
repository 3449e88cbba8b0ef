"""Sums over agents, which every backend gives as float64 NumPy would."""

import threading
from itertools import pairwise

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from mf_scale.backends.sums import features_numba, runs
from mf_scale.backends.sums.choose import load_sums
from mf_scale.backends.sums.features_grid import Grid
from tests import oracle
from tests.backends.availability import require


@pytest.fixture(params=["numba", "triton", "torch"])
def backend(request, device):
    require(request.param, device)
    return request.param


@pytest.fixture
def sizes_to_try(backend, device, monkeypatch):
    """Around each backend's block sizes. Triton's interpreter is so slow that its runs are cut."""
    if backend == "triton" and device.type == "cpu":
        monkeypatch.setattr(runs, "RUN", 40)
        return [1, 2, 3, 31, 32, 33, 40, 81]
    return [1, 2, 3, 127, 128, 129, 2**14, 40_001]


def on_arrays(sums, device):
    def run(values, offsets, *others):
        values, *others = (
            None if array is None else torch.from_numpy(array).to(device)
            for array in (values, *others)
        )
        return sums(values, offsets, *others).numpy(force=True)

    return run


@pytest.fixture
def feature_sums(backend, device):
    return on_arrays(load_sums(backend).features, device)


@pytest.mark.parametrize(
    ("width", "count", "dtype", "is_weighted"),
    [
        (1, 300, np.float32, False),
        (2, 100, np.float64, True),
        (3, 64, np.float32, True),
        (5, 7, np.float64, False),
        (8, 65, np.float32, False),
        (11, 1, np.float32, True),
    ],
)
def test_feature_sums_on_ragged_populations(
    feature_sums, sizes_to_try, width, count, dtype, is_weighted
):
    rng = np.random.default_rng(width)
    sizes = rng.permutation(sizes_to_try)
    offsets = np.concatenate([[0], sizes.cumsum()])
    # Cauchy tails send some agents down the float64 route.
    values = rng.standard_cauchy((offsets[-1], width)).astype(dtype)
    weights = rng.random(offsets[-1]) * rng.integers(2, size=offsets[-1]) if is_weighted else None
    centre, frequencies = rng.normal(size=width), 0.2 * rng.normal(size=(width, count))
    expected = [
        oracle.feature_sums(
            values[a:b], centre, frequencies, None if weights is None else weights[a:b]
        )
        for a, b in pairwise(offsets)
    ]
    found = feature_sums(values, offsets, weights, centre, frequencies)
    assert_allclose(found / sizes[:, None], expected / sizes[:, None], atol=2e-5, rtol=0)


@pytest.mark.parametrize("unit", [1e-60, 1.0, 1e60])
def test_feature_sums_of_single_agents_at_any_distance_and_unit(feature_sums, unit):
    values = np.geomspace(1e-3, 1e7, 100)[:, None] * unit
    centre, frequencies = np.zeros(1), np.array([[0.013, -0.37, 1.0]]) / unit
    expected = [oracle.feature_sums(agent[None], centre, frequencies) for agent in values]
    found = feature_sums(values, np.arange(101), None, centre, frequencies)
    assert_allclose(found, expected, atol=1e-5, rtol=0)


def test_float32_agents_far_from_zero_are_centred_before_they_round(feature_sums):
    values = (1e6 + np.random.default_rng(0).normal(size=(40, 3))).astype(np.float32)
    centre, frequencies = np.full(3, 1e6 + 0.03), np.random.default_rng(1).normal(size=(3, 9))
    found = feature_sums(values, np.array([0, 40]), None, centre, frequencies)
    assert_allclose(found[0], oracle.feature_sums(values, centre, frequencies), atol=1e-4, rtol=0)


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_bad_value_spoils_its_own_population_only(feature_sums, poison):
    values = np.ones((7, 2))
    values[3, 1] = poison
    found = feature_sums(values, np.array([0, 2, 6, 7]), None, np.zeros(2), np.full((2, 4), 0.1))
    assert np.isnan(found).all(axis=1).tolist() == [False, True, False]
    assert np.isfinite(found[[0, 2]]).all()


@pytest.mark.parametrize("seed", range(4))
def test_moment_sums_on_ragged_populations(backend, device, seed, monkeypatch):
    rng, longest = np.random.default_rng(seed), [2**14, 40_001]
    if backend == "triton" and device.type == "cpu":  # Its interpreter is slow.
        monkeypatch.setattr(runs, "RUN", 1024)
        longest = [1024, 2501]
    width, sizes = [1, 5, 11, 33][seed], rng.permutation([1, 2, 255, 257, *longest])
    offsets = np.concatenate([[0], sizes.cumsum()])
    values = 1e3 + rng.standard_cauchy((offsets[-1], width))
    values[-1, 0], values[0, 0] = -1e30, [np.nan, np.inf][seed % 2]
    values = values.astype([np.float32, np.float64][seed % 2])
    weights = rng.random(offsets[-1]) if seed < 2 else None
    centre, scales = 1e3 + rng.normal(size=width), rng.uniform(0.1, 3, width)
    found = on_arrays(load_sums(backend).moments, device)(values, offsets, weights, centre, scales)
    assert np.isnan(found[0, 0])
    for row, (a, b) in list(enumerate(pairwise(offsets)))[1:]:
        u = oracle.squash((values[a:b] - centre) / scales)
        expected = (np.ones(b - a) if weights is None else weights[a:b]) @ np.c_[u, u**2]
        assert_allclose(found[row], expected, atol=3e-6 * (b - a), rtol=0)


def test_one_population_is_shared_among_threads(monkeypatch, set_threads):
    compiled, both_working = features_numba._sum_populations, threading.Barrier(2, timeout=60)
    workers = set()

    def meet_then_sum(*arguments):
        if threading.get_ident() not in workers:
            workers.add(threading.get_ident())
            both_working.wait()
        compiled(*arguments)

    monkeypatch.setattr(features_numba, "_sum_populations", meet_then_sum)
    set_threads(2)
    zeros = torch.zeros(10**5, 1, dtype=torch.float64)
    sums = features_numba.feature_sums(zeros, np.array([0, 10**5]), None, zeros[0], zeros[:1] + 1)
    assert len(workers) == 2
    assert sums.tolist() == [[10**5, 0]]


def test_runs_cover_every_agent_once(monkeypatch):
    monkeypatch.setattr(runs, "_MOST_PARTIAL_SUMS", 3)
    offsets = np.cumsum([2**33, 1, runs.RUN, 7 * runs.RUN + 1, 5, 2 * runs.RUN])

    def write(ends, out):
        assert 0 < ends.diff().min() <= ends.diff().max() <= runs.RUN
        out[:, 0] = ends.diff()

    found = runs.sum_in_runs(offsets, 1, torch.device("cpu"), write)
    assert found[:, 0].tolist() == np.diff(offsets).tolist()


SHAPES = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "heavy tails": lambda rng, shape: rng.standard_t(2, shape),
    "one point": lambda rng, shape: np.full(shape, 0.123),
    "flags": lambda rng, shape: 5.0 * (rng.random(shape) < 0.01),
    "sorted": lambda rng, shape: np.sort(rng.exponential(size=shape), axis=0),
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=list(SHAPES))
@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_grid_is_within_1e5_of_float64(shape, width, is_weighted):
    rng, sizes = np.random.default_rng(width), np.array([1, 150_001, 3, 49_995])
    offsets, origin = np.r_[0, sizes.cumsum()], 1e6 * is_weighted
    values = (origin + shape(rng, (200_000, width))).astype(
        np.float64 if is_weighted else np.float32
    )
    values[[5, -1], 0], values[150_003, -1] = 1e9, np.nan
    weights = rng.random(200_000) if is_weighted else np.ones(200_000)
    centre, frequencies = origin + rng.normal(size=width), 0.2 * rng.normal(size=(width, 200))
    table, shares, *waves = map(torch.from_numpy, (values, weights, centre, frequencies))
    assert Grid.plan(table, len(sizes), *waves)
    found = features_numba.feature_sums(
        table, offsets, shares if is_weighted else None, *waves
    ).numpy()
    checked = np.argsort(np.abs(frequencies).max(axis=0))[[0, 100, -3, -2, -1]]
    expected = [
        oracle.feature_sums(values[a:b], centre, frequencies[:, checked], weights[a:b])
        for a, b in pairwise(offsets)
    ]
    found = found[:, np.r_[checked, 200 + checked]]
    assert_allclose(found / sizes[:, None], expected / sizes[:, None], atol=1e-5, rtol=0)
