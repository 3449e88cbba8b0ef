from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats

import mf_scale as mf
from mf_scale.backends.products.choose import BACKENDS
from mf_scale.kernels.base import KERNELS
from mf_scale.ridge.basis import Centres
from mf_scale.ridge.footprint import Size
from mf_scale.ridge.likelihood import left_out_errors, log_likelihood
from mf_scale.ridge.operator import Evaluator, KernelOperator
from mf_scale.ridge.pairs import PairKernel, Pairs
from mf_scale.ridge.pivoting import pivoted_cholesky
from mf_scale.ridge.plan import SolverOptions, plan_solver
from mf_scale.ridge.solvers import krylov, nystrom
from mf_scale.ridge.solvers.base import RidgeSystem
from mf_scale.ridge.solvers.cg import ConjugateGradients
from mf_scale.ridge.solvers.direct import Direct
from mf_scale.ridge.solvers.nystrom import IterativeNystrom, Nystrom
from mf_scale.runtime.memory import Budget
from tests import oracle, samples
from tests.backends.availability import require

ENGINES = [(Direct, "torch"), (ConjugateGradients, "torch"), (ConjugateGradients, "keops")]


def system(
    name="matern32", share=0.9, backend="torch", rows=300, dtype=torch.float64, device="cpu"
):
    """An operator, its dense matrix, and three columns of targets."""
    rng = np.random.default_rng(0)
    points, classes = rng.normal(size=(rows, 3)), rng.integers(3, size=rows)
    if share is None:
        lifted = (np.eye(3)[classes][:, :, None] * points[:, None, :]).reshape(rows, -1)
        dense = oracle.kernel(name, lifted, lifted)
    else:
        dense = oracle.kernel(name, points, points) * np.where(
            classes[:, None] == classes, 1, share
        )
    pairs = Pairs(torch.tensor(points, device=device), torch.tensor(classes, device=device))
    operator = KernelOperator(
        PairKernel(KERNELS[name](), 3, share), pairs, BACKENDS[backend], dtype
    )
    return operator, dense, torch.tensor(rng.normal(size=(rows, 3)), device=device)


def true_residual(dense, ridge, solution, targets):
    shifted = dense + len(dense) * ridge * np.eye(len(dense))
    errors = shifted @ solution.coefficients.numpy() - targets.numpy()
    return (np.linalg.norm(errors, axis=0) / np.linalg.norm(targets, axis=0)).max()


@pytest.mark.parametrize(("solver", "backend"), ENGINES)
@pytest.mark.parametrize("share", [0.9, None])
@pytest.mark.parametrize("name", oracle.KERNEL_NAMES)
def test_weighted_solve_matches_numpy(solver, backend, name, share, device):
    operator, dense, targets = system(name, share, backend, device=device)
    weights = np.random.default_rng(1).uniform(0.2, 5, len(dense))
    prepared = solver(
        RidgeSystem(operator, 1e-3, 1e-9, weights=torch.tensor(weights, device=device))
    )
    solution = prepared.solve(targets[:, :1])
    expected = np.linalg.solve(dense + np.diag(0.3 / weights), targets[:, :1].cpu())
    assert solution.converged
    assert_allclose(solution.coefficients.cpu(), expected, atol=1e-5)


@pytest.mark.parametrize("solver", [Direct, ConjugateGradients])
def test_columns_of_unlike_size_each_meet_the_tolerance(solver):
    operator, dense, targets = system()
    targets *= torch.tensor([1e-9, 1e9, 0])
    solution = solver(RidgeSystem(operator, 1e-4, 1e-8)).solve(targets)
    expected = np.linalg.solve(dense + 0.03 * np.eye(300), targets.numpy())
    assert_allclose(
        solution.coefficients.numpy() / [1e-9, 1e9, 1], expected / [1e-9, 1e9, 1], atol=1e-5
    )


NYSTROMS = {
    "float64": (partial(Nystrom, storage=lambda _: torch.float64), "torch"),
    "float32": (partial(Nystrom, storage=lambda _: torch.float32), "torch"),
    "streamed": (Nystrom, "torch"),
    "iterative": (IterativeNystrom, "torch"),
    "keops": (IterativeNystrom, "keops"),
}


