"""Regression on plain rows, against scikit-learn and gpytorch."""

import gc
import weakref

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import kernels
from linear_operator import to_linear_operator
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import kernel_ridge, linear_model
from sklearn.utils.estimator_checks import check_estimator

import mf_scale as mf
from mf_scale.ridge import error_bars, plan
from mf_scale.ridge.pairs import LazyPairs
from mf_scale.ridge.solvers import nystrom, passes

RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(120, 3)) + 5, RNG.normal(size=(20, 3)) + 5
Y = np.column_stack([np.sin(X[:, 0]) + X[:, 1] / 2, X[:, 2] ** 2 / 20]) + RNG.normal(
    0, 0.1, (120, 2)
)
RBF = {"name": "rbf", "lengthscale": 1.5}


class Triangle(kernels.Kernel):
    def forward(self, x1, x2, **_):
        return (1 - (x1[:, None] - x2).abs() / 4).clamp_min(0).prod(2)


def gpytorch_kernel(name):
    """With seeded parameters that differ from gpytorch's first ones."""
    scaled, rbf, periodic = kernels.ScaleKernel, kernels.RBFKernel, kernels.PeriodicKernel
    bounded = gpytorch.constraints.Interval(0.5, 4)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        kernel = {
            "rbf": lambda: scaled(rbf(ard_num_dims=3, lengthscale_constraint=bounded)),
            "active": lambda: scaled(kernels.MaternKernel(1.5, ard_num_dims=2, active_dims=(2, 0))),
            "twice": lambda: scaled(rbf(ard_num_dims=3, active_dims=(0, 0, 1))),
            "linear": kernels.LinearKernel,
            "rq": lambda: kernels.RQKernel(ard_num_dims=3),
            "composite": lambda: (
                (
                    scaled(periodic(active_dims=[0]))
                    + kernels.RQKernel(ard_num_dims=2, active_dims=[1, 2])
                )
                * (kernels.PolynomialKernel(2, active_dims=[1]) + kernels.ConstantKernel())
                + scaled(kernels.MaternKernel(2.5) + kernels.LinearKernel(active_dims=[2]))
            ),
            "spectral": lambda: kernels.SpectralMixtureKernel(2, ard_num_dims=3),
            "random": lambda: kernels.RFFKernel(30),
            "own": lambda: scaled(Triangle()),
        }[name]().double()
        for parameter in kernel.parameters():
            parameter.data.uniform_(-0.5, 1)
    return kernel


NAMES = "rbf", "active", "linear", "rq", "composite", "spectral", "random", "own"


class ExactProcess(gpytorch.models.ExactGP):
    def __init__(self, kernel, y, noise):
        super().__init__(
            torch.tensor(X), torch.tensor(y), gpytorch.likelihoods.GaussianLikelihood()
        )
        self.kernel = kernel
        self.double().likelihood.noise = torch.tensor(noise, dtype=torch.float64)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(
            x.new_zeros(len(x)), to_linear_operator(self.kernel(x).to_dense())
        )


