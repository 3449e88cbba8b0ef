"""Kernel ridge regression that is set up once, and then fitted to any number of targets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from mf_scale.backends.products.choose import Shape, checked, choose_backend
from mf_scale.errors import ConvergenceWarning
from mf_scale.parallel.partition import UNSHARED, RowPartition
from mf_scale.ridge.footprint import Size
from mf_scale.ridge.operator import Evaluator, KernelOperator, StoredEvaluator
from mf_scale.ridge.pairs import AnyPairs, PairKernel, thinned
from mf_scale.ridge.plan import SolverPlan, Storage
from mf_scale.ridge.solvers.base import RidgeSystem, Solution, Solver
from mf_scale.ridge.solvers.nystrom import Nystrom
from mf_scale.ridge.solvers.recycling import RecycledSubspace
from mf_scale.runtime.devices import dtype_name, float32_products_are_safe
from mf_scale.runtime.shrinking import if_it_fits
from mf_scale.storage import Tree


@dataclass(frozen=True, eq=False)
class Regression:
    """What to fit: a kernel, everyone's `pairs`, and lambda in (K + n lambda I) alpha = y.

    `seed` picks the centres and pivots. `weights` are positive with mean 1, and divide lambda.
    """

    kernel: PairKernel
    pairs: AnyPairs
    ridge: float
    has_intercept: bool = True
    seed: int = 0
    weights: Tensor | None = None


@dataclass(frozen=True, eq=False)
class RidgeFit:
    """f = intercept + sum_i coefficients_i K(., support_i).

    `amplitude` is the likeliest scale of the matching Gaussian process, in the targets' units.
    """

    intercept: float
    amplitude: float
    solution: Solution


class PreparedRidge:
    """Fits targets, and evaluates each fit at fixed queries. Both are this rank's rows only."""

    def __init__(
        self,
        regression: Regression,
        plan: SolverPlan,
        backend: str,
        solver: Solver,
        queries: Tensor | None,
        storage: Storage,
    ) -> None:
        self.regression, self.backend, self.solver = regression, backend, solver
        self.plan, self._queries, self._storage = plan, queries, storage
        self._operator, self._first_dtype = solver.system.operator, solver.system.operator.dtype
        self._evaluators: dict[torch.dtype, Callable[[Tensor], Tensor]] = {}
        self._recycled = RecycledSubspace()
        self._failures: list[float] = []
        self._solves = self._steps = self._evaluations = 0
        self._residual = 0.0

    def fit(self, targets: Tensor, slack: float = 0.0) -> RidgeFit:
        """An iterative solver may stop at a relative residual of `slack`.

        With one class there may be several targets for each pair, which then share the intercept.
        """
        partition = self._operator.partition
        intercept = float(partition.mean(targets)) if self.regression.has_intercept else 0.0
        columns = len(targets) // len(self._operator) if len(targets) else 1
        solution = self.solve((targets - intercept).view(-1, columns), slack)
        return RidgeFit(intercept, float(solution.amplitude.mean()), solution)

    def solve(self, targets: Tensor, slack: float = 0.0) -> Solution:
        """For (n, c) targets, without an intercept."""
        solution = self.solver.solve(targets, slack)
        self._solves += 1
        self._steps += solution.steps
        self._residual = solution.residual
        if not solution.converged:
            self._failures.append(solution.residual)
        return solution

    def at_queries(self, fit: RidgeFit) -> Tensor:
        """(m, classes) values. Each fit must come here once and in order, so it can be recycled."""
        if (mix := fit.solution.mix) is not None:
            return self._recycled.at(mix) + fit.intercept
        values = self.sums_at_queries(fit.solution.coefficients)
        if self.plan.recycles:
            self._recycled.extend(values)
        return values + fit.intercept

    def sums_at_queries(self, coefficients: Tensor) -> Tensor:
        """The same for any coefficients, without an intercept."""
        if (dtype := self._operator.dtype) not in self._evaluators:
            self._evaluators = {dtype: self._new_evaluator(dtype)}
        self._evaluations += 1
        return self._evaluators[dtype](coefficients).flatten(1)

    def _new_evaluator(self, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        """Stored blocks serve the first queries, as far as memory allows, and lazy ones the rest."""
        assert self._queries is not None
        kernel, support = self.regression.kernel, self.solver.support
        stored_dtype, kept = self._storage
        parts: list[Callable[[Tensor], Tensor]] = []
        store = partial(StoredEvaluator, kernel, support, self._queries[:kept], stored_dtype)
        if kept and (stored := if_it_fits(store)):
            parts.append(stored)
        else:
            self._storage = stored_dtype, kept = Storage(stored_dtype, 0)
        if kept < len(self._queries):
            lazy = Evaluator(kernel, support, self._operator.backend, dtype)
            parts.append(partial(lazy, self._queries[kept:]))
        return lambda coefficients: torch.cat([part(coefficients) for part in parts])

    def snapshot(self) -> Tree:
        solver = self.solver.snapshot()
        return {"solver": solver, "solves": self._solves, "failures": self._failures}

    def restore(self, snapshot: Tree) -> None:
        self.solver.restore(snapshot["solver"])
        self._solves, self._failures = snapshot["solves"], snapshot["failures"]

    def report(self) -> Tree:
        nystrom = self.solver if isinstance(self.solver, Nystrom) else None
        dtype, kept = self._storage
        stored = [dtype if kept else None, nystrom.stored_dtype if nystrom else None]
        return {
            "solver": self.plan.method.value,
            "centers": len(nystrom.basis) if nystrom else None,
            "more_centers_may_help": not nystrom.basis.suffices if nystrom else None,
            "backend": self.backend,
            "device": str(self.plan.budget.device),
            "dtype": dtype_name(self._operator.dtype),
            "switched_to_float64": self._operator.dtype != self._first_dtype,
            "stored_blocks": [dtype_name(dtype) for dtype in stored if dtype is not None],
            "stored_rows": min(kept, len(self._operator)),
            "solves": self._solves,
            "unconverged_solves": len(self._failures),
            "last_residual": self._residual,
            "cg_steps": self._steps,
            "kernel_products": self._operator.products + self._evaluations,
        }

    def warnings(self) -> list[Warning]:
        if not self._failures:
            return []
        message = (
            f"{len(self._failures)} of {self._solves} solves did not converge: the relative "
            f"residual was up to {max(self._failures):.1e}, against a goal of "
            f"{self.solver.system.tolerance:.1e}. Raise ridge."
        )
        return [ConvergenceWarning(message)]


def prepare(
    regression: Regression,
    plan: SolverPlan,
    partition: RowPartition = UNSHARED,
    queries: Tensor | None = None,
    history: int = 0,
) -> PreparedRidge:
    """Do all the work that does not depend on the targets. For `history`, see `Size`."""
    kernel, pairs, ridge = regression.kernel, regression.pairs, regression.ridge
    some, device = thinned(pairs), plan.budget.device
    rows, width = len(pairs.classes), some.points.shape[1]
    relative_ridge = ridge / (float(kernel.diagonal(some).mean()) or 1)
    if queries is not None and not regression.has_intercept:
        relative_ridge = 0  # Q's coefficients are then too large for float32 entries.
    size = Size(rows, width, kernel.classes, queries is not None, history)
    is_named, plan = plan.backend != "auto", plan.fused(size, relative_ridge, kernel.base)

    dtype = plan.dtype
    name = choose_backend(plan.backend, Shape(kernel.base, width, kernel.classes, dtype, device))
    is_unsafe = name == "torch" and not float32_products_are_safe(device)
    if partition.ranks.reduce(torch.tensor([is_unsafe], device="cpu").int()):  # On any rank.
        dtype = torch.float64
    operator = KernelOperator(kernel, pairs, checked(name, is_named), dtype, partition)
    storage = partial(plan.storage, size, relative_ridge)

    def solver_storage(centres: int) -> torch.dtype | None:
        # The queries' blocks cost more to recompute, so the solver's is kept only if all of them fit.
        stored_dtype, kept = storage(kernel.terms + 1, centres)
        return stored_dtype if kept >= len(operator) else None

    weights = None if regression.weights is None else regression.weights[partition.own]
    options = plan.options
    system = RidgeSystem(
        operator, ridge, options.tolerance, regression.seed, weights, options.stops_at_noise
    )
    solver = plan.solver(system, solver_storage)
    query_storage = storage(kernel.terms, len(solver.support.points))
    return PreparedRidge(regression, plan, name, solver, queries, query_storage)
