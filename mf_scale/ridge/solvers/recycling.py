"""The latest values of a sequence, from which a linear map's next value can often be mixed."""

import torch
from torch import Tensor

from mf_scale.parallel.partition import RowPartition

LENGTH = 8


class RecycledSubspace:
    """The last value and the `LENGTH` moves that led to it.

    If a linear map's inputs and outputs each leave a trail, one mix describes a point on both.
    """

    def __init__(self, first: Tensor) -> None:
        self._last, self._count = first, 0
        self._moves = first.new_zeros(LENGTH, first.numel())
        self._inverse: Tensor | None = None

    def extend(self, value: Tensor) -> None:
        self._moves[self._count % LENGTH] = (value - self._last).flatten()
        self._last, self._count, self._inverse = value, self._count + 1, None

    def at(self, mix: Tensor) -> Tensor:
        return self._last + (mix @ self._moves).view(self._last.shape)

    def nearest(self, value: Tensor, group: RowPartition) -> Tensor:
        """The mix that comes closest to `value`."""
        if self._inverse is None:
            gram = group.inner(self._moves.T, self._moves.T)
            rates = gram.diagonal().rsqrt().nan_to_num(posinf=0)
            scaling = torch.outer(rates, rates).nan_to_num(posinf=0)
            # A mix of nearly equal moves would magnify their rounding errors.
            self._inverse = scaling * torch.linalg.pinv(
                (scaling * gram).nan_to_num(), rtol=1e-8, hermitian=True
            )
        return self._inverse @ group.total(self._moves @ (value - self._last).flatten())


def extended(trail: RecycledSubspace | None, value: Tensor) -> RecycledSubspace:
    if trail is None:
        return RecycledSubspace(value)
    trail.extend(value)
    return trail
