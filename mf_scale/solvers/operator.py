"""Kernel matrices as linear maps."""

import math

import torch
from torch import Tensor

from mf_scale.backends.products import Backend
from mf_scale.solvers.kernel import PairKernel, Pairs

_AUDITED_ROWS = 64


class Evaluator:
    """Maps (n, c) coefficients on `pairs` to the (m, A, c) values of their functions at `queries`."""

    def __init__(
        self,
        kernel: PairKernel,
        queries: Tensor,
        pairs: Pairs,
        backend: Backend,
        dtype: torch.dtype,
    ) -> None:
        self._terms = [
            (backend(kernel.name, x, y, dtype), coupling[pairs.classes])
            for x, y, coupling in kernel.terms(queries, pairs.points)
        ]

    def __call__(self, coefficients: Tensor) -> Tensor:
        first, *rest = (
            product((coupling[:, :, None] * coefficients[:, None, :]).flatten(1))
            for product, coupling in self._terms
        )
        return sum(rest, first).unflatten(1, (-1, coefficients.shape[1]))


class KernelOperator:
    """The n x n kernel matrix of `pairs`, never stored."""

    def __init__(
        self, kernel: PairKernel, pairs: Pairs, backend: Backend, dtype: torch.dtype
    ) -> None:
        self.kernel, self.pairs, self.backend = kernel, pairs, backend
        self.products = 0
        self.set_dtype(dtype)

    def __len__(self) -> int:
        return len(self.pairs.points)

    def __matmul__(self, vectors: Tensor) -> Tensor:
        self.products += 1
        own_class = self.pairs.classes[:, None, None]
        return self._evaluate(vectors).take_along_dim(own_class, dim=1)[:, 0]

    def set_dtype(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._evaluate = Evaluator(self.kernel, self.pairs.points, self.pairs, self.backend, dtype)

    def rows(self, which: Tensor | slice) -> Tensor:
        """Some rows of the matrix, in float64."""
        return self.kernel.matrix(self.pairs.take(which), self.pairs)

    def diagonal(self) -> Tensor:
        return self.kernel.diagonal(self.pairs.points)

    def rounding_error(self, vectors: Tensor, product: Tensor) -> Tensor:
        """Rows whose column norms estimate how far `product` is from the float64 one."""
        if self.dtype == torch.float64:
            return torch.zeros_like(product[:1])
        audited = slice(0, None, math.ceil(len(self) / _AUDITED_ROWS))
        errors = product[audited] - self.rows(audited) @ vectors
        return errors * math.sqrt(len(self) / len(errors))
