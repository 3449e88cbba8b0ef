"""Fitted Q-evaluation, solved for its fixed point in the span of Nystrom centres.

With F the logged pairs' features and F' the next states' under the policy, the weights of Q solve
(F.T (F - gamma F') + n ridge I) w = F.T r. The transposed system, with the starts' mean features
on the right, gives each transition's importance weight: how often the policy would make it,
relative to the log. The features are the kernel's, a constant, and `BalancingFeatures`, in that order.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.coverage.behaviour import FOLDS
from mf_scale.evaluation.balancing import BalancingFeatures
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.policies import Choices
from mf_scale.model.spec import Hyperparameters
from mf_scale.ridge.basis import Basis, Centres
from mf_scale.ridge.pairs import Columns, Pairs
from mf_scale.runtime.blocks import spans, tile_rows
from mf_scale.runtime.sampling import pick_rows

_CENTRES = Centres(512, 1024)
_PERTURBED_ROWS = 512
# The tuned ridge is multiplied by one of these. Without that, errors of extrapolation can grow
# from step to step.
_RIDGE_FACTORS = 3, 10, 30, 100


class Terms(NamedTuple):
    """The estimate is start_values.mean() + (weights * errors).mean().

    Attributes:
        unexplored: the part of the starts that the weights fail to balance. Its norm is a
            standard deviation of the value.
        sampling_error: how far the agents' sampling noise moves some states' values, scaled likewise.
    """

    start_values: np.ndarray
    weights: np.ndarray
    errors: np.ndarray
    unexplored: np.ndarray
    sampling_error: np.ndarray


class _Solution(NamedTuple):
    """The coefficients of Q and of the weights, and the imbalance that the weights leave.

    `kernel_q` is Q without the balancing features, whose response to sampling noise is not known.
    """

    q: Tensor
    weights: Tensor
    missed: Tensor
    kernel_q: Tensor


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
        self._rewards = self._tensor(data.steps.reward)
        self._discounts = self._tensor(data.gamma * ~data.steps.terminal)
        basis = Basis.choose(
            self._kernel, Pairs(before, self._actions), _CENTRES, self._ridge, data.seed
        )
        self._columns, self._classes = Columns(self._kernel, basis.centres), basis.centres.classes
        self._whitening = torch.block_diag(basis.whitening, before.new_ones(1, 1))

    def solve(self, policies: Sequence[Choices]) -> list[Terms]:
        shared, data, zeros = len(self._whitening), self._data, self._before.new_zeros
        size = shared + self._balancing.width
        grams, sides = zeros(FOLDS, shared, shared), zeros(len(policies), FOLDS, size)
        borders = zeros(
            len(policies), FOLDS, size, size - shared
        )  # The balancing features' columns.
        # For each policy and fold: the sum over that fold's rows, and over the others.
        crosses = zeros(len(policies), FOLDS, 2, size, size)
        for fold, rows in self._blocks(np.arange(len(data.steps))):
            whitened = self._logged(rows) @ self._whitening
            grams[fold].addmm_(whitened.T, whitened)
            block, numbers = self._uncoupled(self._after[rows]), data.steps.next_state[rows]
            for side, border, cross, policy in zip(sides, borders, crosses, policies, strict=True):
                features = self._beside(whitened, self._balancing.logged(policy, rows))
                border[fold].addmm_(features.T, features[:, shared:])
                side[fold] += self._rewards[rows] @ features
                features *= self._discounts[rows, None]
                balancing = self._balancing.after(policy, rows)
                for each in range(FOLDS):
                    if each < max(len(policy.tables), 1):
                        ahead = self._beside(self._under(policy, each, block, numbers), balancing)
                        product = features.T @ ahead
                    cross[each, int(each != fold)] += product
        solutions, starts = [], self._mean_starts(policies)
        for side, border, cross, start in zip(sides, borders, crosses, starts, strict=True):
            for table in (cross, start):
                table[..., :shared] = table[..., :shared] @ self._whitening
            own = torch.cat([torch.cat([grams, border[:, :shared].mT], dim=1), border], dim=2)
            solutions.append(self._solve_folds(own, side, cross, start))
        return self._held_out(policies, solutions)

    def _solve_folds(
        self, grams: Tensor, sides: Tensor, crosses: Tensor, starts: Tensor
    ) -> list[_Solution]:
        """Q is fitted without its fold. The weights use all rows, as they depend on no reward."""
        gram, count, shared = grams.sum(0), len(self._rewards), len(self._whitening)

        def ridges(factor: float) -> Tensor:
            each = gram.new_ones(len(gram))
            each[: shared - 1], each[shared - 1] = factor * count * self._ridge, 0
            return each

        def weigh(fold: int, factor: float) -> tuple[Tensor, Tensor]:
            system = gram - crosses[fold].sum(0) + ridges(factor).diag()
            weights = torch.linalg.solve(system.T, starts[fold])
            return weights, ridges(factor**2).sqrt() * weights

        def variance(factor: float) -> float:
            weights, missed = weigh(0, factor)
            return float(weights @ gram @ weights + missed @ missed)

        def unwhitened(coefficients: Tensor) -> Tensor:
            return torch.cat([self._whitening @ coefficients[:shared], coefficients[shared:]])

        factor, solutions = min(_RIDGE_FACTORS, key=variance), []
        for fold in range(FOLDS):
            system = gram - grams[fold] - crosses[fold, 1] + ridges(factor).diag()
            side = sides.sum(0) - sides[fold]
            q = torch.linalg.solve(system, side)
            kernel_q = self._whitening @ torch.linalg.solve(system[:shared, :shared], side[:shared])
            weights, missed = weigh(fold, factor)
            solutions.append(
                _Solution(unwhitened(q), count * unwhitened(weights), missed, kernel_q)
            )
        return solutions

    def _held_out(
        self, policies: Sequence[Choices], solutions: list[list[_Solution]]
    ) -> list[Terms]:
        data = self._data
        values, weights, errors = np.zeros((3, len(policies), len(data.steps)))
        for fold, rows in self._blocks(np.arange(len(data.steps))):
            taken, block = self._logged(rows), self._uncoupled(self._after[rows])
            for place, policy in enumerate(policies):
                q, visits, *_ = solutions[place][fold]
                logged = self._beside(taken, self._balancing.logged(policy, rows))
                chosen = self._under(policy, fold, block, data.steps.next_state[rows])
                ahead = self._beside(chosen, self._balancing.after(policy, rows)) @ q
                error = self._rewards[rows] + self._discounts[rows] * ahead - logged @ q
                errors[place, rows] = error.numpy(force=True)
                weights[place, rows] = (logged @ visits).numpy(force=True)
        for fold, rows in self._blocks(data.starts):
            block = self._uncoupled(self._before[rows])
            for place, policy in enumerate(policies):
                features = self._at_states(policy, fold, block, rows)
                values[place, rows] = (features @ solutions[place][fold][0]).numpy(force=True)
        terms = []
        for place, (policy, solved) in enumerate(zip(policies, solutions, strict=True)):
            missed = torch.cat([each.missed for each in solved]).numpy(force=True)
            missed *= np.sqrt(np.mean(errors[place] ** 2) / FOLDS)
            starts, noise = values[place, data.starts], self._sampling_error(policy, solved)
            terms.append(Terms(starts, weights[place], errors[place], missed, noise))
        return terms

    def _sampling_error(self, policy: Choices, solved: list[_Solution]) -> np.ndarray:
        """Sampling noise biases the actions' effects, and more transitions do not reduce that."""
        data, spec = self._data, self._spec
        rows = pick_rows(len(data.steps), _PERTURBED_ROWS, data.seed)
        noise = spec.draw_errors(data.summaries, len(rows), data.seed)
        change = self._uncoupled(self._before[rows] + noise) - self._uncoupled(self._before[rows])
        moves = [
            self._under(policy, k, change, data.steps.state[rows]) @ solved[k].kernel_q
            for k in range(FOLDS)
        ]
        return torch.stack(moves).mean(0).numpy(force=True) / np.sqrt(len(rows))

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
        most = max(tile_rows(self._whitening), 1024)
        for fold in range(FOLDS):
            own = rows[self._data.fold[rows] == fold]
            yield from ((fold, own[span]) for span in spans(len(own), most))

    def _logged(self, rows: np.ndarray) -> Tensor:
        return _with_ones(self._columns(Pairs(self._before[rows], self._actions[rows])))

    def _uncoupled(self, points: Tensor) -> Tensor:
        return _with_ones(self._columns.uncoupled(points)[0])

    def _under(self, policy: Choices, fold: int, block: Tensor, numbers: np.ndarray) -> Tensor:
        """The block's kernel values, averaged over the policy's actions."""
        ((same, different),) = self._kernel.couplings
        shares = policy.at(numbers, fold) if policy.tables else np.ones((len(numbers), 1))
        couplings = _with_ones(self._tensor(different + (same - different) * shares))
        return couplings[:, torch.nn.functional.pad(self._classes, (0, 1), value=-1)].mul_(block)

    def _at_states(self, policy: Choices, fold: int, block: Tensor, rows: np.ndarray) -> Tensor:
        chosen = self._under(policy, fold, block, self._data.steps.state[rows])
        return self._beside(chosen, self._balancing.before(policy, rows))

    def _beside(self, block: Tensor, balancing: np.ndarray) -> Tensor:
        return torch.cat([block, self._tensor(balancing)], dim=1)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self._before.device)


def _with_ones(block: Tensor) -> Tensor:
    return torch.nn.functional.pad(block, (0, 1), value=1.0)
