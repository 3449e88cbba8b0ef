"""Kernel ridge regression on embeddings, set up once for any number of targets."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mf_scale.backends.products import BACKENDS, StoredProduct, choose_backend
from mf_scale.kernels import OUTER_NAMES, Kernel, parse_kernel
from mf_scale.learn.engine import Engine
from mf_scale.learn.pessimism import Pessimism
from mf_scale.learn.projection import Projection
from mf_scale.runtime.archive import Tree
from mf_scale.runtime.devices import dtype_name
from mf_scale.solvers.base import Solution
from mf_scale.solvers.kernel import PairKernel, Pairs
from mf_scale.solvers.operator import Evaluator, KernelOperator

ACTION_SHARE = 0.8


def parse_outer(outer: Any, paper: bool) -> Kernel:
    return parse_kernel("outer", outer, OUTER_NAMES, default="rbf" if paper else "matern32")


@dataclass(frozen=True, eq=False)
class Space:
    """The function space: everything about the outer kernel, with its lengthscales settled."""

    projection: Projection
    outer: Kernel
    actions: int
    paper: bool
    share: float = ACTION_SHARE

    @property
    def kernel(self) -> PairKernel:
        share = None if self.paper else self.share
        return PairKernel(self.outer.name, self.actions, share, self.outer.variance)

    def points(self, coordinates: Tensor) -> Tensor:
        """The kernel's input for the projection's output."""
        lengthscales = self.outer.lengthscales(self.projection.width, "outer")
        points = coordinates / torch.as_tensor(lengthscales, device=coordinates.device)
        if self.outer.name == "linear" and not self.paper:
            # Centring would otherwise force all actions to one value at the mean population.
            points = torch.column_stack([points, points.new_ones(len(points))])
        return points

    def to_tree(self) -> Tree:
        return vars(self) | {"projection": self.projection.to_tree(), "outer": self.outer.to_dict()}

    @classmethod
    def from_tree(cls, tree: Tree) -> "Space":
        outer = parse_outer(tree["outer"], tree["paper"])
        projection = Projection(**tree["projection"])
        return cls(projection, outer, tree["actions"], tree["paper"], tree["share"])


class Setting(NamedTuple):
    space: Space
    ridge: float


@dataclass(frozen=True, eq=False)
class Fit:
    """f = intercept + sum_i coefficients_i K(., pair_i).

    `amplitude` is the likeliest scale of the matching Gaussian process, in the targets' units.
    """

    intercept: float
    amplitude: float
    solution: Solution


class Regression:
    """Fits targets on fixed pairs, and evaluates each fit on fixed queries."""

    def __init__(
        self,
        space: Space,
        ridge: float,
        pairs: Pairs,
        engine: Engine,
        tolerance: float,
        queries: Tensor | None = None,
        pessimism: float = 0.0,
    ) -> None:
        kernel, (rows, width) = space.kernel, pairs.points.shape
        self.space, self.pairs, self._engine, self._queries = space, pairs, engine, queries
        self._stores = queries is not None and engine.can_store(len(queries), rows)
        self.backend = choose_backend(
            engine.backend, kernel.name, width, kernel.classes, engine.dtype, engine.budget.device
        )
        self.pessimism, self._penalties = None, pairs.points.new_zeros(())
        if pessimism and queries is not None and kernel.classes > 1:
            self.pessimism = Pessimism.fit(pessimism, kernel, pairs, rows * ridge, engine.seed)
            self._penalties = self.pessimism(queries)
        self._operator = KernelOperator(kernel, pairs, BACKENDS[self.backend], engine.dtype)
        self._solver = engine.new_solver(tolerance).prepare(self._operator, ridge)
        self._evaluators: dict[torch.dtype, Evaluator] = {}
        self._residuals: list[float] = []
        self._steps = self._failures = 0

    def fit(self, targets: Tensor, start: Fit | None = None) -> Fit:
        intercept = 0.0 if self.space.paper else float(self._solver.group.mean(targets))
        earlier = None if start is None else start.solution
        centred = (targets - intercept)[:, None]
        solution = self._solver.solve(centred, earlier)
        self._residuals.append(solution.residual)
        self._steps += solution.steps
        self._failures += not solution.converged
        # Scaled first, since large targets over a small ridge can overflow.
        size = float(self._solver.group.max(centred.abs())) or 1.0
        misfit = self._solver.group.mean(centred / size * (solution.coefficients / size))
        return Fit(intercept, size * float(misfit.clamp_min(0).sqrt()), solution)

    def at_queries(self, fit: Fit) -> Tensor:
        """(m, A) values less their penalties, in the precision that the solver has come to."""
        assert self._queries is not None
        dtype = self._operator.dtype
        if dtype not in self._evaluators:
            backend = StoredProduct if self._stores else self._operator.backend
            self._evaluators = {
                dtype: Evaluator(self.space.kernel, self._queries, self.pairs, backend, dtype)
            }
        values = self._evaluators[dtype](fit.solution.coefficients)[:, :, 0]
        return fit.intercept + values - fit.amplitude * self._penalties

    def report(self) -> Tree:
        return {
            "solver": self._engine.solver,
            "backend": self.backend,
            "device": str(self._engine.budget.device),
            "dtype": dtype_name(self._operator.dtype),
            "switched_to_float64": self._operator.dtype != self._engine.dtype,
            "solves": len(self._residuals),
            "unconverged_solves": self._failures,
            "worst_residual": max(self._residuals),
            "cg_steps": self._steps,
            "kernel_products": self._operator.products,
        }

    def problems(self) -> list[str]:
        if not self._failures:
            return []
        return [
            f"{self._failures} of {len(self._residuals)} solves did not converge: the relative "
            f"residual was up to {max(self._residuals):.1e}, against a goal of "
            f"{self._solver.tolerance:.1e}. Raise ridge."
        ]
