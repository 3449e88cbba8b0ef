"""Fitted Q-evaluation over a fixed number of steps.

Q is fitted backward from the last step, and the importance weights forward from the first. Each step
takes one pass over the rows in either direction.
"""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from mf_scale.coverage.behaviour import FOLDS
from mf_scale.evaluation.fqe import RIDGE_FACTORS, FittedQEvaluation
from mf_scale.evaluation.policies import Choices
from mf_scale.evaluation.results import NOISE, Terms

_NO_POLICY = Choices([])  # Its balancing features are the populations' descriptors alone.


class FiniteEvaluation(FittedQEvaluation):
    """Coefficients are (policies, folds, features). Q is fitted without its fold."""

    def solve(self, policies: Sequence[Choices]) -> list[Terms]:
        data, ridges, shared = self._data, self._ridges(RIDGE_FACTORS[0]), len(self._whitening)
        assert data.horizon
        whitening = torch.block_diag(self._whitening, torch.ones_like(ridges[shared:]).diag())
        grams = whitening.new_zeros(FOLDS, *whitening.shape)
        for fold, rows, logged in self._logged_blocks():
            whitened = logged @ whitening
            grams[fold].addmm_((self._row_weights[rows, None] * whitened).T, whitened)
        whole = grams.sum(0) + ridges.diag()
        with_all, without = (torch.linalg.inv(each) for each in (whole, whole - grams))

        stages = list(zip(*(each.in_time(data.horizon) for each in policies), strict=True))
        stages.append(stages[-1])
        q = [ridges.new_zeros(len(policies), FOLDS, len(ridges))]
        for following in reversed(stages[1:]):
            sides = self._sides(following, q[0]) @ whitening
            q.insert(0, torch.einsum("pfi,fij->pfj", sides, without) @ whitening.T)

        parts, visits = np.zeros((2, len(policies), len(data.steps)))
        reached, missed, total = self._start(stages[0], q[0], parts), 0 * q[0], 0 * q[0]
        for step, following in enumerate(stages[1:]):
            weights = reached @ whitening @ with_all
            total += (coefficients := weights @ whitening.T)
            reached, errors = self._advance(
                following, q[step : step + 2], coefficients, parts, visits
            )
            missed += self._ridges(RIDGE_FACTORS[0] ** 2).sqrt() * weights * errors[:, None, None]

        typical = torch.stack(q[:-1]).mean((0, 2))[:, :shared], total.mean(1)[:, :shared]
        biases = self._noise_biases(stages[len(stages) // 2], list(zip(*typical, strict=True)))
        unlearned = missed.flatten(1).numpy(force=True) / FOLDS**0.5
        return [
            Terms(own - bias / 2, {self._name: left, NOISE: bias.sum(keepdims=True)}, weights)
            for own, bias, left, weights in zip(parts, biases, unlearned, visits, strict=True)
        ]

    def _sides(self, policies: Sequence[Choices], q: Tensor) -> Tensor:
        """The sums of the logged features times the targets that follow from `q`."""
        sides = torch.zeros_like(q)
        for fold, rows, logged in self._logged_blocks():
            ahead = self._at(rows, is_next=True)
            for place, other in product(range(len(policies)), {*range(FOLDS)} - {fold}):
                values = ahead.values(policies[place], other, q[place, other])
                targets = self._rewards[rows] + self._discounts[rows] * values
                sides[place, other] += (self._row_weights[rows] * targets) @ logged
        return sides

    def _start(self, policies: Sequence[Choices], q: Tensor, parts: np.ndarray) -> Tensor:
        """The starts' mean features. Their values are added to `parts`."""
        means, count = torch.zeros_like(q), len(self._data.starts)
        for fold, rows in self._blocks(self._data.starts):
            starts, weights = self._at(rows, is_next=False), q.new_full((len(rows),), 1 / count)
            for place, policy in enumerate(policies):
                parts[place, rows] += (
                    starts.values(policy, fold, q[place, fold]).numpy(force=True) / count
                )
                means[place] += torch.stack([starts.sums(policy, k, weights) for k in range(FOLDS)])
        return means

    def _advance(
        self,
        policies: Sequence[Choices],
        q: list[Tensor],
        coefficients: Tensor,
        parts: np.ndarray,
        visits: np.ndarray,
    ) -> tuple[Tensor, Tensor]:
        """The next step's mean features, and the size of this one's held-out Bellman errors.

        The weighted errors are added to `parts`, and the weights to `visits`.
        """
        reached, squares = torch.zeros_like(coefficients), coefficients.new_zeros(len(policies))
        for fold, rows, logged in self._logged_blocks():
            ahead, discounts = self._at(rows, is_next=True), self._discounts[rows]
            for place, policy in enumerate(policies):
                weights = coefficients[place] @ logged.T * self._row_weights[rows]
                later = ahead.values(policy, fold, q[1][place, fold])
                errors = self._rewards[rows] + discounts * later - logged @ q[0][place, fold]
                squares[place] += errors @ errors
                parts[place, rows] += (weights[fold] * errors).numpy(force=True)
                visits[place, rows] += weights[fold].numpy(force=True)
                for other, each in enumerate(weights * discounts):
                    reached[place, other] += ahead.sums(policy, other, each)
        return reached, (squares / len(self._rewards)).sqrt()

    def _logged_blocks(self) -> Iterator[tuple[int, np.ndarray, Tensor]]:
        for fold, rows in self._blocks(np.arange(len(self._rewards))):
            descriptors = self._balancing.before(_NO_POLICY, rows)
            yield fold, rows, self._beside(self._logged(rows), descriptors)

    def _at(self, rows: np.ndarray, is_next: bool) -> "_States":
        steps, balancing = self._data.steps, self._balancing
        points, numbers, describe = (
            (self._after, steps.next_state, balancing.after)
            if is_next
            else (self._before, steps.state, balancing.before)
        )
        block = self._beside(self._uncoupled(points[rows]), describe(_NO_POLICY, rows))
        factors = torch.nn.functional.pad(self._factors, (0, balancing.width), value=1.0)
        return _States(block, numbers[rows], factors)


class _States:
    """Products with some states' features, averaged over a policy's actions, without forming them.

    `factors` has a row for each action, and a last one for an action that the log lacks.
    """

    def __init__(self, block: Tensor, numbers: np.ndarray, factors: Tensor) -> None:
        self._block, self._numbers, self._factors = block, numbers, factors

    def values(self, policy: Choices, fold: int, q: Tensor) -> Tensor:
        shares, factors = self._used(policy, fold)
        return (self._block @ (factors * q).T * shares).sum(1)

    def sums(self, policy: Choices, fold: int, weights: Tensor) -> Tensor:
        shares, factors = self._used(policy, fold)
        return (shares.T * weights @ self._block * factors).sum(0)

    def _used(self, policy: Choices, fold: int) -> tuple[Tensor, Tensor]:
        if not policy.tables:
            return torch.ones_like(self._block[:, :1]), self._factors[:1]
        shares = policy.tables[fold % len(policy.tables)][self._numbers]
        shares = np.column_stack([shares, 1.0 - shares.sum(axis=1)])
        used = np.flatnonzero(shares.any(axis=0))
        return self._block.new_tensor(shares[:, used]), self._factors[used]
