"""Kernel products over KeOps lazy tensors."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.backends.keops_setup import KeOpsUnavailable, compiling, lazy_tensor
from mf_scale.runtime.blocks import spans

_MOST_COLUMNS = 16  # More right-hand sides than this spill out of a GPU's registers.


class KeOpsProduct:
    """See `Product`."""

    def __init__(self, name: str, y: Tensor, dtype: torch.dtype) -> None:
        self.name, self._centre = name, 0 if name == "linear" else y.mean(0)
        self._y = _padded(y - self._centre, dtype)

    def __call__(self, x: Tensor, vectors: Tensor) -> Tensor:
        x = _padded(x - self._centre, self._y.dtype)
        groups = [vectors[:, columns] for columns in spans(vectors.shape[1], _MOST_COLUMNS)]
        return torch.cat([self._multiply(x, group) for group in groups], dim=1).double()

    def _multiply(self, x: Tensor, vectors: Tensor) -> Tensor:
        padded = _padded(vectors, x.dtype)
        _compile(self.name, x.shape[1], padded.shape[1], x.dtype, x.device)
        return _reduce(self.name, x, self._y, padded)[:, : vectors.shape[1]]


def require_formula(
    name: str, width: int, columns: int, dtype: torch.dtype, device: torch.device
) -> None:
    """Compile what a product of that shape needs, or raise `KeOpsUnavailable`."""
    _compile(name, _padded_width(width), _padded_width(min(columns, _MOST_COLUMNS)), dtype, device)


@cache
def _compile(name: str, width: int, columns: int, dtype: torch.dtype, device: torch.device) -> None:
    points = torch.zeros(2, width, dtype=dtype, device=device)
    with compiling(device):
        if not _reduce(name, points, points, points.new_ones(2, columns)).isfinite().all():
            raise KeOpsUnavailable("its compiled formula gave no finite result")


def _reduce(name: str, x: Tensor, y: Tensor, vectors: Tensor) -> Tensor:
    lazy = lazy_tensor()
    kernel = _formula(name, lazy(x[:, None, :]), lazy(y[None, :, :]))
    # Left to choose, KeOps would send CPU tensors to a GPU.
    return (kernel * lazy(vectors[None, :, :])).sum(
        1, backend="GPU" if x.is_cuda else "CPU", dtype_acc="float64"
    )


def _formula(name: str, x: Any, y: Any) -> Any:
    if name == "linear":
        return x | y
    squared = x.sqdist(y)
    if name == "rbf":
        return (-squared / 2).exp()
    if name == "matern12":
        return (-squared.sqrt()).exp()
    if name == "matern32":
        distance = (3 * squared).sqrt()
        return (1 + distance) * (-distance).exp()
    distance = (5 * squared).sqrt()
    # A float is passed in full precision; a ratio of integers would be compiled as float32.
    return (1 + distance + squared * (5 / 3)) * (-distance).exp()


def _padded_width(width: int) -> int:
    """Each width compiles anew, so use only 4, 8, 16, 32, 64 and the multiples of 64."""
    return max(4, 2 ** math.ceil(math.log2(width))) if width <= 64 else -(-width // 64) * 64


def _padded(table: Tensor, dtype: torch.dtype) -> Tensor:
    width = table.shape[1]
    return pad(table.to(dtype), (0, _padded_width(width) - width)).contiguous()
