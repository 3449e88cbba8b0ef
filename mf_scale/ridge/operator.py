"""Kernel matrices as linear maps."""

import math
from functools import cached_property, reduce

import torch
from torch import Tensor

from mf_scale.backends.products.choose import Backend
from mf_scale.backends.products.stored import StoredMatrix
from mf_scale.parallel.partition import UNSHARED, RowPartition
from mf_scale.ridge.pairs import Columns, PairKernel, Pairs
from mf_scale.runtime.blocks import tile_rows
from mf_scale.runtime.memory import large_empty
from mf_scale.runtime.shrinking import Blocks

_AUDITED_ROWS = 64


class Evaluator:
    """Evaluates the functions sum_j coefficients_j K(., pair_j) by lazy products."""

    def __init__(
        self, kernel: PairKernel, pairs: Pairs, backend: Backend, dtype: torch.dtype
    ) -> None:
        self._kernel, self._factors = kernel, kernel.factors(pairs)
        self._products = [backend(kernel.base, y, dtype) for y in kernel.rights(pairs)]

    def __call__(self, points: Tensor, coefficients: Tensor) -> Tensor:
        """(m, A, c) values for every class, from (n, c) coefficients."""
        return self.from_coupled(points, self.coupled(coefficients)).unflatten(
            1, (-1, coefficients.shape[1])
        )

    def coupled(self, coefficients: Tensor) -> list[Tensor]:
        """Each term's vectors, which can be kept for many calls."""
        return [_coupled(factors, coefficients) for factors in self._factors]

    def from_coupled(self, points: Tensor, coupled: list[Tensor]) -> Tensor:
        """(m, A c) values."""
        terms = zip(self._products, self._kernel.lefts(points), coupled, strict=True)
        return reduce(torch.add, (product(x, vectors) for product, x, vectors in terms))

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
        return reduce(torch.add, values).unflatten(1, (-1, coefficients.shape[1]))


def _coupled(factors: Tensor, coefficients: Tensor) -> Tensor:
    """Always row by row. A product inherits its operands' layout, and BLAS rounds by layout."""
    return (factors.T[:, :, None] * coefficients[:, None, :]).flatten(1).contiguous()


class KernelOperator:
    """The n x n kernel matrix of `everyone`, never stored. Each rank holds its part of the rows.

    Attributes:
        pairs: this process's part of `everyone`.
    """

    def __init__(
        self,
        kernel: PairKernel,
        everyone: Pairs,
        backend: Backend,
        dtype: torch.dtype,
        partition: RowPartition = UNSHARED,
    ) -> None:
        self.kernel, self.backend, self.dtype = kernel, backend, dtype
        self.everyone, self.partition = everyone, partition
        self.pairs = everyone.take(partition.own)
        self.products = 0
        self._evaluators: dict[tuple[torch.dtype, int], Evaluator] = {}

    def __len__(self) -> int:
        return len(self.pairs.points)

    def __matmul__(self, vectors: Tensor) -> Tensor:
        return self._product(self.pairs, self.everyone, self.partition.whole(vectors))

    def at(self, queries: Pairs, vectors: Tensor) -> Tensor:
        """This process's part of the sum K(queries, everyone) @ vectors."""
        return self._product(queries, self.pairs, vectors)

    def _product(self, left: Pairs, right: Pairs, vectors: Tensor) -> Tensor:
        self.products += 1
        if (key := (self.dtype, len(right.points))) not in self._evaluators:
            self._evaluators = {key: Evaluator(self.kernel, right, self.backend, self.dtype)}
        return self._evaluators[key].at(left, vectors)

    def rows(self, which: Tensor | slice) -> Tensor:
        """Some of everyone's rows, in this process's columns and in float64."""
        return self._columns(self.everyone.take(which))

    @cached_property
    def _columns(self) -> Columns:
        return Columns(self.kernel, self.pairs)

    def diagonal(self) -> Tensor:
        return self.kernel.diagonal(self.pairs)

    def rounding_error(self, vectors: Tensor, product: Tensor) -> Tensor:
        """Rows whose column norms estimate how far `product` is from the float64 one."""
        if self.dtype == torch.float64:
            return torch.zeros_like(product[:1])
        count = len(self.everyone.points)
        audited = torch.arange(0, count, math.ceil(count / _AUDITED_ROWS), device=product.device)
        exact = self.partition.total(self.rows(audited) @ vectors)
        errors = self.partition.collect(product, audited) - exact
        # Every rank has the same errors, and the norm adds them all.
        return errors * math.sqrt(count / len(errors) / self.partition.ranks.size)
