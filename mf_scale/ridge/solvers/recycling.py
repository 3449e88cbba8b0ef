"""Reusing earlier results of a linear map whose inputs change little from call to call.

Plain steps cannot be accelerated, and this spares most of their products.
"""

import torch
from torch import Tensor

from mf_scale.parallel.partition import RowPartition

LENGTH = 8


def numbers_per_row(classes: int) -> int:
    """What is kept of each row's target, and of its query's values."""
    return (LENGTH + 2) * (classes + 1)


class RecycledSubspace:
    """The last value of a sequence, and the `LENGTH` differences that led to it.

    Keep one for a linear map's inputs and one for its outputs. The mix of differences that gives an
    input then also gives its output, without applying the map.
    """

    _last: Tensor
    _moves: Tensor

    def __init__(self) -> None:
        self._count = 0
        self._inverse: Tensor | None = None

    def __len__(self) -> int:
        return self._count

    def extend(self, value: Tensor) -> None:
        if self._count:
            self._moves[(self._count - 1) % LENGTH] = (value - self._last).flatten()
        else:
            self._moves = value.new_zeros(LENGTH, value.numel())
        self._last = value
        self._count, self._inverse = self._count + 1, None

    def at(self, mix: Tensor) -> Tensor:
        return self._last + (mix @ self._moves).view(self._last.shape)

    def nearest(self, value: Tensor, partition: RowPartition) -> Tensor:
        """The mix that comes closest to `value`."""
        if self._inverse is None:
            gram = partition.inner(self._moves.T, self._moves.T)
            rates = gram.diagonal().rsqrt().nan_to_num(posinf=0)
            scaling = torch.outer(rates, rates).nan_to_num(posinf=0)
            # A mix of nearly equal moves would magnify their rounding errors.
            self._inverse = scaling * torch.linalg.pinv(
                (scaling * gram).nan_to_num(), rtol=1e-8, hermitian=True
            )
        return self._inverse @ partition.total(self._moves @ (value - self._last).flatten())
