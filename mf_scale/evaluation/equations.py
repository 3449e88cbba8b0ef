"""Fitted Q-evaluation, solved for its fixed point in the span of Nystrom centres.

With F the logged pairs' features and F' the next states' under the policy, the weights of Q solve
(F.T (F - gamma F') + n ridge I) w = F.T r. The transposed system, with the starts' mean features
on the right, gives each transition's weight in the value: the policy's visits over the log's.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.evaluation.choices import Choices
from mf_scale.evaluation.logbook import FOLDS, Logbook
from mf_scale.learn.regression import Setting
from mf_scale.runtime.blocks import spans
from mf_scale.solvers.basis import Basis, Centres
from mf_scale.solvers.kernel import Columns, Pairs

_CENTRES = Centres(512, 1024)
_ROWS_AT_ONCE = 1024
import os

_SOFTEN = float(os.environ.get("SOFT", 1))
_SOFTQ = float(os.environ.get("SOFTQ", 1))


class Terms(NamedTuple):
    """The estimate is start_values.mean() + (weights * errors).mean(). Each is held out.

    Attributes:
        unexplored: the value's standard deviation under the kernel, for what no weight reaches.
    """

    start_values: np.ndarray
    weights: np.ndarray
    errors: np.ndarray
    unexplored: float


class Equations:
    """With `by_action` off, it fits the states' values alone, which evaluates the logging policy."""

    def __init__(
        self, book: Logbook, setting: Setting, before: Tensor, after: Tensor, by_action: bool
    ) -> None:
        self._book, self._before, self._after = book, before, after
        self._kernel, self._ridge = setting.space.kernel, setting.ridge
        self._actions = self._tensor(book.action * by_action)
        self._rewards = self._tensor(book.steps.reward)
        self._discounts = self._tensor(book.gamma * ~book.steps.terminal)
        basis = Basis.choose(
            self._kernel, Pairs(before, self._actions), _CENTRES, self._ridge, book.seed
        )
        self._columns, self._classes = Columns(self._kernel, basis.centres), basis.centres.classes
        # The last feature is a constant, which the ridge leaves alone.
        self._whitening = torch.block_diag(basis.whitening, before.new_ones(1, 1))

    def solve(self, policies: Sequence[Choices]) -> list[Terms]:
        size, book = len(self._whitening), self._book
        grams, sides = (
            self._before.new_zeros(FOLDS, size, size),
            self._before.new_zeros(FOLDS, size),
        )
        # Entry k of a policy sums fold k, or all other folds if its choices depend on the fold.
        crosses = self._before.new_zeros(len(policies), FOLDS, size, size)
        for fold, rows in self._blocks(np.arange(len(book.steps))):
            features = self._logged(rows) @ self._whitening
            grams[fold].addmm_(features.T, features)
            sides[fold] += self._rewards[rows] @ features
            features *= self._discounts[rows, None]
            block, numbers = self._uncoupled(self._after[rows]), book.steps.next_state[rows]
            for cross, policy in zip(crosses, policies, strict=True):
                for entry in set(range(FOLDS)) - {fold} if len(policy.tables) > 1 else [fold]:
                    cross[entry].addmm_(features.T, self._under(policy, entry, block, numbers))
        starts = self._mean_starts(policies) @ self._whitening
        solutions = [
            [
                self._solve_without(fold, grams, sides, cross, len(policy.tables) > 1, start[fold])
                for fold in range(FOLDS)
            ]
            for policy, cross, start in zip(policies, crosses, starts, strict=True)
        ]
        return self._held_out(policies, solutions)

    def _solve_without(
        self,
        fold: int,
        grams: Tensor,
        sides: Tensor,
        crosses: Tensor,
        is_summed: bool,
        start: Tensor,
    ) -> tuple[Tensor, Tensor, float]:
        """The coefficients of Q and of the weights, and the squared norm of what the latter miss."""
        cross = crosses[fold] if is_summed else crosses.sum(0) - crosses[fold]
        system = grams.sum(0) - grams[fold] - cross @ self._whitening
        penalty = len(self._rewards) * self._ridge
        other = system.clone()
        system.diagonal()[:-1] += penalty * _SOFTQ
        other.diagonal()[:-1] += penalty * _SOFTEN
        q = torch.linalg.solve(system, sides.sum(0) - sides[fold])
        weights = torch.linalg.solve(other.T, start)
        missed = float((_SOFTEN * penalty * weights[:-1]).square().sum())
        rows = int((self._book.fold != fold).sum())
        return self._whitening @ q, rows * (self._whitening @ weights), missed

    def _held_out(
        self, policies: Sequence[Choices], solutions: list[list[tuple[Tensor, Tensor, float]]]
    ) -> list[Terms]:
        book = self._book
        values, weights, errors = np.zeros((3, len(policies), len(book.steps)))
        for fold, rows in self._blocks(np.arange(len(book.steps))):
            logged, block = self._logged(rows), self._uncoupled(self._after[rows])
            for place, policy in enumerate(policies):
                q, visits, _ = solutions[place][fold]
                ahead = self._under(policy, fold, block, book.steps.next_state[rows]) @ q
                error = self._rewards[rows] + self._discounts[rows] * ahead - logged @ q
                errors[place, rows] = error.numpy(force=True)
                weights[place, rows] = (logged @ visits).numpy(force=True)
        for fold, rows in self._blocks(book.starts):
            block = self._uncoupled(self._before[rows])
            for place, policy in enumerate(policies):
                features = self._under(policy, fold, block, book.steps.state[rows])
                values[place, rows] = (features @ solutions[place][fold][0]).numpy(force=True)
        noise = len(self._rewards) * self._ridge
        return [
            Terms(
                v[book.starts],
                w,
                e,
                float(np.sqrt(np.mean([s[2] for s in solved]) * np.mean(e**2) / noise)),
            )
            for v, w, e, solved in zip(values, weights, errors, solutions, strict=True)
        ]

    def _mean_starts(self, policies: Sequence[Choices]) -> Tensor:
        book = self._book
        sums = self._before.new_zeros(len(policies), FOLDS, len(self._whitening))
        for _, rows in self._blocks(book.starts):
            block = self._uncoupled(self._before[rows])
            for own, policy in zip(sums, policies, strict=True):
                for fold in range(FOLDS) if len(policy.tables) > 1 else [0]:
                    total = self._under(policy, fold, block, book.steps.state[rows]).sum(0)
                    own[fold if len(policy.tables) > 1 else slice(None)] += total
        return sums / len(book.starts)

    def _blocks(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        for fold in range(FOLDS):
            own = rows[self._book.fold[rows] == fold]
            yield from ((fold, own[span]) for span in spans(len(own), _ROWS_AT_ONCE))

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

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self._before.device)


def _with_ones(block: Tensor) -> Tensor:
    return torch.nn.functional.pad(block, (0, 1), value=1.0)
