"""A kernel block that is kept, because it will be multiplied many times."""

import torch
from torch import Tensor

from mf_scale.backends.products.products_torch import normalised
from mf_scale.runtime.blocks import spans

_RUN = 8192  # Terms summed in float32 before the sum moves to float64.


class StoredMatrix:
    """Multiplies float64 vectors by a float64 or float32 matrix.

    Memory bandwidth limits this product, so float32 doubles its speed. New rounding errors at each
    call would keep an iteration from converging. So only the change in the vectors since the last
    call is multiplied, and the errors shrink as that change does.
    """

    def __init__(self, matrix: Tensor) -> None:
        self._matrix = matrix
        self._last: tuple[Tensor, Tensor] | None = None

    def __call__(self, vectors: Tensor) -> Tensor:
        if self._matrix.dtype == torch.float64:
            return _times(self._matrix, vectors)
        change, product = vectors, vectors.new_zeros(len(self._matrix), vectors.shape[1])
        if self._last is not None and self._last[0].shape == vectors.shape:
            since = vectors - self._last[0]
            if since.abs().max() < vectors.abs().max():
                change, product = since, self._last[1]
        rounded, sizes = normalised(change, torch.float32)
        for run in spans(len(rounded), _RUN):
            product = product.addcmul(_times(self._matrix[:, run], rounded[run]), sizes)
        self._last = vectors.clone(), product
        return product


def _times(matrix: Tensor, vectors: Tensor) -> Tensor:
    # BLAS is faster at a few columns when they are given as rows.
    return (vectors.T.contiguous() @ matrix.T).T
