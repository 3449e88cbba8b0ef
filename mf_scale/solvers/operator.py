"""Kernel matrices as linear maps."""

import math
from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor

from mf_scale.backends.products import Backend
from mf_scale.backends.stored import StoredMatrix
from mf_scale.runtime.blocks import tile_rows
from mf_scale.runtime.memory import large_empty
from mf_scale.runtime.shrinking import Blocks
from mf_scale.solvers.kernel import Columns, PairKernel, Pairs

_AUDITED_ROWS = 64


class Evaluator:
    """Evaluates the functions sum_j coefficients_j K(., pair_j) by lazy products."""

    def __init__(
        self, kernel: PairKernel, pairs: Pairs, backend: Backend, dtype: torch.dtype
    ) -> None:
        self._kernel, self._factors = kernel, kernel.factors(pairs)
        self._products = [backend(kernel.name, y, dtype) for y in kernel.rights(pairs.points)]

    def __call__(self, points: Tensor, coefficients: Tensor) -> Tensor:
        """(m, A, c) values for every class, from (n, c) coefficients."""
        terms = zip(self._products, self._kernel.lefts(points), self._factors, strict=True)
        values = (product(x, _coupled(factors, coefficients)) for product, x, factors in terms)
        return _summed(values, coefficients)

    def at(self, queries: Pairs, coefficients: Tensor) -> Tensor:
        """(m, c) values, each for its query's own class."""
        own_class = queries.classes[:, None, None]
        return self(queries.points, coefficients).take_along_dim(own_class, dim=1)[:, 0]


class StoredEvaluator:
    """The same values at fixed `points`, from blocks that are computed once."""

    def __init__(
        self, kernel: PairKernel, pairs: Pairs, points: Tensor, dtype: torch.dtype
    ) -> None:
        columns, shape = Columns(kernel, pairs), (len(points), len(pairs.points))
        self._factors = kernel.factors(pairs)
        matrices = [large_empty(shape, dtype, points.device) for _ in self._factors]
        blocks = Blocks(tile_rows(pairs.points))
        for rows, terms in blocks.map(lambda rows: columns.uncoupled(points[rows]), len(points)):
            for matrix, block in zip(matrices, terms, strict=True):
                matrix[rows] = block
        self._matrices = list(map(StoredMatrix, matrices))

    def __call__(self, coefficients: Tensor) -> Tensor:
        terms = zip(self._matrices, self._factors, strict=True)
        values = (matrix(_coupled(factors, coefficients)) for matrix, factors in terms)
        return _summed(values, coefficients)


def _coupled(factors: Tensor, coefficients: Tensor) -> Tensor:
    return (factors.T[:, :, None] * coefficients[:, None, :]).flatten(1)


def _summed(terms: Iterable[Tensor], coefficients: Tensor) -> Tensor:
    first, *rest = terms
    return sum(rest, first).unflatten(1, (-1, coefficients.shape[1]))


class KernelOperator:
    """The n x n kernel matrix of `pairs`, never stored."""

    def __init__(
        self, kernel: PairKernel, pairs: Pairs, backend: Backend, dtype: torch.dtype
    ) -> None:
        self.kernel, self.pairs, self.backend, self.dtype = kernel, pairs, backend, dtype
        self.products = 0
        self._evaluators: dict[torch.dtype, Evaluator] = {}

    def __len__(self) -> int:
        return len(self.pairs.points)

    def __matmul__(self, vectors: Tensor) -> Tensor:
        return self.at(self.pairs, vectors)

    def at(self, queries: Pairs, vectors: Tensor) -> Tensor:
        """K(queries, pairs) @ vectors."""
        self.products += 1
        if self.dtype not in self._evaluators:
            evaluator = Evaluator(self.kernel, self.pairs, self.backend, self.dtype)
            self._evaluators = {self.dtype: evaluator}
        return self._evaluators[self.dtype].at(queries, vectors)

    def rows(self, which: Tensor | slice) -> Tensor:
        """Some rows of the matrix, in float64."""
        return self._columns(self.pairs.take(which))

    @cached_property
    def _columns(self) -> Columns:
        return Columns(self.kernel, self.pairs)

    def diagonal(self) -> Tensor:
        return self.kernel.diagonal(self.pairs.points)

    def rounding_error(self, vectors: Tensor, product: Tensor) -> Tensor:
        """Rows whose column norms estimate how far `product` is from the float64 one."""
        if self.dtype == torch.float64:
            return torch.zeros_like(product[:1])
        audited = slice(0, None, math.ceil(len(self) / _AUDITED_ROWS))
        errors = product[audited] - self.rows(audited) @ vectors
        return errors * math.sqrt(len(self) / len(errors))
