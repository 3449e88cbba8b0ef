"""Kernel ridge regression on embeddings, set up once for any number of targets."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.backends.products.choose import Shape, checked, choose_backend
from mf_scale.embedding.summaries import Summaries
from mf_scale.embedding.views.base import Projection
from mf_scale.fqi.pessimism import Pessimism
from mf_scale.kernels import OUTER_NAMES, Kernel, parse_kernel
from mf_scale.parallel.partition import UNSHARED, RowPartition
from mf_scale.ridge.gated import GatedKernel
from mf_scale.ridge.operator import Evaluator, KernelOperator, StoredEvaluator
from mf_scale.ridge.pairs import PairKernel, Pairs
from mf_scale.ridge.plan import Size, SolverPlan, Storage
from mf_scale.ridge.solvers.base import Solution
from mf_scale.ridge.solvers.nystrom import Nystrom
from mf_scale.ridge.solvers.recycling import RecycledSubspace, extended
from mf_scale.ridge.uncertainty import Uncertainty
from mf_scale.runtime.devices import dtype_name, float32_products_are_safe
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.shrinking import if_it_fits
from mf_scale.storage.archive import Tree

ACTION_SHARE = 0.8


def parse_outer(outer: Any, variant: str = "default") -> Kernel:
    default = {"paper": "rbf", "deep_sets": "linear"}.get(variant, "matern32")
    return parse_kernel("outer", outer, OUTER_NAMES, default)


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """The function space: everything about the outer kernel, with its lengthscales settled."""

    projection: Projection
    outer: Kernel
    actions: int
    paper: bool
    share: float = ACTION_SHARE

    @cached_property
    def kernel(self) -> PairKernel:
        share, gates = None if self.paper else self.share, self.projection.gates
        described = self.outer.name, self.actions, share, self.outer.variance
        return PairKernel(*described) if gates is None else GatedKernel(*described, gates=gates)

    @property
    def variant(self) -> str:
        if self.projection.gates is not None:
            return "deep_sets"
        return "paper" if self.paper else "default"

    def points(self, coordinates: Tensor) -> Tensor:
        """The kernel's input for the projection's output."""
        points = coordinates / self._lengthscales
        if self.outer.name == "linear" and not self.paper:
            # Centring would otherwise force all actions to one value at the mean population.
            points = torch.column_stack([points, points.new_ones(len(points))])
        return points

    def read(self, vectors: Summaries, numbers: np.ndarray, budget: Budget) -> Tensor:
        """The kernel's input for some stored populations."""
        return self.projection.read(vectors, numbers, budget, self.points)

    def to(self, device: torch.device) -> "ModelSpec":
        tensors = {
            k: v.to(device) for k, v in vars(self.projection).items() if isinstance(v, Tensor)
        }
        return replace(self, projection=replace(self.projection, **tensors))  # type: ignore[arg-type]

    @cached_property
    def _lengthscales(self) -> Tensor:
        return self.projection.mean.new_tensor(
            self.outer.lengthscales(self.projection.width, "outer")
        )

    def to_tree(self) -> Tree:
        return {
            "projection": self.projection.to_tree(),
            "outer": self.outer.to_dict(),
            "actions": self.actions,
            "paper": self.paper,
            "share": self.share,
        }

    @classmethod
    def from_tree(cls, tree: Tree) -> "ModelSpec":
        outer = parse_outer(tree["outer"])
        projection = Projection(**tree["projection"])
        return cls(projection, outer, tree["actions"], tree["paper"], tree["share"])


class Hyperparameters(NamedTuple):
    space: ModelSpec
    ridge: float


@dataclass(frozen=True, eq=False)
class Fit:
    """f = intercept + sum_i coefficients_i K(., support_i).

    `amplitude` is the likeliest scale of the matching Gaussian process, in the targets' units.
    """

    intercept: float
    amplitude: float
    solution: Solution