@pytest.mark.parametrize(("solver", "backend"), NYSTROMS.values(), ids=list(NYSTROMS))
@pytest.mark.parametrize("share", [0.9, None])
@pytest.mark.parametrize("name", oracle.KERNEL_NAMES)
def test_nystrom_is_the_ridge_within_its_centres(solver, backend, name, share, device, monkeypatch):
    monkeypatch.setattr(nystrom, "_LEAST_SAMPLE", 1)  # So that the preconditioner is inexact.
    operator, dense, targets = system(name, share, backend, rows=600, device=device)
    weights, y = np.random.default_rng(1).uniform(0.2, 5, 600), targets[:, 0].numpy(force=True)
    weighted = RidgeSystem(operator, 1e-3, 1e-8, weights=torch.tensor(weights, device=device))
    prepared = solver(weighted, Centres(40, 40))
    solution, rows = prepared.solve(targets[:, :1]), prepared.basis.rows.cpu()
    low_rank = dense[:, rows] @ np.linalg.pinv(dense[rows][:, rows], 1e-11) @ dense[rows]
    dual = np.linalg.solve(low_rank + np.diag(0.6 / weights), y)
    assert solution.converged
    assert len(rows) == 40
    fitted = dense[:, rows] @ solution.coefficients[:, 0].numpy(force=True)
    assert_allclose(fitted, low_rank @ dual, atol=1e-5)
    assert float(solution.amplitude) == pytest.approx(np.sqrt(y @ dual / 600), rel=1e-5)


@pytest.mark.parametrize("backend", ["numba", "torch", "triton"])
@pytest.mark.parametrize("share", [0.9, None])
@pytest.mark.parametrize(("fitted", "given"), [(2, 0), (0, 3), (2, 1)])
def test_a_round_trip_is_two_dense_products(backend, share, fitted, given):
    require(backend, torch.device("cpu"))
    operator, dense, targets = system(share=share)
    rng, block = np.random.default_rng(1), dense[:, :41]
    weights, coefficients = rng.uniform(0.2, 5, (300, 1)), rng.normal(size=(41, fitted))
    centres = operator.pairs.take(slice(41))
    found = Evaluator(operator.kernel, centres, BACKENDS[backend], torch.float32).round_trip(
        operator.pairs, torch.tensor(weights), torch.tensor(coefficients), targets[:, :given]
    )
    expected = block.T @ (weights * np.c_[block @ coefficients, targets[:, :given]])
    assert_allclose(found, expected, atol=2e-6 * np.abs(expected).max())


def test_a_tiny_ridge_does_not_let_a_fit_follow_the_rounding_of_float32():
    points, new = torch.tensor(np.random.default_rng(0).normal(size=(2, 4000, 2))) / 1.5
    kernel = PairKernel(KERNELS["rbf"](), 1, 1.0)
    operator = KernelOperator(kernel, Pairs.of(points), BACKENDS["numba"], torch.float32)
    solver = IterativeNystrom(RidgeSystem(operator, 1e-14, 1e-5), Centres(150, 150))
    solution = solver.solve((2 * points[:, :1]).sin())
    fitted = solver.basis.columns(Pairs.of(new)) @ solution.coefficients
    assert solution.converged
    assert solution.steps < 60
    assert (fitted - (2 * new[:, :1]).sin()).abs().median() < 1e-4


def test_a_long_table_with_a_tiny_ridge_is_first_tried_in_float32():
    size = Size(10**8, 10, lazily=1)
    planned = plan_solver(SolverOptions(Budget(2**32, torch.device("cpu"))), size)
    assert planned.fused(size, 1e-10, KERNELS["rbf"]()).backend == "numba"


def test_a_few_heavy_rows_do_not_slow_the_descent(monkeypatch):
    monkeypatch.setattr(nystrom, "_LEAST_SAMPLE", 1)
    points, weights = torch.tensor(np.random.default_rng(0).normal(size=(8000, 3))), np.ones(8000)
    weights[:60] = 1e6
    operator = KernelOperator(
        PairKernel(KERNELS["rbf"](), 1, 1.0), Pairs.of(points), BACKENDS["torch"], torch.float64
    )
    ridge = RidgeSystem(operator, 1e-7, 1e-6, weights=torch.tensor(weights / weights.mean()))
    assert IterativeNystrom(ridge, Centres(80, 80)).solve(points[:, :1].sin()).steps < 25


@pytest.mark.parametrize("noise", [0.03, 1.0])
def test_stopping_at_the_noise_saves_steps_and_adds_little_to_the_error(noise, monkeypatch):
    monkeypatch.setattr(nystrom, "_LEAST_SAMPLE", 1)
    rng = np.random.default_rng(0)
    points = torch.tensor(rng.normal(size=(20_000, 2)))
    clean = points[:, :1].sin()
    targets, kernel = clean + noise * torch.tensor(rng.normal(size=(20_000, 1))), KERNELS["rbf"]()

    def fit(stops):
        pairs = PairKernel(kernel, 1, 1.0), Pairs.of(points)
        operator = KernelOperator(*pairs, BACKENDS["torch"], torch.float64)
        ridge = RidgeSystem(operator, 1e-6, 1e-9, stops_at_noise=stops)
        solution = (solver := IterativeNystrom(ridge, Centres(40, 40))).solve(targets)
        assert solution.converged
        block = oracle.kernel("rbf", points.numpy(), solver.support.points.numpy())
        return solution.steps, block @ solution.coefficients.numpy()

    (few, early), (many, exact) = fit(True), fit(False)
    assert few <= many / 2
    assert np.square(early - exact).mean() < 0.02 * np.square(exact - clean.numpy()).mean()


