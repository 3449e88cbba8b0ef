"""Kernel products, which every backend gives as a dense float64 matrix would."""

from functools import cache

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import mf_scale as mf
from mf_scale.backends.products import choose, products_keops
from mf_scale.backends.products.choose import BACKENDS
from mf_scale.backends.products.stored import StoredMatrix
from mf_scale.kernels.base import KERNELS
from tests import oracle
from tests.backends.availability import require


@pytest.fixture(params=["keops", "triton", "torch"])
def product(request, device):
    require(request.param, device)

    def run(name, x, y, vectors, dtype=torch.float64):
        x, y, vectors = (torch.from_numpy(array).to(device) for array in (x, y, vectors))
        return BACKENDS[request.param](KERNELS[name](), y, dtype)(x, vectors).numpy(force=True)

    return run


@pytest.mark.parametrize("name", oracle.KERNEL_NAMES)
def test_products(product, name):
    check_products(product, name, 300, 700, 3, 4)


@pytest.mark.parametrize("name", oracle.KERNEL_NAMES)
def test_products_of_single_points(product, name):
    check_products(product, name, 1, 1, 1, 1)


@pytest.mark.parametrize("product", ["keops"], indirect=True)
def test_keops_needs_no_other_formula_for_single_points(product, monkeypatch, capsys):
    shapes, reduce = [], products_keops._reduce
    monkeypatch.setattr(
        products_keops, "_reduce", lambda *given: shapes.extend(given[1:]) or reduce(*given)
    )
    for rows, count in [(9, 9), (1, 9), (9, 1)]:
        check_products(product, "rbf", rows, count, 3, 4)
    assert min(map(len, shapes)) == 2  # With one row, KeOps would compile outside the lock.
    assert not capsys.readouterr().out


