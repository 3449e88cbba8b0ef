"""Finds the few of many columns that a target depends on, so that the embedding can focus on them.

This is iterated sure independence screening. The candidates are each column's first four moments and
each pair's correlation, in a sample of the agents.
"""

import math
from collections.abc import Iterator
from itertools import chain, combinations

import numpy as np
import torch
from torch import Tensor

from mf_scale.embedding.agent_sample import AgentSample
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import CPU

_WIDTHS = range(10, 257)  # Fewer columns need no help, and more have too many pairs.
_FEWEST_POPULATIONS, _SHORTLIST, _AT_ONCE = 50, 64, 4
_MOST_COLUMNS = 8  # Where more are found, fainter ones are probably missed.
_BY_CHANCE = 0.05  # That a round takes a useless statistic.
_REACH = 4.0  # Values are drawn in to so many deviations.


def relevant_columns(sample: AgentSample, targets: np.ndarray, seed: int) -> tuple[int, ...] | None:
    """The `sample` was drawn with that seed, from the populations of the (n,) or (n, c) `targets`."""
    count, _, width = sample.agents.shape
    if width not in _WIDTHS or count < _FEWEST_POPULATIONS:
        return None
    own = targets[sample.rows(len(targets), seed)].reshape(count, -1)
    return tuple(sorted(_relevant(_Statistics(sample), own))) or None


def screening_bytes(populations: int, width: int) -> int:
    """For the sample's agents in float32, and some copies of the populations' moments."""
    return (2**17 + 300 * min(populations, 1024)) * width * (width in _WIDTHS)


class _Statistics:
    """Of p populations.

    Attributes:
        singles: (4 d, p) each column's mean, spread, skewness and kurtosis.
        columns: those that each of the singles, and then each pair's correlation, reads.
    """

    def __init__(self, sample: AgentSample) -> None:
        count, kept, self.width = sample.agents.shape
        self._agents = torch.empty(count, self.width, kept, dtype=torch.float32, device=CPU)
        singles = []
        for column, (centre, scale) in enumerate(
            zip(sample.centre(), sample.scales(), strict=True)
        ):
            own = (torch.from_numpy(sample.agents[..., column] - centre) / scale / _REACH).tanh()
            variances, means = torch.var_mean(own, 1, correction=0)
            spreads = (variances + 1e-7).sqrt()
            self._agents[:, column] = own = (own - means[:, None]) / spreads[:, None]
            singles += [means, spreads, (own**3).mean(1), (own**4).mean(1).log1p()]
        self.singles = _standard(torch.stack(singles))
        pairs = combinations(range(self.width), 2)
        self.columns = [*((k // 4,) for k in range(len(singles))), *pairs]

    def shortlist(self, goals: Tensor) -> tuple[list[int], Tensor]:
        """The numbers and the `_terms` of those that explain most of some goal."""
        numbers, terms, seen = torch.arange(0, device=CPU), _terms(self.singles[:0]), 0
        for block in chain([self.singles], self._correlations()):
            numbers = torch.cat([numbers, seen + torch.arange(len(block), device=CPU)])
            terms, seen = torch.cat([terms, _terms(block)]), seen + len(block)
            scores = (terms @ goals.T).square().sum(1).amax(1)
            best = scores.argsort(descending=True, stable=True)[:_SHORTLIST]
            numbers, terms = numbers[best], terms[best]
        return numbers.tolist(), terms

    def _correlations(self) -> Iterator[Tensor]:
        for span in spans(self.width, _AT_ONCE):
            products = self._agents[:, span] @ self._agents.mT
            later = [row[:, k + 1 :] for k, row in enumerate(products.unbind(1), span.start)]
            yield _standard(torch.cat(later, dim=1).T)


def _relevant(statistics: _Statistics, targets: np.ndarray) -> set[int]:
    """By forward selection. There are none unless a few columns explain all that can be explained."""
    y = torch.from_numpy((targets - targets[0]).T.astype(np.float64))
    y, count = _standard(y / y.abs().amax(1, keepdim=True).clamp_min(1e-300)), len(targets)
    cost = 2 * math.log(2 * len(y) * len(statistics.columns) / _BY_CHANCE)
    basis, columns, rank = y[:0], set[int](), -1
    while len(basis) > rank:
        (numbers, terms), rank = statistics.shortlist(_goals(y, basis)), len(basis)
        while (gains := _gains(terms, _goals(y, basis), basis)).max() > cost:
            basis = torch.cat([basis, _unit_pairs(_less(terms, basis))[gains.argmax()]])
            columns.update(statistics.columns[numbers[gains.argmax()]])
            if len(columns) > min(statistics.width / 2, _MOST_COLUMNS) or 4 * len(basis) > count:
                return set()
    others = statistics.singles[[k // 4 not in columns for k in range(len(statistics.singles))]]
    return columns if columns and _gain_together(others, _less(y, basis)) < cost / 2 else set()


def _goals(y: Tensor, basis: Tensor) -> Tensor:
    """What is left to explain, and its size. A product of two statistics shows only in the size."""
    errors = _less(y, basis)
    return _unit(torch.cat([errors, _less(_standard(errors.abs()), basis)]))


def _terms(values: Tensor) -> Tensor:
    """(s, 2, p) each statistic and its square, which may matter where it does not."""
    return _unit_pairs(torch.stack([values, _standard(values.square())], dim=1))


def _gains(terms: Tensor, goals: Tensor, basis: Tensor) -> Tensor:
    """Twice the log likelihood that each statistic adds, for the goal that gains most."""
    shares = (_unit_pairs(_less(terms, basis)) @ goals.T).square().sum(1).amax(1)
    return -(goals.shape[1] - len(basis) - 3) * (-shares.clamp_max(1 - 1e-9)).log1p()


def _gain_together(values: Tensor, errors: Tensor) -> float:
    """The same for a ridge regression on many faint statistics, by its leave-one-out errors."""
    directions, strengths, _ = torch.linalg.svd(values.T, full_matrices=False)
    sums = []
    for ridge in np.logspace(-2, 3, 11):
        smoother = directions * (strengths**2 / (strengths**2 + ridge))
        kept = 1 - (smoother * directions).sum(1)
        sums.append(((errors - errors @ smoother @ directions.T) / kept).square().sum())
    return len(directions) * float((errors.square().sum() / min(sums)).log().nan_to_num())


def _less(rows: Tensor, basis: Tensor) -> Tensor:
    return rows - rows @ basis.T @ basis


def _standard(rows: Tensor) -> Tensor:
    """Each with mean 0 and length 1. Tails are drawn in, or one odd population could pass for a law."""
    centred = _unit(rows.double() - rows.double().mean(1, keepdim=True))
    drawn_in = (centred * rows.shape[1] ** 0.5 / _REACH).tanh()
    return _unit(drawn_in - drawn_in.mean(1, keepdim=True))


def _unit_pairs(pairs: Tensor) -> Tensor:
    """Makes each of (s, 2, p) pairs orthonormal."""
    first, second = _unit(pairs[:, 0]), pairs[:, 1]
    return torch.stack([first, _unit(second - first * (first * second).sum(1, keepdim=True))], 1)


def _unit(rows: Tensor) -> Tensor:
    """Rows that are only rounding become zero."""
    lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    return rows / lengths.where(lengths > 1e-5, math.inf)