def test_centres_are_added_while_they_matter_beside_the_noise():
    operator, _, _ = system(rows=1000)
    counts = [
        len(Nystrom(RidgeSystem(operator, ridge, 1e-6), centres=Centres(64, 640)).support.points)
        for ridge in (1e-1, 1e-4, 1e-8)
    ]
    assert 64 == counts[0] < counts[1] < counts[2] == 640


def test_a_rare_class_gets_centres():
    points = torch.tensor(np.random.default_rng(0).normal(size=(30_000, 1)))
    pairs = Pairs(points, (torch.arange(30_000) < 2).long())
    operator = KernelOperator(
        PairKernel(KERNELS["rbf"](), 2, 0.8), pairs, BACKENDS["torch"], torch.float64
    )
    assert (
        Nystrom(RidgeSystem(operator, 1e-4, 1e-6), centres=Centres(128, 128)).support.classes.sum()
        == 2
    )


def test_the_reported_residual_is_the_true_one():
    operator, dense, targets = system()
    solution = ConjugateGradients(RidgeSystem(operator, 1e-5, 1e-5)).solve(targets)
    assert solution.residual == pytest.approx(
        true_residual(dense, 1e-5, solution, targets), rel=1e-3
    )
    assert solution.residual <= 1e-5


def test_earlier_solves_save_steps():
    operator, dense, targets = system()
    first, second, third = targets.split(1, dim=1)
    solver = ConjugateGradients(RidgeSystem(operator, 1e-4, 1e-8))
    cold = solver.solve(first).steps
    assert 0 < solver.solve(first + 1e-6 * third).steps < cold / 2
    solver.solve(second)
    in_their_span = solver.solve(2 * first - 3 * second)
    assert in_their_span.steps < cold / 2
    assert true_residual(dense, 1e-4, in_their_span, 2 * first - 3 * second) <= 1e-8
    assert not solver.solve(0 * first).coefficients.any()


def test_the_preconditioner_saves_steps():
    operator, _, targets = system(rows=1000)
    solver = ConjugateGradients(RidgeSystem(operator, 1e-4, 1e-6))
    steps = solver.solve(targets).steps
    bare = krylov.Krylov(solver.system.apply, lambda residual: residual, solver.system.partition)
    assert steps < bare.solve(targets, 1e-6, drift=0).steps / 4


def test_pivoted_cholesky_recovers_a_low_rank_matrix_and_stops():
    operator, dense, _ = system("linear")
    factor, _, missed = pivoted_cholesky(operator, 256, enough=lambda _: 1e-8, seed=0)
    assert len(factor) == np.linalg.matrix_rank(dense) == 9
    assert_allclose(factor.T @ factor, dense, atol=1e-9)
    assert missed.sum() < 1e-8


@pytest.mark.parametrize("backend", ["keops", "torch"])
def test_float32_switches_to_float64_only_when_it_stalls(backend):
    operator, dense, targets = system("rbf", backend=backend, dtype=torch.float32)
    targets = targets[:, :1]
    easy = ConjugateGradients(RidgeSystem(operator, 1e-2, 1e-4)).solve(targets)
    assert operator.dtype == torch.float32
    assert true_residual(dense, 1e-2, easy, targets) <= 1e-4
    with pytest.warns(mf.FallbackWarning, match="float64"):
        hard = ConjugateGradients(RidgeSystem(operator, 1e-6, 1e-6)).solve(targets)
    assert hard.converged
    assert true_residual(dense, 1e-6, hard, targets) <= 1e-6


def test_running_out_of_steps_is_reported(monkeypatch):
    monkeypatch.setattr(krylov, "MOST_STEPS", 2)
    operator, dense, targets = system()
    solution = ConjugateGradients(RidgeSystem(operator, 1e-3, 1e-8)).solve(targets)
    assert (solution.converged, solution.steps) == (False, 2)
    assert solution.residual == pytest.approx(true_residual(dense, 1e-3, solution, targets))


@pytest.mark.parametrize("solver", [Direct, ConjugateGradients])
def test_an_unreachable_tolerance_is_reported(solver):
    operator, _, targets = system("linear")
    assert not solver(RidgeSystem(operator, 1e-13, 1e-9)).solve(targets).converged


