"""Kernel matrices as linear maps."""

import math
from functools import cached_property, reduce

import torch
from torch import Tensor

from mf_scale.backends.products.choose import Backend, RoundTrip
from mf_scale.backends.products.stored import StoredMatrix
from mf_scale.parallel.partition import UNSHARED, RowPartition
from mf_scale.ridge.pairs import AnyPairs, Columns, PairKernel, Pairs
from mf_scale.runtime.blocks import tile_rows
from mf_scale.runtime.memory import large_empty
from mf_scale.runtime.shrinking import Blocks

_AUDITED_ROWS = 64


class Evaluator:
    """Evaluates the functions sum_j coefficients_j K(., pair_j) by lazy products."""

    def __init__(
        self, kernel: PairKernel, pairs: Pairs, backend: Backend, dtype: torch.dtype
    ) -> None:
        self._kernel, self._pairs, self._factors = kernel, pairs, kernel.factors(pairs)
        self._products = [backend(kernel.base, y, dtype) for y in kernel.rights(pairs)]
        self._backend, self._dtype = backend, dtype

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

    def round_trip(
        self, rows: Pairs, weights: Tensor, coefficients: Tensor, targets: Tensor
    ) -> Tensor:
        """K(pairs, rows) @ (weights * columns), for the functions' values and then the `targets`.

        Either kind of column can be absent. A `RoundTrip` computes each entry only once for all that.
        """
        kernel = self._kernel
        fused = [each for each in self._products if isinstance(each, RoundTrip)]
        if coefficients.numel() and len(fused) != 1:
            targets = torch.cat([self.at(rows, coefficients), targets], dim=1)
            coefficients = coefficients[:, :0]
        if not fused:
            back = Evaluator(kernel, rows, self._backend, self._dtype)
            return back.at(self._pairs, weights * targets)
        own = weights.new_zeros(kernel.classes, len(weights)).scatter_(
            0, rows.classes[None], weights.T
        )
        parts = torch.ones_like(weights).expand(-1, coefficients.shape[1]), targets
        factors, sums = torch.cat([_coupled(own, each) for each in parts], dim=1), []
        for product, x, couplings in zip(
            fused, kernel.lefts(rows.points), self._factors, strict=True
        ):
            found = product.round_trip(x, _coupled(couplings, coefficients), factors)
            by_class = (
                each.unflatten(1, (kernel.classes, each.shape[1] // kernel.classes))
                for each in found.tensor_split([kernel.classes * coefficients.shape[1]], dim=1)
            )
            sums.append((couplings.T[:, :, None] * torch.cat([*by_class], dim=2)).sum(1))
        return reduce(torch.add, sums)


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
    """The n x n kernel matrix of the `source`, never stored. Each rank holds its part of the rows."""

    def __init__(
        self,
        kernel: PairKernel,
        source: AnyPairs,
        backend: Backend,
        dtype: torch.dtype,
        partition: RowPartition = UNSHARED,
    ) -> None:
        self.kernel, self.backend, self.dtype = kernel, backend, dtype
        self.source, self.partition, self.products = source, partition, 0
        self._evaluators: dict[torch.dtype, Evaluator] = {}

    def __len__(self) -> int:
        return len(self.source.classes[self.partition.own])

    @cached_property
    def everyone(self) -> Pairs:
        """All of the source at once. A solver that needs only `take` does not hold the points."""
        return self.source.take(slice(0, None))

    @cached_property
    def pairs(self) -> Pairs:
        """This process's part of `everyone`."""
        return self.everyone.take(self.partition.own)

    def take(self, rows: Tensor | slice) -> Pairs:
        """Some of this process's part."""
        first = self.partition.own.start
        if isinstance(rows, slice):
            return self.source.take(slice(first + rows.start, first + rows.stop))
        return self.source.take(first + rows)

    def __matmul__(self, vectors: Tensor) -> Tensor:
        self.products += 1
        if (dtype := self.dtype) not in self._evaluators:
            self._evaluators = {dtype: Evaluator(self.kernel, self.everyone, self.backend, dtype)}
        return self._evaluators[dtype].at(self.pairs, self.partition.whole(vectors))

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
