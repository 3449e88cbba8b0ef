"""Kernel products over KeOps lazy tensors."""

from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.backends.products.products_torch import normalised
from mf_scale.backends.setup.keops_setup import compiling, lazy_tensor
from mf_scale.kernels.base import Kernel
from mf_scale.kernels.stationary import Radial
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import on_device_of

_MOST_COLUMNS = 16  # More right-hand sides than this spill out of a GPU's registers.
_ENOUGH_THREADS, _SHORTEST_FOLD = 2**18, 1024
# KeOps holds Python's lock during a call, so a call of many seconds would stop the heartbeats.
_MOST_WORK, _FEWEST_ROWS = {"cpu": 2**31, "cuda": 2**37}, 64
_COMPILED: set[tuple[object, ...]] = set()


class KeOpsProduct:
    """See `Product`."""

    def __init__(self, kernel: Kernel, y: Tensor, dtype: torch.dtype) -> None:
        self._kernel, self._centre = kernel, y.mean(0) if isinstance(kernel, Radial) else 0
        self._y = _padded(y - self._centre, dtype)

    def __call__(self, x: Tensor, vectors: Tensor) -> Tensor:
        x = x - self._centre
        vectors, sizes = normalised(vectors, self._y.dtype)
        groups = [vectors[:, columns] for columns in spans(vectors.shape[1], _MOST_COLUMNS)]
        most = max(_MOST_WORK[x.device.type] // self._y.numel(), _FEWEST_ROWS)
        # KeOps leaves its GPU's context current, which would change torch's current device.
        with on_device_of(x):
            blocks = [
                torch.cat([self._multiply(rows, group) for group in groups], dim=1)
                for rows in x.split(most)
            ]
        return torch.cat(blocks) * sizes

    def _multiply(self, x: Tensor, vectors: Tensor) -> Tensor:
        y, (rows, columns) = self._y, (len(x), vectors.shape[1])
        x, vectors = _padded(x, y.dtype), _padded(vectors, y.dtype)
        if (folds := _folds(x, y)) > 1:
            x, y, vectors = x[None], _folded(y, folds), _folded(vectors, folds)
        formula = self._kernel, x.ndim, x.shape[-1], vectors.shape[-1], x.dtype, x.device
        with nullcontext() if formula in _COMPILED else compiling(x.device):
            sums = _reduce(self._kernel, x, y, vectors)[..., :rows, :columns].double()
        _COMPILED.add(formula)
        return sums.sum(0) if folds > 1 else sums


def _folds(x: Tensor, y: Tensor) -> int:
    """Into how many batches to cut y. KeOps gives a GPU one thread for each row of x and batch."""
    return min(_ENOUGH_THREADS // len(x), len(y) // _SHORTEST_FOLD) if x.is_cuda else 1


def _folded(table: Tensor, folds: int) -> Tensor:
    return pad(table, (0, 0, 0, -len(table) % folds)).unflatten(0, (folds, -1))


def _reduce(kernel: Kernel, x: Tensor, y: Tensor, vectors: Tensor) -> Tensor:
    lazy = lazy_tensor()
    if x.is_cuda and (stream := torch.cuda.current_stream(x.device)).cuda_stream:
        stream.synchronize()  # KeOps runs on the default stream, whichever is current.
    matrix = kernel.formula(lazy(x[..., :, None, :]), lazy(y[..., None, :, :]))
    # With its default backend, KeOps would send CPU tensors to a GPU.
    return (matrix * lazy(vectors[..., None, :, :])).sum(
        dim=x.ndim - 1, backend="GPU" if x.is_cuda else "CPU", dtype_acc="float64"
    )


def _padded_width(width: int) -> int:
    """Round up to 4, 8 or a multiple of 16, since KeOps compiles a new formula for each width."""
    return 4 if width <= 4 else 8 if width <= 8 else -(-width // 16) * 16


def _padded(table: Tensor, dtype: torch.dtype) -> Tensor:
    """KeOps would take a single row for a parameter, and compile another formula for it."""
    rows, width = table.shape
    return pad(table.to(dtype), (0, _padded_width(width) - width, 0, int(rows == 1))).contiguous()
