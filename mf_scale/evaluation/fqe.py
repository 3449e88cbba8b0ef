"""Fitted Q-evaluation, in the span of some features.

With F the logged pairs' features and F' the next states' under the policy, a stage's Q has the
coefficients q = (F.T F + ridges)^-1 F.T (r + gamma F' q'), where q' are the next stage's. The
transposed equation runs forward from the starts, and gives each transition's importance weight: how
often the policy would make it, relative to the log. Without a horizon one stage follows itself.
Logged propensities weigh the rows in these sums, except for the logging policy itself.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.coverage.behaviour import FOLDS
from mf_scale.coverage.habit import Habit
from mf_scale.coverage.weights import weights_of_pairs
from mf_scale.data.arrays import to_numpy
from mf_scale.evaluation.balancing import Balancing
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.features import Block, Features
from mf_scale.evaluation.policies import Choices
from mf_scale.evaluation.results import NOISE, Terms
from mf_scale.evaluation.returns import return_weights
from mf_scale.model.spec import Hyperparameters
from mf_scale.ridge.pairs import Pairs
from mf_scale.runtime.blocks import spans, tile_rows
from mf_scale.runtime.sampling import pick_rows

_PERTURBED_ROWS = 4096
# The tuned ridge is multiplied by one of these. Without that, errors of extrapolation can grow
# from step to step.
_RIDGE_FACTORS = 3, 10, 30, 100
_RARE = -np.log(0.025) / 1.96  # No event in n tries allows a rate of 3.7 / n, or 1.96 deviations.
# One system leaves out each fold. The last has all rows, but not the balancing features, whose
# response to sampling noise is not known.
_SYSTEMS = FOLDS + 1


class _Equations(NamedTuple):
    """One policy's. F is whitened, and F' is not.

    Attributes:
        grams, sides: F.T F and F.T r, over the rows that each system leaves out.
        crosses: (2, systems, ...) gamma F.T F' over all rows, and over those that Q is fitted to.
        sources: each system's mean features at the starts.
    """

    grams: Tensor
    sides: Tensor
    crosses: Tensor
    sources: Tensor


class _Solution(NamedTuple):
    """(stages, systems, features) coefficients. `q` has one more stage, which follows the last.

    `missed` is the imbalance that the weights leave.
    """

    q: Tensor
    weights: Tensor
    missed: Tensor


class FittedQEvaluation:
    """With `by_action` off, it fits the states' values alone, which evaluates the logging policy."""

    def __init__(
        self,
        data: EvaluationData,
        tuned: Hyperparameters,
        balancing: Balancing,
        points: list[Tensor],
        by_action: bool,
    ) -> None:
        self._data, self._tuned, self._rows = data, tuned, np.arange(len(data.steps))
        self._name = "pairs" if by_action else "states"
        classes = data.action if by_action else np.zeros_like(data.action)
        self._features = features = Features(data, tuned, balancing, points, classes)
        self._rewards, self._discounts = map(features.tensor, (data.rewards, data.discounts))
        self._counted = np.zeros(len(data.steps)) if by_action else return_weights(data)
        self._row_weights = torch.ones_like(self._rewards)
        if by_action and data.steps.propensity is not None:
            pairs, chances = Pairs(points[0], features.tensor(classes)), data.steps.propensity
            habit = Habit.fit(pairs, data.actions.in_region, data.seed)
            self._row_weights = weights_of_pairs(pairs, chances, data.actions, habit, data.seed)

    def solve(self, policies: Sequence[Choices]) -> list[Terms]:
        solutions = map(self._solved, policies, self._equations(policies))
        return list(map(self._held_out, policies, solutions))

    def _equations(self, policies: Sequence[Choices]) -> list[_Equations]:
        """With the crosses of each policy's last stage."""
        shared, size = self._features.shared, len(self._features.whitening)
        found, zeros = [], self._rewards.new_zeros
        for policy in policies:
            grams, crosses = zeros(_SYSTEMS, size, size), zeros(2, _SYSTEMS, size, size)
            found.append(_Equations(grams, zeros(_SYSTEMS, size), crosses, self._sources(policy)))
        for block in self._features.blocks(self._rows):
            row_weights = self._row_weights[block.rows, None]
            gram = (row_weights * block.whitened).T @ block.whitened
            for policy, (grams, sides, crosses, _) in zip(policies, found, strict=True):
                logged = block.logged(policy, whitened=True)
                border = logged.T @ (row_weights * logged[:, shared:])
                grams[block.fold] += torch.cat([torch.cat([gram, border[:shared].T]), border], 1)
                sides[block.fold] += self._rewards[block.rows] @ (row_weights * logged)
                self._add_crosses(crosses, block, policy, policy.in_time(self._data.stages)[-1], 1)
        return found

    def _add_crosses(
        self, crosses: Tensor, block: Block, policy: Choices, stage: Choices, sign: int
    ) -> None:
        weights = sign * (self._row_weights * self._discounts)[block.rows, None]
        logged = weights * block.logged(policy, whitened=True)
        for refit, systems in _refits(policy):
            product = logged.T @ block.under(policy, stage, refit, 1)
            for system in systems:
                crosses[: 1 if system == block.fold else 2, system] += product

    def _sources(self, policy: Choices) -> Tensor:
        """The logged returns stand in for a part of the starts."""
        data, features = self._data, self._features
        sums = self._rewards.new_zeros(_SYSTEMS, len(features.whitening))
        ends = data.start_weights - self._counted, self._counted * data.discounts
        for end, weights in enumerate(ends):
            for block in features.blocks(np.flatnonzero(weights)):
                own = features.tensor(weights[block.rows])
                for refit, systems in _refits(policy):
                    sums[systems] += own @ block.under(policy, policy, refit, end)
        return sums @ features.whitening

    def _ridges(self, factor: float) -> Tensor:
        """(systems, features). The constant has none."""
        shared = self._features.shared
        ridges = self._rewards.new_ones(_SYSTEMS, len(self._features.whitening))
        ridges[:, : shared - 1] = factor * len(self._rows) * self._tuned.ridge
        ridges[:, shared - 1], ridges[-1, shared:] = 0, 1e30
        return ridges

    def _solved(self, policy: Choices, equations: _Equations) -> _Solution:
        """Q is fitted without its fold. The weights use all rows, as they depend on no reward."""
        (grams, sides, crosses, sources), whitening = equations, self._features.whitening
        gram, sides, factor = grams.sum(0), sides.sum(0) - sides, _RIDGE_FACTORS[0]

        def variance(factor: float) -> float:
            system = gram - crosses[0, 0] + self._ridges(factor)[0].diag()
            weights = torch.linalg.solve(system.T, sources[0])
            return float(weights @ gram @ weights + self._ridges(factor**2)[0] @ weights**2)

        if not self._data.horizon:
            crosses = crosses @ whitening
            factor = min(_RIDGE_FACTORS, key=variance)
        whole = gram + self._ridges(factor).diag_embed()
        if self._data.horizon:
            q, weights = self._in_stages(policy, equations, whole, sides)
        else:
            q = torch.linalg.solve(whole - grams - crosses[1], sides).expand(2, -1, -1)
            weights = torch.linalg.solve((whole - crosses[0]).mT, sources)[None]
        missed = self._ridges(factor**2).sqrt() * weights
        return _Solution(q @ whitening.T, weights @ whitening.T, missed[:, :FOLDS])

    def _in_stages(
        self, policy: Choices, equations: _Equations, whole: Tensor, sides: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Q backward from the deadline, and then the weights forward from the starts."""
        whitening, later = self._features.whitening, policy.in_time(self._data.stages)[1:]
        solve_q, weigh = _solver(whole - equations.grams), _solver(whole)
        q = [torch.zeros_like(sides), solve_q(sides)]
        for crosses in self._crosses_along(policy, later[::-1], equations.crosses):
            q.append(solve_q(sides + torch.einsum("sij,sj->si", crosses[1], q[-1] @ whitening.T)))
        weights = [weigh(equations.sources)]
        for crosses in self._crosses_along(policy, later, equations.crosses):
            weights.append(weigh(torch.einsum("sij,si->sj", crosses[0], weights[-1]) @ whitening))
        return torch.stack(q[::-1]), torch.stack(weights)

    def _crosses_along(
        self, policy: Choices, stages: list[Choices], crosses: Tensor
    ) -> Iterator[Tensor]:
        """It updates the first stage's `crosses`, by the few rows where each next one acts otherwise."""
        numbers = self._data.steps.next_state
        for old, new in pairwise(stages[:1] + stages):
            tables = zip(old.tables, new.tables, strict=True)
            changes = [(a[numbers] != b[numbers]).any(1) for a, b in tables if a is not b]
            for block in self._features.blocks(np.flatnonzero(np.any(changes, axis=0))):
                self._add_crosses(crosses, block, policy, old, -1)
                self._add_crosses(crosses, block, policy, new, 1)
            yield crosses

    def _held_out(self, policy: Choices, solution: _Solution) -> Terms:
        """A value is the starts' mean Q, plus the weighted sum of the held-out Bellman errors."""
        data, stages, count = self._data, policy.in_time(self._data.stages), len(self._rows)
        values, corrections, visits = np.zeros((3, count))
        squares, largest = np.zeros(len(stages)), 0.0
        for block in self._features.blocks(self._rows):
            rows, logged, q = block.rows, block.logged(policy), solution.q[:, block.fold]
            values[rows] = to_numpy(block.under(policy, policy, block.fold, 0) @ q[0])
            under = lru_cache(1)(partial(block.under, policy, refit=block.fold, end=1))
            following = zip([*stages[1:], stages[-1]], q[1:], strict=True)
            ahead = torch.stack([under(stage) @ each for stage, each in following])
            targets = self._rewards[rows] + self._discounts[rows] * ahead
            errors = to_numpy(targets - q[:-1] @ logged.T)
            weights = solution.weights[:, block.fold] @ logged.T * self._row_weights[rows]
            weights = to_numpy(weights) + self._counted[rows]
            corrections[rows], visits[rows] = (weights * errors).sum(0), weights.sum(0)
            squares += np.square(errors).sum(1)
            largest = max(largest, np.abs(errors).max())
        bias = self._noise_bias(stages[len(stages) // 2], solution)
        allowances = {
            self._name: np.sqrt(squares / count / FOLDS) @ to_numpy(solution.missed.flatten(1)),
            NOISE: bias.sum(keepdims=True),
            "rare rewards": _unseen_rarities(visits, corrections, largest),
        }
        # A whole system has no such bias, and large noise can double it. The interval spans both.
        return Terms(values * data.start_weights + corrections - bias / 2, allowances, visits)

    def _noise_bias(self, stage: Choices, solution: _Solution) -> np.ndarray:
        """Each row's part of the bias from sampling noise, to first order.

        The same error moves a row's weight and its Q, so the weighted Bellman errors do not vanish.
        """
        data, features, bias = self._data, self._features, np.zeros(len(self._rows))
        q = solution.q[:-1, -1, : features.shared].mean(0)
        weights = solution.weights[:, -1, : features.shared].sum(0)
        picked = pick_rows(len(bias), _PERTURBED_ROWS, data.seed)
        draws = self._tuned.spec.draw_errors(data.summaries, len(picked), data.seed)
        for span in spans(len(picked), tile_rows(q)):
            rows, errors = picked[span], draws[span]
            points = features.points[0][rows]
            change = (features.of_states(points + errors) - features.of_states(points - errors)) / 2
            moves = change * features.mean_factors(stage, 0, data.steps.state[rows]) @ q
            taken = change * features.factors[features.classes[rows]] @ weights
            bias[rows] = -to_numpy(taken * self._row_weights[rows] * moves)
        return bias * len(bias) / len(picked)


def _refits(policy: Choices) -> list[tuple[int, list[int]]]:
    """Each of its tables, with the systems that follow it."""
    count = max(len(policy.tables), 1)
    return [(refit, list(range(refit, _SYSTEMS, count))) for refit in range(count)]


def _solver(matrices: Tensor) -> Callable[[Tensor], Tensor]:
    factors = torch.linalg.lu_factor(matrices)
    return lambda sides: torch.linalg.lu_solve(*factors, sides[..., None])[..., 0]


def _unseen_rarities(weights: np.ndarray, corrections: np.ndarray, largest: float) -> np.ndarray:
    """Resampling cannot show an error that the weighted rows happen to lack, though others have it."""
    if not weights.any():
        return weights
    least = _RARE * largest * (weights @ weights) / np.abs(weights).sum()
    lacking = max(least**2 - corrections @ corrections, 0) ** 0.5
    return lacking * weights / np.linalg.norm(weights)