def test_cg_never_stores_the_matrix():
    script = """
import resource, numpy as np, mf_scale as mf
def fit(n):
    x = np.random.default_rng(0).normal(size=(n, 1, 1))
    outer = {"name": "rbf", "lengthscale": 1}
    mf.DistributionRidge(features=4, outer=outer, ridge=1e-4, solver="cg").fit(x, np.sin(x).ravel())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
before = fit(100)
print(fit(20_000) - before)
"""
    assert int(samples.run_python("-c", script, check=True).stdout) < 20_000**2  # A byte an entry.


@pytest.mark.parametrize("name", oracle.KERNEL_NAMES)
@pytest.mark.parametrize("share", [0.9, None])
def test_the_likelihood_is_the_gaussian_density_and_has_its_slopes(name, share):
    operator, dense, targets = system(name, share, rows=60)
    kernel, pairs, y = operator.kernel, operator.pairs, targets[:, 0]

    def at(log_factors, log_noise=0):
        scaled = Pairs(pairs.points / torch.tensor(log_factors).exp(), pairs.classes)
        return log_likelihood(kernel, scaled, 0.1 * np.exp(log_noise), y)

    covariance, here, step = dense + 0.1 * np.eye(60), at(np.zeros(3)), 1e-3
    covariance *= y.numpy() @ np.linalg.solve(covariance, y.numpy()) / 60
    density = stats.multivariate_normal(cov=covariance).logpdf(y.numpy())
    assert here.value - 30 * (1 + np.log(2 * np.pi)) == pytest.approx(density, abs=1e-4)

    def slope(factors, noise=0):
        rise = at(step * factors, step * noise).value - at(-step * factors, -step * noise).value
        return pytest.approx(rise / (2 * step), abs=0.01)

    assert here.by_noise == slope(np.zeros(3), 1)
    if name != "linear":
        assert here.by_scale == slope(np.ones(3))
    if name != "linear" and share:
        assert here.by_column.tolist() == [slope(unit) for unit in np.eye(3)]


@pytest.mark.parametrize("make", [Direct, partial(Nystrom, centres=Centres(700, 700))])
@pytest.mark.parametrize(("rows", "excess"), [(300, 1e-6), (1500, 0.02)])
def test_uncertainty_is_the_gaussian_processes_and_centres_only_add_to_it(make, rows, excess):
    operator, _, _ = system(rows=rows)
    kernel, pairs = operator.kernel, Pairs(operator.pairs.points / 6, operator.pairs.classes)
    points = torch.cat([pairs.points[:50] + 0.01, 100 + pairs.points[:1]])
    operator = KernelOperator(kernel, pairs, BACKENDS["torch"], torch.float64)
    found = make(RidgeSystem(operator, 0.02 / rows, 1e-6)).uncertainty().for_each_class(points)

    def between(x, classes):
        coupling = np.where(np.reshape(classes, (-1, 1)) == pairs.classes.numpy(), 1, 0.9)
        return oracle.kernel("matern32", x, pairs.points) * coupling

    inverse = np.linalg.inv(between(pairs.points, pairs.classes.numpy()) + 0.02 * np.eye(rows))
    cross = np.stack([between(points, action) for action in range(3)], axis=1)
    exact = np.sqrt(1 - (cross @ inverse * cross).sum(axis=2))
    assert (found.numpy() - exact).min() > -1e-3
    assert (found.numpy() - exact).max() < excess
    assert_allclose(found[-1], 1)


def test_left_out_errors_are_those_of_refits():
    operator, dense, targets = system(rows=60)
    matrix, y = dense + 0.1 * np.eye(60), targets[:, 0].numpy()
    refitted = [
        matrix[~rest, rest] @ np.linalg.solve(matrix[rest][:, rest], y[rest])
        for rest in ~np.eye(60, dtype=bool)
    ]
    assert_allclose(
        left_out_errors(operator.kernel, operator.pairs, 0.1, targets[:, 0]), y - refitted
    )


@pytest.mark.parametrize("share", [0.8, None])
def test_many_classes_get_the_deviations_of_single_pairs(share):
    rng = np.random.default_rng(0)
    pairs = Pairs(torch.tensor(rng.normal(size=(200, 2))), torch.tensor(rng.integers(39, size=200)))
    kernel = PairKernel(system()[0].kernel.base, 40, share)
    operator = KernelOperator(kernel, pairs, BACKENDS["torch"], torch.float64)
    uncertainty, points = Direct(RidgeSystem(operator, 1e-6, 1e-6)).uncertainty(), pairs.points[:9]
    each = [uncertainty.at(Pairs(points, torch.full((9,), k))) for k in range(40)]
    assert_allclose(uncertainty.for_each_class(points), torch.stack(each, dim=1), atol=1e-7)
