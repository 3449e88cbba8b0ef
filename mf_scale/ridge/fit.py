"""A whole regression: several targets, their intercepts and their error bars."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.parallel.job import Job
from mf_scale.parallel.ranks import Ranks
from mf_scale.ridge.basis import Centres
from mf_scale.ridge.error_bars import DeferredBars, ErrorBars, LeftOut, error_bars
from mf_scale.ridge.left_out import left_out_rows
from mf_scale.ridge.operator import Evaluator
from mf_scale.ridge.pairs import LazyPairs
from mf_scale.ridge.patches import WORTH_KEEPING, LocalFit, Patches, fit_patches
from mf_scale.ridge.plan import SolverPlan
from mf_scale.ridge.prepare import PreparedRidge, Regression, prepare
from mf_scale.ridge.solvers.base import Solution, Solver
from mf_scale.ridge.solvers.nystrom import IterativeNystrom, Nystrom
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import moved_to
from mf_scale.storage import Tree
from mf_scale.storage.checkpoint import Checkpoint
from mf_scale.storage.records import from_tree, to_tree

_AT_ONCE, _ROWS_PER_CENTRE = 2**14, 32
_MOST_ROUNDING = 1e-3  # It then adds under 1% to the squared error on new rows.


class FittedTargets(NamedTuple):
    """f = intercepts + K(., support) @ coefficients + any patches. Deferred bars have no `left_out`."""

    intercepts: Tensor
    coefficients: Tensor
    bars: ErrorBars | DeferredBars
    left_out: LeftOut | None
    patches: Patches | None = None


def fit_targets(
    regression: Regression,
    targets: Tensor,
    plan: SolverPlan,
    job: Job,
    checkpoint: Checkpoint,
    specimens: np.ndarray | None,
    follows_noise: bool,
    is_local: bool = False,
) -> tuple[PreparedRidge, FittedTargets]:
    """`targets` are (n, c) and everyone's, and are centred in place.

    Args:
        specimens: rows with the same number here share their noise.
        follows_noise: widen the error bars where left-out errors are larger.
        is_local: give a fit on centres `Patches`, if they pay.
    """
    twins = None if specimens is None else torch.from_numpy(specimens)
    weights, partition = regression.weights, plan.partition(job.ranks, len(targets))
    means = targets.mean(0) if weights is None else weights @ targets / len(targets)
    targets -= (intercepts := means * regression.has_intercept)

    def fit(plan: SolverPlan) -> tuple[PreparedRidge, FittedTargets]:
        ridge, solution = _solved(regression, targets, plan, job, checkpoint)
        found, solver = (intercepts, solution.coefficients), ridge.solver
        if not isinstance(solver, Nystrom):
            bars = DeferredBars(regression.ridge, weights, regression.seed, twins, follows_noise)
            return ridge, FittedTargets(*found, bars, None)
        local = LocalFit()
        if is_local:
            with job.stage("local"):
                tree = job.ranks.broadcast(
                    lambda: to_tree(_local_fit(ridge, targets, solution, twins))
                )
                local = moved_to(from_tree(LocalFit, tree), targets.device)
        with job.stage("calibrate"):
            errors = error_bars(solver, targets, found[1], twins, follows_noise, local.left_out)
        return ridge, FittedTargets(*found, *errors, local.patches)

    def misfit(found: FittedTargets) -> Tensor:
        assert found.left_out is not None
        rows, errors = found.left_out
        squares = (errors.square() / targets[rows].square().mean(0).clamp_min(1e-300)).sum(1)
        return partition.agreed(squares.sum() if weights is None else weights[rows] @ squares)

    ridge, found = fit(plan)
    few = len(targets) // _ROWS_PER_CENTRE
    is_flexible = found.left_out and not plan.options.centres and len(found.coefficients) > 4 * few
    if is_local and is_flexible and not found.patches:
        # It has spoiled the pattern in its residuals, which patches may use better after a stiff fit.
        stiff = fit(replace(plan, centres=Centres(few, few)))
        if stiff[1].patches and misfit(stiff[1]) < WORTH_KEEPING * misfit(found):
            return stiff
    return ridge, found


def _solved(
    regression: Regression, targets: Tensor, plan: SolverPlan, job: Job, checkpoint: Checkpoint
) -> tuple[PreparedRidge, Solution]:
    partition = plan.partition(job.ranks, len(targets))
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
    return ridge, solution


def _local_fit(
    ridge: PreparedRidge, targets: Tensor, solution: Solution, specimens: Tensor | None
) -> LocalFit:
    regression, operator = ridge.regression, ridge.solver.system.operator
    evaluator = Evaluator(operator.kernel, ridge.solver.support, operator.backend, operator.dtype)
    blocks = map(regression.pairs.take, spans(len(targets), _AT_ONCE))
    fitted = torch.cat([evaluator.at(each, solution.coefficients) for each in blocks])
    weights = torch.ones_like(targets[:, 0]) if regression.weights is None else regression.weights
    tested = left_out_rows(len(targets), specimens, regression.seed)
    pairs, residuals, weights = regression.pairs, (targets - fitted).cpu(), weights.cpu()
    if specimens is not None:  # A twin would give a row's noise away, so twins become one row.
        _, firsts, numbers = map(torch.from_numpy, np.unique(specimens.numpy(), True, True))
        sums = residuals.new_zeros(len(firsts), targets.shape[1])
        sums.index_add_(0, numbers, residuals * weights[:, None])
        weights, tested = numbers.bincount(weights), numbers[tested]
        residuals, firsts = sums / weights[:, None], firsts.to(targets.device)
        pairs = LazyPairs.of(
            lambda rows: regression.pairs.take(firsts[rows]).points, len(firsts), targets.device
        )
    return fit_patches(pairs, residuals, weights, tested, regression.seed)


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