def check_products(product, name, rows, count, width, columns):
    rng = np.random.default_rng(0)
    y, vectors = rng.normal(size=(count, width)), rng.normal(size=(count, columns))
    x = np.concatenate([y[: rows // 2], 5 * rng.normal(size=(rows - rows // 2, width))])
    expected = oracle.kernel(name, x, y) @ vectors
    assert_allclose(
        product(name, x, y, vectors), expected, atol=1e-6 if name == "matern12" else 1e-10
    )


@pytest.mark.parametrize("name", ["rbf", "matern12", "matern32", "matern52"])
@pytest.mark.parametrize("width", [37, 130, 512])
@pytest.mark.parametrize("product", ["triton", "torch"], indirect=True)
def test_wide_float32_products_are_as_good_as_float32(product, name, width):
    rng = np.random.default_rng(width)
    spreads = rng.permutation(np.geomspace(1, 1e-4, width)) / 3
    y, vectors = spreads * rng.normal(size=(260, width)), rng.normal(size=(260, 3))
    x = np.concatenate([y[:129], 1e7 * y[-1:], 1e-9 * y[-1:] + y.mean(0)])
    found = product(name, x, y, vectors, torch.float32)
    assert_allclose(found, oracle.kernel(name, x, y) @ vectors, atol=2e-5, rtol=0)


@pytest.mark.parametrize("works", [True, False])
def test_a_wide_round_trip_is_checked_and_computes_each_entry_once(device, monkeypatch, works):
    require("triton", device)
    from mf_scale.backends.products import products_triton

    rng, launches, launch = np.random.default_rng(0), [], products_triton.launch
    x, y, vectors, factors = (
        rng.normal(size=k) / 10 for k in ((150, 101), (40, 101), (40, 1), (150, 2))
    )
    monkeypatch.setattr(choose, "product_fault", cache(choose.product_fault.__wrapped__))
    monkeypatch.setattr(
        products_triton,
        "launch",
        lambda *given, **fixed: launches.append(works and launch(*given, **fixed)),
    )
    points, *given = (torch.from_numpy(each).to(device) for each in (y, x, vectors, factors))
    product = choose.checked("triton", is_named=True)(KERNELS["rbf"](), points, torch.float64)
    if not works:
        with pytest.raises(mf.InputError, match="cannot run"):
            product.round_trip(*given)
        return
    found, entries = product.round_trip(*given).cpu(), oracle.kernel("rbf", x, y)
    assert_allclose(
        found, entries.T @ (factors * np.c_[entries @ vectors, np.ones(150)]), atol=1e-12
    )
    assert len(launches) == 3  # Two are the check's.


def test_a_long_sum_for_few_rows(product, monkeypatch):
    monkeypatch.setattr(products_keops, "_folds", lambda x, y: 3)  # As on a GPU.
    x, y, vectors = (np.random.default_rng(n).normal(size=(n, 2)) for n in (5, 3001, 3001))
    assert_allclose(product("rbf", x, y, vectors), oracle.kernel("rbf", x, y) @ vectors, atol=1e-10)


def test_products_with_many_columns(product):
    x, y, vectors = (np.random.default_rng(c).normal(size=(40, c)) for c in (3, 3, 19))
    assert_allclose(product("rbf", x, y, vectors), oracle.kernel("rbf", x, y) @ vectors, atol=1e-10)


@pytest.mark.parametrize("unit", [1e-60, 1.0, 1e60])
def test_float32_products_centre_and_scale_before_they_round(product, unit):
    rng = np.random.default_rng(0)
    x, vectors = 1e6 + rng.normal(size=(200, 3)), rng.normal(size=(200, 2))
    expected = oracle.kernel("rbf", x, x) @ vectors
    assert_allclose(product("rbf", x, x, unit * vectors, torch.float32) / unit, expected, atol=3e-5)


@pytest.mark.parametrize("name", ["rbf", "matern32", "matern52"])
@pytest.mark.parametrize(("rows", "count", "width"), [(1, 1, 1), (4200, 70, 5), (65, 4200, 40)])
def test_fused_products_are_as_good_as_float32_and_exactly_linear(name, rows, count, width):
    rng = np.random.default_rng(rows)
    x, y = (rng.normal(size=(n, width)).astype("f").astype("d") / 4 for n in (rows, count))
    x[0], x[-1] = y[0], 1e4
    vectors = 1e60 * rng.normal(size=(count, 3))
    vectors[:, 2] = vectors[:, 0] + 1e-6 * vectors[:, 1]
    fused = BACKENDS["numba"](KERNELS[name](), torch.tensor(y), torch.float32)
    found = fused(torch.tensor(x), torch.tensor(vectors)).numpy() / 1e60
    assert_allclose(
        found, oracle.kernel(name, x, y) @ vectors / 1e60, atol=5e-7 * count**0.5, rtol=0
    )
    assert_allclose(found[:, 2] - found[:, 0], 1e-6 * found[:, 1], atol=1e-12, rtol=0)


@pytest.mark.parametrize("name", ["rbf", "matern32", "matern52"])
@pytest.mark.parametrize("radius", [0.5, 1.1, 2.8, 30, 1000])
def test_fused_products_keep_the_gaps_of_near_points_far_from_the_origin(name, radius):
    rng = np.random.default_rng(0)
    y = rng.normal(size=(50, 20))
    y *= radius / np.linalg.norm(y, axis=1, keepdims=True)
    x = y + np.geomspace(1e-6, 0.3, 50)[:, None] * rng.normal(size=y.shape)
    x, y = (torch.tensor(each).float().double() for each in (x, y))
    found = BACKENDS["numba"](KERNELS[name](), y, torch.float32)(x, torch.eye(50).double())
    gaps = (x[:, None] - y).flatten(0, 1).numpy()
    assert_allclose(found.flatten(), oracle.kernel(name, gaps, 0 * gaps[:1])[:, 0], atol=2e-6)


def test_keops_returns_to_python_between_blocks_of_rows(monkeypatch):
    calls, reduce = [], products_keops._reduce
    monkeypatch.setattr(products_keops, "_reduce", lambda *given: calls.append(1) or reduce(*given))
    monkeypatch.setitem(products_keops._MOST_WORK, "cpu", 100 * 300 * 4)
    x, vectors = (np.random.default_rng(c).normal(size=(300, c)) for c in (3, 4))
    product = BACKENDS["keops"](KERNELS["rbf"](), torch.tensor(x), torch.float64)
    found = product(torch.tensor(x), torch.tensor(vectors))
    assert_allclose(found, oracle.kernel("rbf", x, x) @ vectors, atol=1e-10)
    assert len(calls) == 3


def test_tiles_ignore_the_programs_reduced_precision():
    rng = np.random.default_rng(0)
    x, vectors = rng.normal(size=(200, 3)), rng.normal(size=(200, 2))
    with torch.autocast("cpu"):
        tiles = BACKENDS["torch"](KERNELS["rbf"](), torch.tensor(x), torch.float32)
        found = tiles(torch.tensor(x), torch.tensor(vectors))
    assert_allclose(found, oracle.kernel("rbf", x, x) @ vectors, atol=3e-5)


@pytest.mark.parametrize("unit", [1e-80, 1.0, 1e80])
def test_a_stored_float32_matrix_lets_an_iteration_settle(unit):
    rng = np.random.default_rng(0)
    matrix, vectors = rng.random((5, 20_000)), unit * rng.normal(size=(20_000, 2))
    stored, nudge = StoredMatrix(torch.tensor(matrix).float()), 1e-7 * vectors[::-1]
    first, second = (stored(torch.tensor(given)).numpy() for given in (vectors, vectors + nudge))
    assert_allclose(first, matrix @ vectors, atol=1e-3 * unit, rtol=0)
    assert_allclose(second - first, matrix @ nudge, atol=1e-10 * unit, rtol=0)
