"""Finds nearly final targets for a long log, in a few passes over its rows.

Q-iteration converges on a sample. Newton's steps then solve the equations of all rows, with a Jacobian
that also comes from a sample. With F and D the rows' features and precisions, and y the Bellman targets
of Q = intercept + F w, those equations are intercept = mean(y) and F.T D (y - intercept - F w) = w.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from mf_scale.fqi.anderson import HISTORY
from mf_scale.fqi.iteration import QSystem, fit_q
from mf_scale.parallel.partition import UNSHARED
from mf_scale.ridge.operator import Evaluator
from mf_scale.ridge.pairs import Pairs
from mf_scale.ridge.plan import LONG
from mf_scale.ridge.prepare import prepare
from mf_scale.ridge.solvers.nystrom import IterativeNystrom
from mf_scale.runtime.blocks import spans, tile_rows
from mf_scale.runtime.sampling import pick_rows

_SAMPLED = 8192
_COARSE_TOL = 0.1
_MOST_PASSES, _WORST_GROWTH = 20, 2.0


def newton_targets(system: QSystem) -> Tensor | None:
    """Targets that the iteration only has to confirm, if its passes are long and iterative."""
    solver = system.ridge.solver
    if len(system.ridge.regression.pairs.classes) < LONG or not isinstance(
        solver, IterativeNystrom
    ):
        return None
    return _Newton(system, solver).run(*_coarse_q(system))


def _coarse_q(system: QSystem) -> tuple[Tensor, float]:
    """Q at this rank's next states and its amplitude, from a fit on a sample that every rank repeats."""
    ridge, problem, partition = system.ridge, system.problem, system.bellman.partition
    picked = pick_rows(len(problem.steps), _SAMPLED, ridge.regression.seed)
    rows = torch.as_tensor(picked, device=system.queries.device)
    penalties = system.penalties.expand(len(system.queries), system.spec.actions)
    shrinkage = (len(rows) / len(problem.steps)) ** 0.5  # Of the amplitude, in the whole log.
    queries, own_penalties, rewards = (
        partition.collect(each, rows)
        for each in (system.queries, penalties, system.bellman.rewards[:, None])
    )
    sample = replace(problem.take(picked), options=replace(problem.options, tol=_COARSE_TOL))
    weights = None if ridge.regression.weights is None else ridge.regression.weights[rows]
    regression = replace(ridge.regression, pairs=system.logged.take(rows), weights=weights)
    plan = ridge.plan.for_sample(len(rows))
    coarse = replace(
        system,
        problem=sample,
        ridge=prepare(regression, plan, UNSHARED, queries, HISTORY),
        bellman=replace(sample.bellman(UNSHARED), rewards=rewards[:, 0]),
        queries=queries,
        penalties=shrinkage * own_penalties,
    )
    fit, operator = fit_q(coarse).fit, ridge.solver.system.operator
    support = coarse.ridge.solver.support
    evaluator = Evaluator(operator.kernel, support, operator.backend, operator.dtype)
    values = evaluator(system.queries, fit.solution.coefficients)[:, :, 0]
    amplitude = shrinkage * fit.amplitude
    return values + fit.intercept - amplitude * penalties, amplitude


class _Newton:
    """A position is [h, intercept, amplitude], where w = U h for the solver's `inverse_root` U."""

    def __init__(self, system: QSystem, solver: IterativeNystrom) -> None:
        self._system, self._solver, self._bellman = system, solver, system.bellman
        self._partition, self._ridge = system.bellman.partition, system.ridge.regression.ridge

    def run(self, next_q: Tensor, amplitude: float) -> Tensor:
        """The targets of the best pass. The solver is left at the weights that gave them."""
        bellman, partition = self._bellman, self._partition
        targets = bellman.targets(next_q.clamp(*bellman.bounds))
        jacobian, position = self._linearised(next_q, targets, amplitude)
        factors = torch.linalg.lu_factor_ex(jacobian)[:2]
        scales = torch.ones_like(position)  # These make a step's length that of the change in Q.
        scales[:-2], scales[-1] = self._ridge**0.5, 0
        goal = self._system.problem.options.tol * (1 - bellman.gamma)
        best, least, points, steps = (targets, position), math.inf, [], []
        for _ in range(_MOST_PASSES):
            earlier, (targets, imbalance) = targets, self._pass(position)
            step = partition.agreed(torch.linalg.lu_solve(*factors, imbalance[:, None])[:, 0])
            if not (length := float((scales * step).norm())) < _WORST_GROWTH * least:
                break
            if length < least:
                best, least = (targets, position), length
            if partition.max((targets - earlier).abs()) <= goal * partition.std(targets):
                break
            points.append(position + step)
            steps.append(scales * step)
            position = partition.agreed(_mixed(torch.stack(points), torch.stack(steps)))
        self._solver.start_from(best[1][:-2, None])
        return best[0]

    def _pass(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """The targets there, and by how much each equation fails."""
        system, solver, partition = self._system, self._solver, self._partition
        weights, (intercept, amplitude) = solver.inverse_root @ position[:-2, None], position[-2:]
        coefficients = solver.basis.whitening @ weights
        next_q = (
            system.ridge.sums_at_queries(coefficients) + intercept - amplitude * system.penalties
        )
        targets = self._bellman.targets(next_q.clamp_(*self._bellman.bounds))
        imbalance, spread = solver.imbalance(weights, targets[:, None] - intercept)
        found = torch.stack([partition.mean(targets), spread[0]])
        return targets, torch.cat([imbalance[:, 0], found - position[-2:]])

    def _linearised(
        self, next_q: Tensor, targets: Tensor, amplitude: float
    ) -> tuple[Tensor, Tensor]:
        """The Jacobian at these greedy actions, and the regression on the solver's sample."""
        solver, basis, intercept = self._solver, self._solver.basis, self._partition.mean(targets)
        slopes, values = self._bellman.slopes(next_q), self._bellman.backup(next_q)
        columns, size = basis.columns, len(basis)
        sums, count = targets.new_zeros(size + 1, size + 2), len(self._system.problem.steps)
        for span in spans(len(solver.sample), tile_rows(basis.rows)):
            rows = solver.sample[span]
            greedy = (next_q[rows] == values[rows, None]).int().argmax(1)
            ahead = columns(Pairs(self._system.queries[rows], greedy)).mul_(-slopes[rows, None])
            right = torch.column_stack([ahead, 1 - slopes[rows], targets[rows] - intercept])
            left = basis.features(solver.system.operator.take(rows))
            # The intercept is a plain mean, even if the rows have weights.
            left = torch.column_stack([left, solver.system.noise[rows] / count])
            sums.addmm_((left * solver.precisions[span]).T, right)
        sums = self._partition.total(sums)
        sums[:size] = solver.inverse_root.T @ sums[:size]
        jacobian = torch.ones_like(sums[0]).diag()
        jacobian[:-1, :size] += sums[:, :size] @ basis.whitening @ solver.inverse_root
        jacobian[:-1, size] = sums[:, size]
        position = torch.cat([sums[:size, -1], intercept[None], targets.new_full((1,), amplitude)])
        return jacobian, self._partition.agreed(position)


def _mixed(points: Tensor, steps: Tensor) -> Tensor:
    """Anderson's mix of the `points`, which makes up for the Jacobian's errors."""
    differences = steps[:-1] - steps[-1]
    mix = -steps[-1] @ torch.linalg.pinv(differences, rtol=1e-8)
    return points[-1] + mix @ (points[:-1] - points[-1])