class Regression:
    """Fits targets on fixed pairs, and evaluates each fit on fixed queries.

    `pairs` are everyone's. Targets and queries are this process's part of the `group`'s rows.
    """

    def __init__(
        self,
        space: ModelSpec,
        ridge: float,
        pairs: Pairs,
        engine: SolverPlan,
        tolerance: float,
        queries: Tensor | None = None,
        pessimism: float = 0.0,
        group: RowPartition = UNSHARED,
    ) -> None:
        kernel, (rows, width) = space.kernel, pairs.points.shape
        self.space, self.pairs, self._engine, self._queries = space, pairs, engine, queries
        device, self._dtype = engine.budget.device, engine.dtype
        self.backend = choose_backend(
            engine.backend, Shape(kernel.name, width, kernel.classes, engine.dtype, device)
        )
        is_unsafe = self.backend == "torch" and not float32_products_are_safe(device)
        if group.ranks.reduce(torch.tensor([is_unsafe], device="cpu").int()):  # On any rank.
            self._dtype = torch.float64
        # Without an intercept, the coefficients must also carry Q's level.
        relative_ridge = 0 if space.paper else ridge / (float(kernel.diagonal(pairs).mean()) or 1)
        size = Size(rows, width, kernel.classes, queries is not None)
        storage = partial(engine.rounding_for(relative_ridge, tolerance).storage, size)
        # The queries have a block for each term, and first claim on memory: theirs cost more to stream.
        terms = kernel.terms
        backend = checked(self.backend, is_named=engine.backend != "auto")
        self._operator = KernelOperator(kernel, pairs, backend, self._dtype, group)
        self.group = group

        def solver_storage(centres: int) -> torch.dtype | None:
            dtype, kept = storage(terms + 1, centres)
            return dtype if kept >= len(self._operator) else None

        self._solver = engine.new_solver(tolerance, solver_storage)
        self._solver.prepare(self._operator, ridge)
        self.support, self.tolerance = self._solver.support, tolerance
        self._query_storage = storage(terms, len(self.support.points))
        self.pessimism, self._penalties = None, pairs.points.new_zeros(())
        if pessimism and queries is not None and kernel.classes > 1:
            self.pessimism = Pessimism.fit(
                pessimism, self._solver.uncertainty(), pairs, engine.seed
            )
            self._penalties = self.pessimism(queries)
        self._evaluators: dict[torch.dtype, Callable[[Tensor], Tensor]] = {}
        self._trail: RecycledSubspace | None = None
        self._failures: list[float] = []
        self._solves = self._steps = self._evaluations = 0
        self._residual = 0.0

    def uncertainty(self) -> Uncertainty:
        return self._solver.uncertainty() if self.pessimism is None else self.pessimism.uncertainty

    def fit(self, targets: Tensor, slack: float = 0.0) -> Fit:
        """An iterative solver may stop at a relative residual of `slack`."""
        intercept = 0.0 if self.space.paper else float(self.group.mean(targets))
        solution = self._solver.solve((targets - intercept)[:, None], slack)
        self._solves += 1
        self._steps += solution.steps
        self._residual = solution.residual
        if not solution.converged:
            self._failures.append(solution.residual)
        return Fit(intercept, float(solution.amplitude), solution)

    def at_queries(self, fit: Fit) -> Tensor:
        """(m, A) values less their penalties. Each fit must come here once, in order."""
        if (mix := fit.solution.mix) is not None:
            assert self._trail is not None
            values = self._trail.at(mix)
        else:
            dtype = self._operator.dtype
            if dtype not in self._evaluators:
                self._evaluators = {dtype: self._new_evaluator(dtype)}
            self._evaluations += 1
            values = self._evaluators[dtype](fit.solution.coefficients)[:, :, 0]
            if self._engine.recycles:
                self._trail = extended(self._trail, values)
        return (values + fit.intercept).sub_(self._penalties, alpha=fit.amplitude)

    def _new_evaluator(self, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        assert self._queries is not None
        kernel, backend = self.space.kernel, self._operator.backend
        stored_dtype, kept = self._query_storage
        parts: list[Callable[[Tensor], Tensor]] = []
        store = partial(StoredEvaluator, kernel, self.support, self._queries[:kept], stored_dtype)
        if kept and (stored := if_it_fits(store)):
            parts.append(stored)
        else:
            self._query_storage = stored_dtype, kept = Storage(stored_dtype, 0)
        if kept < len(self._queries):
            parts.append(
                partial(Evaluator(kernel, self.support, backend, dtype), self._queries[kept:])
            )
        return lambda coefficients: torch.cat([part(coefficients) for part in parts])

    def to_tree(self) -> Tree:
        """What the solves so far have left behind."""
        return {
            "solver": self._solver.to_tree(),
            "solves": self._solves,
            "failures": self._failures,
        }

    def restore(self, tree: Tree) -> None:
        self._solver.restore(tree["solver"])
        self._solves, self._failures = tree["solves"], tree["failures"]

    def report(self) -> Tree:
        nystrom = self._solver if isinstance(self._solver, Nystrom) else None
        dtype, kept = self._query_storage
        stored = [dtype if kept else None, nystrom and nystrom.stored_dtype]
        return {
            "solver": self._engine.solver,
            "centers": nystrom and len(self.support.points),
            "more_centers_may_help": nystrom and not nystrom.has_enough_centres,
            "backend": self.backend,
            "device": str(self._engine.budget.device),
            "dtype": dtype_name(self._operator.dtype),
            "switched_to_float64": self._operator.dtype != self._dtype,
            "stored_blocks": [dtype_name(dtype) for dtype in stored if dtype is not None],
            "stored_rows": min(kept, len(self._operator)),
            "solves": self._solves,
            "unconverged_solves": len(self._failures),
            "last_residual": self._residual,
            "cg_steps": self._steps,
            "kernel_products": self._operator.products + self._evaluations,
        }

    def problems(self) -> list[str]:
        if not self._failures:
            return []
        return [
            f"{len(self._failures)} of {self._solves} solves did not converge: the relative "
            f"residual was up to {max(self._failures):.1e}, against a goal of "
            f"{self.tolerance:.1e}. Raise ridge."
        ]
