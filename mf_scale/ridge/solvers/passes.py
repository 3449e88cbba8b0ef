"""Lazy products with the features F of all rows, which are read a block at a time."""

from functools import reduce

import torch
from torch import Tensor

from mf_scale.ridge.basis import Basis
from mf_scale.ridge.operator import Evaluator
from mf_scale.ridge.solvers.base import RidgeSystem
from mf_scale.runtime.shrinking import Blocks

# The numbers in a block. KeOps waits for a GPU at each product, so those are large.
_NUMBERS = {"cpu": 2**22, "cuda": 2**26}
_ROUNDING = {torch.float64: 0.0, torch.float32: 1e-15}  # The variance of a kernel entry's error.


class Passes:
    """As in `Nystrom`, F and the targets z are over their noise's standard deviation.

    Attributes:
        penalty: on the squared coefficients, for the errors that rounded entries give the fitted
            values. It is part of F.T F. Without it, a tiny ridge would let the fit follow those errors.
    """

    def __init__(self, system: RidgeSystem, basis: Basis) -> None:
        operator, centres = system.operator, basis.centres
        self._system, self._whitening = system, basis.whitening
        self._evaluator = Evaluator(operator.kernel, centres, operator.backend, operator.dtype)
        per_row = centres.points.shape[1] + 8 * operator.kernel.classes
        self._blocks = Blocks(_NUMBERS[centres.points.device.type] // per_row + 1)
        entry = float(operator.kernel.diagonal(centres).mean())
        self.penalty = _ROUNDING[operator.dtype] * entry**2 / system.ridge

    def __call__(self, weights: Tensor | None = None, targets: Tensor | None = None) -> Tensor:
        """In one pass, F.T F w for each column of `weights`, and then F.T z for each of `targets`."""
        system, operator = self._system, self._system.operator
        coefficients = self._whitening[:, :0] if weights is None else self._whitening @ weights
        given = system.noise[:, :0] if targets is None else targets

        def multiply(rows: slice) -> Tensor:
            system.partition.ranks.check()
            pairs, precisions = operator.take(rows), system.precisions[rows]
            return self._evaluator.round_trip(pairs, precisions, coefficients, given[rows])

        operator.products += 1
        sums = reduce(torch.add, (part for _, part in self._blocks.map(multiply, len(operator))))
        share = len(operator) / system.count
        sums[:, : coefficients.shape[1]] += share * self.penalty * coefficients
        return system.partition.total(self._whitening.T @ sums)

    def on(self, rows: Tensor, precisions: Tensor, targets: Tensor) -> Tensor:
        """F.T z for only some rows, with other precisions."""
        pairs, none = self._system.operator.take(rows), self._whitening[:, :0]
        sums = self._evaluator.round_trip(pairs, precisions, none, targets)
        return self._system.partition.total(self._whitening.T @ sums)