def waves(count, noise=0.2, width=4, seed=0):
    """Only two columns matter, and their units differ."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, width))
    clean = np.sin(2 * x[:, 0]) + x[:, 0] * x[:, 1] / 2
    return x * 10.0 ** np.resize([3, -3, 0], width), clean + noise * rng.normal(size=count), clean


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_it_passes_scikit_learns_checks():
    assert sum(each["status"] == "passed" for each in check_estimator(mf.KernelRidge())) > 50


@pytest.mark.parametrize("solver", ["direct", "cg", "nystrom"])
@pytest.mark.parametrize("weights", [None, RNG.integers(0, 4, len(X))])
def test_it_agrees_with_scikit_learn(solver, weights):
    total = len(X) if weights is None else weights.sum()
    peer = kernel_ridge.KernelRidge(1e-3 * total, kernel="rbf", gamma=0.5 / 1.5**2).fit(
        X, Y, weights
    )
    model = mf.KernelRidge(RBF, 1e-3, False, solver, tol=1e-9).fit(X, Y, weights)
    assert_allclose(model.predict(NEW), peer.predict(NEW), atol=1e-6, rtol=0)


@pytest.mark.filterwarnings("ignore:The errors on left-out rows")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in NAMES),
        ("twice", {}),
        *(("composite", {"solver": each}) for each in ("cg", "nystrom")),
        ("composite", {"backend": "keops"}),
    ],
)
def test_it_agrees_with_gpytorchs_exact_process(name, options):
    kernel, y = gpytorch_kernel(name), Y[:, 0]
    process = ExactProcess(kernel, y - y.mean(), 0.125).eval()
    with torch.no_grad():
        expected = process.likelihood(process(torch.tensor(NEW)))
    model = mf.KernelRidge(kernel, 0.125 / len(X), False, tol=1e-9, **options).fit(X, y - y.mean())
    mean, std = model.predict(NEW, return_std=True)
    assert_allclose(mean, expected.mean, atol=1e-6, rtol=0)
    assert_allclose(std, expected.stddev, atol=1e-6, rtol=0)
    engine = model.summary()["engine"]
    is_lazy = engine["device"] != "cpu" and engine["solver"] != "direct"
    assert engine["backend"] == options.get("backend", "keops" if is_lazy else "torch")


def test_a_sparse_matrix_gives_the_dense_result():
    x, new = (np.where(each > 5, each, 0) for each in (X, NEW))
    model = mf.KernelRidge(RBF, 1e-3)
    found = model.fit(sparse.csr_matrix(x), Y).predict(sparse.coo_array(new))
    assert_allclose(found, model.fit(x, Y).predict(new))


def test_a_linear_kernel_has_a_free_intercept():
    weights = 1 + np.arange(len(X)) % 3
    peer = linear_model.Ridge(1e-3 * weights.sum()).fit(X, Y, weights)
    assert_allclose(
        mf.KernelRidge("linear", 1e-3).fit(X, Y, weights).predict(NEW), peer.predict(NEW)
    )


def test_a_product_of_sums_is_exact_on_many_rows():
    """gpytorch approximates that product if its two arguments are the same."""
    first, second = (kernels.RBFKernel().double() + kernels.RQKernel().double() for _ in range(2))
    x = torch.tensor(np.random.default_rng(1).normal(size=(256, 2)))
    with torch.no_grad():
        matrix = first(x).to_dense() * second(x).to_dense()
    expected = matrix @ torch.linalg.solve(matrix + 256e-6 * torch.eye(256), x[:, 0].sin())
    with gpytorch.settings.max_cholesky_size(10):
        model = mf.KernelRidge(first * second, 1e-6, False).fit(x, x[:, 0].sin())
        assert_allclose(model.predict(x), expected, atol=1e-7)


@pytest.mark.parametrize("name", [None, *NAMES[:-1]])
def test_a_saved_model_and_its_settings_give_the_same_answers(name, tmp_path):
    frame, new = (pd.DataFrame(each, columns=[2020, 2021, 2022]) for each in (X, NEW))
    model = mf.KernelRidge(name and gpytorch_kernel(name), centers=50 if name == "rq" else "auto")
    expected = model.fit(frame, Y).predict(new, return_std=True)
    model.save(tmp_path / "model.mf")
    state = torch.get_rng_state()
    loaded = mf.load(tmp_path / "model.mf")
    assert_array_equal(torch.get_rng_state(), state)
    for each in (loaded, mf.KernelRidge(**loaded.settings_).fit(frame, Y)):
        assert_allclose(each.predict(new[[2022, 2020, 2021]], return_std=True), expected, rtol=1e-6)


def test_a_users_own_kernel_class_is_not_saved(tmp_path):
    with pytest.raises(mf.InputError, match="avoid your own classes"):
        mf.KernelRidge(gpytorch_kernel("own")).fit(X, Y).save(tmp_path / "model.mf")
    assert not list(tmp_path.iterdir())


def test_the_given_kernel_is_left_alone():
    kernel = kernels.RQKernel()
    model = mf.KernelRidge(kernel, 1e-3).fit(X, Y)
    expected = model.predict(NEW)
    assert kernel.lengthscale.dtype == torch.float32
    kernel.lengthscale = 5
    assert_array_equal(model.predict(NEW), expected)


@pytest.mark.parametrize("options", [{}, {"solver": "cg"}, {"centers": 100}])
def test_tuning_finds_the_columns_that_matter_and_error_bars_hold(options, monkeypatch):
    monkeypatch.setattr(error_bars, "_MOST_EXACT", 8192 if not options else 100)
    (x, y, _), (new, target, clean) = waves(400), waves(2000, seed=1)
    model = mf.KernelRidge(**options).fit(x, np.column_stack([y, 1000 * y]))
    mean, std = model.predict(new, return_std=True)
    assert np.median(np.abs(mean[:, 0] - clean)) < 0.05
    assert 0.92 < np.mean(np.abs(mean[:, 1] - 1000 * target) < 1.96 * std[:, 1]) < 0.98
    assert_allclose(std[:, 1], 1000 * std[:, 0], rtol=1e-4)


def test_copies_of_rows_are_not_taken_for_a_signal():
    (x, y, _), (new, _, clean) = waves(150, noise=0.5), waves(500, seed=1)
    once, thrice = (mf.KernelRidge().fit(x.repeat(k, 0), y.repeat(k)).predict(new) for k in (1, 3))
    assert_allclose(thrice, once, atol=1e-6)
    assert np.std(once - clean) < 0.4


def test_rows_that_recur_by_nature_are_all_counted():
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=(600, 1))
    y = rng.random(600) < 0.2 + 0.5 * x[:, 0]
    assert_allclose(mf.KernelRidge().fit(x, y).predict([[0], [1]]), [0.2, 0.7], atol=0.05)


def test_error_bars_that_the_given_settings_make_wrong_come_with_a_warning():
    with pytest.warns(mf.DataWarning, match="calibrate=True"):
        mf.KernelRidge(RBF, 1e-3).fit(X, 1000 * Y).predict(NEW, return_std=True)
    _, std = (
        mf.KernelRidge(RBF, 1e-4, calibrate=True).fit(X, 1000 * Y).predict(NEW, return_std=True)
    )
    assert 90 < np.median(std) < 200


def test_many_mapped_rows_use_float32_products(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "LONG", 1000)
    monkeypatch.setattr(plan, "_FLOAT32_FROM", 1000)
    x = np.random.default_rng(0).normal(size=(3000, 3)).astype(np.float32) + 5
    np.save(tmp_path / "x.npy", x)
    y = np.sin(x[:, 0]) + np.random.default_rng(1).normal(0, 0.1, 3000)
    fast, exact = (
        mf.KernelRidge(RBF, 1e-5, False, centers=64, dtype=dtype).fit(
            np.load(tmp_path / "x.npy", mmap_mode="r"), y
        )
        for dtype in ("auto", "float64")
    )
    assert [each.summary()["engine"]["backend"] for each in (fast, exact)] == ["numba", "torch"]
    assert_allclose(fast.predict(NEW), exact.predict(NEW), atol=2e-3)


def test_a_fit_that_float32_would_blur_is_redone_in_float64(monkeypatch):
    monkeypatch.setattr(plan, "LONG", 1000)
    monkeypatch.setattr(plan, "_FLOAT32_FROM", 1000)
    x, noise = np.random.default_rng(0).uniform(-2, 2, (2, 5000, 1))
    y, kernel = np.sin(5 * x[:, 0]) + noise[:, 0] / 10, {"name": "rbf", "lengthscale": 1}
    model = mf.KernelRidge(kernel, 1e-10).fit(x, y)
    assert model.summary()["engine"]["dtype"] == "float64"
    assert np.std(model.predict(x) - np.sin(5 * x[:, 0])) < 0.01


@pytest.mark.parametrize("dtype", ["auto", "float64"])
def test_many_rows_are_never_copied_at_once(monkeypatch, dtype):
    monkeypatch.setattr(plan, "LONG", 1000)
    monkeypatch.setattr(nystrom, "_LEAST_SAMPLE", 1000)
    monkeypatch.setitem(passes._NUMBERS, "cpu", 2**17)
    sizes, take = [], LazyPairs.take

    def counting(*given):
        sizes.append(len((pairs := take(*given)).points))
        return pairs

    monkeypatch.setattr(LazyPairs, "take", counting)
    x = np.random.default_rng(0).normal(size=(140_000, 3)).astype(np.float32) + 5
    model = mf.KernelRidge(RBF, 1e-6, centers=64, dtype=dtype, device="cpu").fit(x, np.sin(x[:, 0]))
    assert max(sizes) < len(x) / 4
    assert_allclose(model.predict(NEW), np.sin(NEW[:, 0]), atol=0.1)


@pytest.mark.parametrize("options", [{"solver": "cg"}, {"centers": 30}, {"solver": "direct"}])
def test_a_fit_lets_go_of_its_solver_without_the_collector(monkeypatch, options):
    monkeypatch.setattr(plan, "_MOST_FACTORED", 1)
    solvers, make = weakref.WeakSet(), plan.SolverPlan.solver
    monkeypatch.setattr(
        plan.SolverPlan, "solver", lambda *given: solvers.add(made := make(*given)) or made
    )
    gc.disable()
    try:
        mf.KernelRidge(RBF, 1e-3, **options).fit(X, Y)
        assert not solvers
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({"kernel": kernels.RBFKernel(ard_num_dims=2)}, {}, "check its ard_num_dims"),
        ({"kernel": kernels.RQKernel(active_dims=[7])}, {}, "rows of 3 columns"),
        ({"kernel": kernels.RBFKernel(batch_shape=torch.Size([2]))}, {}, "batch shape"),
        ({"kernel": kernels.RBFKernelGrad()}, {}, "several outputs"),
        ({"kernel": Triangle(), "backend": "keops"}, {}, "no formula"),
        ({"kernel": kernels.RQKernel(active_dims=[0, 0]), "backend": "keops"}, {}, "no formula"),
        ({}, {"X": np.ma.masked_greater(X, 7)}, "X has masked"),
        ({}, {"X": list(np.ma.masked_greater(X, 7))}, "X has masked"),
        ({}, {"X": np.arange(120).astype("M8[s]")[:, None]}, "each date"),
        ({}, {"X": np.array([[np.datetime64(k, "ns")] for k in range(120)], object)}, "each date"),
        ({"kernel": RBF | {"lengthscale": [1, 2]}}, {}, "2 lengthscales"),
        ({"kernel": kernels.GridInterpolationKernel(kernels.RBFKernel(), 9, 3)}, {}, "grid_bounds"),
        ({"fit_intercept": "no"}, {}, "True or False"),
        ({"memory": "10kB"}, {}, "raise memory="),
        ({}, {"X": np.where(X > 7, np.inf, X)}, r"X\[\d+, \d\] is infinite"),
        (
            {"kernel": kernels.RQKernel()},
            {"X": np.where(X > 7, np.nan, X)},
            "acts on the raw columns",
        ),
        ({}, {"X": [["red"]] * 120}, "as a DataFrame"),
        ({}, {"y": Y[1:]}, "there are 120 rows"),
        ({}, {"sample_weight": -X[:, 0]}, "negative weight"),
    ],
)
def test_bad_input_is_explained(options, changes, message):
    with pytest.raises(mf.InputError, match=message):
        mf.KernelRidge(**options).fit(**{"X": X, "y": Y} | changes)
