"""Fitted Q-evaluation, solved for its fixed point in the span of Nystrom centres.

With F the logged pairs' features and F' the next states' under the policy, the weights of Q solve
(F.T (F - gamma F') + n ridge I) w = F.T r. The transposed system, with the starts' mean features
on the right, gives each transition's importance weight: how often the policy would make it,
relative to the log. The features are the kernel's, a constant, and `BalancingFeatures`, in that order.
Logged propensities weigh the rows in these sums, except for the logging policy itself.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.coverage.behaviour import FOLDS
from mf_scale.coverage.habit import Habit
from mf_scale.coverage.weights import weights_of_pairs
from mf_scale.evaluation.balancing import BalancingFeatures
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.policies import Choices
from mf_scale.evaluation.results import NOISE, Terms
from mf_scale.evaluation.returns import return_weights
from mf_scale.model.spec import Hyperparameters
from mf_scale.ridge.basis import Basis, Centres
from mf_scale.ridge.pairs import Columns, Pairs
from mf_scale.runtime.blocks import spans, tile_rows
from mf_scale.runtime.sampling import pick_rows

_CENTRES = Centres(512, 1024)
_PERTURBED_ROWS, _LEAST_BLOCK = 4096, 1024
# The tuned ridge is multiplied by one of these. Without that, errors of extrapolation can grow
# from step to step.
RIDGE_FACTORS = 3, 10, 30, 100
_RARE = -np.log(0.025) / 1.96  # No event in n tries allows a rate of 3.7 / n, or 1.96 deviations.


class _Solution(NamedTuple):
    """The coefficients of Q and of the weights, and the imbalance that the weights leave."""

    q: Tensor
    weights: Tensor
    missed: Tensor


class _Solved(NamedTuple):
    """`q` and `weights` lack the balancing features, whose response to sampling noise is not known."""

    folds: list[_Solution]
    q: Tensor
    weights: Tensor


class FittedQEvaluation:
    """With `by_action` off, it fits the states' values alone, which evaluates the logging policy."""

    def __init__(
        self,
        data: EvaluationData,
        hyperparameters: Hyperparameters,
        balancing: BalancingFeatures,
        before: Tensor,
        after: Tensor,
        by_action: bool,
    ) -> None:
        self._data, self._balancing, self._before, self._after = data, balancing, before, after
        (self._spec, self._ridge), self._kernel = hyperparameters, hyperparameters.spec.kernel
        self._actions = self._tensor(data.action * by_action)
        self._rewards, self._discounts = self._tensor(data.rewards), self._tensor(data.discounts)
        self._counted = 0 * self._rewards if by_action else self._tensor(return_weights(data))
        self._name = "pairs" if by_action else "states"
        pairs, self._row_weights = Pairs(before, self._actions), torch.ones_like(self._rewards)
        if by_action and (chances := data.steps.propensity) is not None:
            habit = Habit.fit(pairs, data.actions.in_region, data.seed)
            self._row_weights = weights_of_pairs(pairs, chances, data.actions, habit, data.seed)
        basis = Basis.choose(self._kernel, pairs, _CENTRES, self._ridge, data.seed)
        self._columns = Columns(self._kernel, basis.centres)
        (factors,) = self._kernel.factors(basis.centres)
        shared = self._spec.share * self._kernel.variance
        # The last row is for an action that the log lacks, which has only what all actions share.
        self._factors = _with_ones(torch.nn.functional.pad(factors, (0, 0, 0, 1), value=shared))
        self._whitening = torch.block_diag(basis.whitening, before.new_ones(1, 1))

    def solve(self, policies: Sequence[Choices]) -> list[Terms]:
        shared, data, zeros = len(self._whitening), self._data, self._before.new_zeros
        size = shared + self._balancing.width
        grams, sides = zeros(FOLDS, shared, shared), zeros(len(policies), FOLDS, size)
        # The balancing features' columns.
        borders = zeros(len(policies), FOLDS, size, size - shared)
        # For each policy and fold: the sum over that fold's rows, and over the others.
        crosses = zeros(len(policies), FOLDS, 2, size, size)
        starts = self._mean_starts(policies)
        # The logged returns stand in for a part of the starts.
        covered = torch.zeros_like(sides[:, 0])
        for fold, rows in self._blocks(np.arange(len(data.steps))):
            whitened, counted = self._logged(rows) @ self._whitening, self._counted[rows]
            row_weights = self._row_weights[rows, None]
            grams[fold].addmm_((row_weights * whitened).T, whitened)
            block, numbers = self._uncoupled(self._after[rows]), data.steps.next_state[rows]
            for place, policy in enumerate(policies):
                logged = self._beside(whitened, self._balancing.logged(policy, rows))
                features = row_weights * logged
                borders[place, fold].addmm_(features.T, logged[:, shared:])
                sides[place, fold] += self._rewards[rows] @ features
                covered[place] += counted @ features
                features *= self._discounts[rows, None]
                balancing = self._balancing.after(policy, rows)
                for each in range(FOLDS):
                    if each < max(len(policy.tables), 1):
                        ahead = self._beside(self._under(policy, each, block, numbers), balancing)
                        product = features.T @ ahead
                    crosses[place, each, int(each != fold)] += product
                starts[place] += (counted * self._discounts[rows]) @ ahead
        starts[..., :shared] = starts[..., :shared] @ self._whitening
        solutions, starts = [], starts - covered[:, None]
        for side, border, cross, start in zip(sides, borders, crosses, starts, strict=True):
            cross[..., :shared] = cross[..., :shared] @ self._whitening
            own = torch.cat([torch.cat([grams, border[:, :shared].mT], dim=1), border], dim=2)
            solutions.append(self._solve_folds(own, side, cross, start))
        return self._held_out(policies, solutions)

    def _solve_folds(
        self, grams: Tensor, sides: Tensor, crosses: Tensor, starts: Tensor
    ) -> _Solved:
        """Q is fitted without its fold. The weights use all rows, as they depend on no reward."""
        gram, ridges, shared = grams.sum(0), self._ridges, len(self._whitening)

        def weigh(fold: int, factor: float) -> tuple[Tensor, Tensor]:
            system = gram - crosses[fold].sum(0) + ridges(factor).diag()
            weights = torch.linalg.solve(system.T, starts[fold])
            return weights, ridges(factor**2).sqrt() * weights

        def variance(factor: float) -> float:
            weights, missed = weigh(0, factor)
            return float(weights @ gram @ weights + missed @ missed)

        def unwhitened(coefficients: Tensor) -> Tensor:
            return torch.cat([self._whitening @ coefficients[:shared], coefficients[shared:]])

        factor, solutions = min(RIDGE_FACTORS, key=variance), []
        for fold in range(FOLDS):
            system = gram - grams[fold] - crosses[fold, 1] + ridges(factor).diag()
            q = torch.linalg.solve(system, sides.sum(0) - sides[fold])
            weights, missed = weigh(fold, factor)
            solutions.append(_Solution(unwhitened(q), unwhitened(weights), missed))
        system = (gram - crosses[0].sum(0) + ridges(factor).diag())[:shared, :shared]
        q = torch.linalg.solve(system, sides.sum(0)[:shared])
        weights = torch.linalg.solve(system.T, starts[0, :shared])
        return _Solved(solutions, unwhitened(q), unwhitened(weights))

    def _ridges(self, factor: float) -> Tensor:
        shared = len(self._whitening)
        each = self._before.new_ones(shared + self._balancing.width)
        each[: shared - 1], each[shared - 1] = factor * len(self._rewards) * self._ridge, 0
        return each

    def _held_out(self, policies: Sequence[Choices], solutions: list[_Solved]) -> list[Terms]:
        """A value is the starts' mean Q, plus the weighted mean of the held-out Bellman errors."""
        data, count = self._data, len(self._data.steps)
        values, weights, errors = np.zeros((3, len(policies), count))
        for fold, rows in self._blocks(np.arange(count)):
            taken, block = self._logged(rows), self._uncoupled(self._after[rows])
            for place, policy in enumerate(policies):
                q, visits, _ = solutions[place].folds[fold]
                logged = self._beside(taken, self._balancing.logged(policy, rows))
                chosen = self._under(policy, fold, block, data.steps.next_state[rows])
                ahead = self._beside(chosen, self._balancing.after(policy, rows)) @ q
                error = self._rewards[rows] + self._discounts[rows] * ahead - logged @ q
                errors[place, rows] = error.numpy(force=True)
                weight = self._row_weights[rows] * (logged @ visits) + self._counted[rows]
                weights[place, rows] = weight.numpy(force=True)
        for fold, rows in self._blocks(data.starts):
            block = self._uncoupled(self._before[rows])
            for place, policy in enumerate(policies):
                features = self._at_states(policy, fold, block, rows)
                values[place, rows] = (features @ solutions[place].folds[fold].q).numpy(force=True)
        plain = [(each.q, each.weights) for each in solutions]
        terms, biases = [], self._noise_biases(policies, plain)
        for place, (solved, bias) in enumerate(zip(solutions, biases, strict=True)):
            missed = torch.cat([each.missed for each in solved.folds]).numpy(force=True)
            missed *= np.sqrt(np.mean(errors[place] ** 2) / FOLDS)
            # A whole system has no such bias, and large noise can double it. The interval spans both.
            parts = values[place] * data.start_weights + weights[place] * errors[place] - bias / 2
            allowances = {self._name: missed, NOISE: bias.sum(keepdims=True)}
            allowances["rare rewards"] = _unseen_rarities(weights[place], errors[place])
            terms.append(Terms(parts, allowances, weights[place]))
        return terms

    def _noise_biases(
        self, policies: Sequence[Choices], solutions: list[tuple[Tensor, Tensor]]
    ) -> np.ndarray:
        """(policies, n) each row's part of the bias from sampling noise, to first order.

        The same error moves a row's weight and its Q, so the weighted Bellman errors do not vanish.
        `solutions` have the coefficients of both, without the balancing features.
        """
        data, biases = self._data, np.zeros((len(policies), len(self._rewards)))
        picked = pick_rows(len(data.steps), _PERTURBED_ROWS, data.seed)
        draws = self._spec.draw_errors(data.summaries, len(picked), data.seed)
        for span in spans(len(picked), _LEAST_BLOCK):
            rows, points, errors = picked[span], self._before[picked[span]], draws[span]
            change = (self._uncoupled(points + errors) - self._uncoupled(points - errors)) / 2
            logged = self._coupled(change, np.eye(len(data.labels))[self._actions[rows].cpu()])
            for bias, policy, (q, weights) in zip(biases, policies, solutions, strict=True):
                moves = self._under(policy, 0, change, data.steps.state[rows]) @ q
                bias[rows] = -(logged @ weights * self._row_weights[rows] * moves).numpy(force=True)
        return biases * len(data.steps) / len(picked)

    def _mean_starts(self, policies: Sequence[Choices]) -> Tensor:
        data = self._data
        sums = self._before.new_zeros(
            len(policies), FOLDS, len(self._whitening) + self._balancing.width
        )
        for _, rows in self._blocks(data.starts):
            block = self._uncoupled(self._before[rows])
            for own, policy in zip(sums, policies, strict=True):
                for fold in range(FOLDS) if len(policy.tables) > 1 else [0]:
                    total = self._at_states(policy, fold, block, rows).sum(0)
                    own[fold if len(policy.tables) > 1 else slice(None)] += total
        return sums / len(data.starts)

    def _blocks(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        most = max(tile_rows(self._whitening), _LEAST_BLOCK)
        for fold in range(FOLDS):
            own = rows[self._data.fold[rows] == fold]
            yield from ((fold, own[span]) for span in spans(len(own), most))

    def _logged(self, rows: np.ndarray) -> Tensor:
        return _with_ones(self._columns(Pairs(self._before[rows], self._actions[rows])))

    def _uncoupled(self, points: Tensor) -> Tensor:
        return _with_ones(self._columns.uncoupled(points)[0])

    def _under(self, policy: Choices, fold: int, block: Tensor, numbers: np.ndarray) -> Tensor:
        """The block's kernel values, averaged over the policy's actions."""
        shares = policy.at(numbers, fold) if policy.tables else np.ones((len(numbers), 1))
        return self._coupled(block, shares)

    def _coupled(self, block: Tensor, shares: np.ndarray) -> Tensor:
        used = np.flatnonzero(shares.any(axis=0))
        taken = self._tensor(shares[:, used]).double()
        taken = torch.column_stack([taken, 1 - taken.sum(1)])
        return (taken @ self._factors[np.append(used, -1)]).mul_(block)

    def _at_states(self, policy: Choices, fold: int, block: Tensor, rows: np.ndarray) -> Tensor:
        chosen = self._under(policy, fold, block, self._data.steps.state[rows])
        return self._beside(chosen, self._balancing.before(policy, rows))

    def _beside(self, block: Tensor, balancing: np.ndarray) -> Tensor:
        return torch.cat([block, self._tensor(balancing)], dim=1)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self._before.device)


def _unseen_rarities(weights: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Resampling cannot show an event that the weighted rows happen to lack, though others have it."""
    if not weights.any():
        return weights
    least = _RARE * np.abs(errors).max() * (weights @ weights) / np.abs(weights).sum()
    lacking = max(least**2 - np.square(weights * errors).sum(), 0) ** 0.5
    return lacking * weights / np.linalg.norm(weights)


def _with_ones(block: Tensor) -> Tensor:
    return torch.nn.functional.pad(block, (0, 1), value=1.0)
