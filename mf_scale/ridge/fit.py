"""A whole regression: several targets, their intercepts and their error bars."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.parallel.job import Job
from mf_scale.parallel.ranks import Ranks
from mf_scale.ridge.error_bars import DeferredBars, ErrorBars, LeftOut, error_bars
from mf_scale.ridge.plan import SolverPlan
from mf_scale.ridge.prepare import PreparedRidge, Regression, prepare
from mf_scale.ridge.solvers.base import Solution, Solver
from mf_scale.ridge.solvers.nystrom import IterativeNystrom, Nystrom
from mf_scale.storage import Tree
from mf_scale.storage.checkpoint import Checkpoint

_MOST_ROUNDING = 1e-3  # It then adds under 1% to the squared error on new rows.


class FittedTargets(NamedTuple):
    """f = intercepts + K(., support) @ coefficients. Deferred bars have no `left_out` yet."""

    intercepts: Tensor
    coefficients: Tensor
    bars: ErrorBars | DeferredBars
    left_out: LeftOut | None


def fit_targets(
    regression: Regression,
    targets: Tensor,
    plan: SolverPlan,
    job: Job,
    checkpoint: Checkpoint,
    specimens: np.ndarray | None,
    follows_noise: bool,
) -> tuple[PreparedRidge, FittedTargets]:
    """`targets` are (n, c) and everyone's, and are centred in place.

    Rows with the same number in `specimens` share their noise. With `follows_noise`, the error bars
    are wider where left-out errors are larger.
    """
    twins = None if specimens is None else torch.from_numpy(specimens)
    weights, partition = regression.weights, plan.partition(job.ranks, len(targets))
    means = targets.mean(0) if weights is None else weights @ targets / len(targets)
    targets -= (intercepts := means * regression.has_intercept)
    with job.stage("prepare"):
        ridge = prepare(regression, plan, partition)
    own = targets[partition.own]
    if checkpoint.folder is not None and ridge.solver.is_iterative:
        descent = _Descent(ridge.solver, partition.ranks)
        with job.looping(checkpoint, descent) as before_step:
            while (slack := 0.1 ** (descent.steps_taken + 1)) > ridge.solver.system.tolerance:
                before_step()
                ridge.solver.solve(own, slack)
                descent.steps_taken += 1
    with job.stage("solve"):
        solution = ridge.solve(own)
        if _shows_rounding(ridge.solver, solution):
            exact = replace(plan, options=replace(plan.options, dtype=torch.float64))
            del ridge
            solution = (ridge := prepare(regression, exact, partition)).solve(own)
        bars: ErrorBars | DeferredBars
        if isinstance(ridge.solver, Nystrom):
            bars, left_out = error_bars(
                ridge.solver, targets, solution.coefficients, twins, follows_noise
            )
        else:
            bars, left_out = (
                DeferredBars(regression.ridge, weights, regression.seed, twins, follows_noise),
                None,
            )
    return ridge, FittedTargets(intercepts, solution.coefficients, bars, left_out)


def _shows_rounding(solver: Solver, solution: Solution) -> bool:
    if not isinstance(solver, IterativeNystrom) or solver.system.operator.dtype == torch.float64:
        return False
    return not solver.rounding_share(solution) <= _MOST_ROUNDING


@dataclass
class _Descent:
    """A `Loop` in which each step gains one digit of an iterative solve, so that it can be saved."""

    solver: Solver
    ranks: Ranks
    total: int | None = None
    steps_taken: int = 0

    def snapshot(self) -> Tree:
        return {"steps": self.steps_taken, "solver": self.solver.snapshot()}

    def restore(self, snapshot: Tree) -> None:
        self.steps_taken = snapshot["steps"]
        self.solver.restore(snapshot["solver"])
