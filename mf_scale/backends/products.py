"""The second primitive: multiplying by a kernel matrix."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from mf_scale.backends.keops_setup import KeOpsUnavailable, lazy_tensor
from mf_scale.backends.products_keops import KeOpsProduct, require_formula
from mf_scale.backends.products_torch import TiledProduct, kernel_matrix
from mf_scale.errors import InputError, report_fallback
from mf_scale.runtime.blocks import spans

BACKEND_NAMES = ("auto", "keops", "torch")

# Past this width KeOps cuts its GPU loop into chunks, which it cannot do for these two formulas.
_KEOPS_CHUNKS_ABOVE = 146
_UNCHUNKABLE = ("matern32", "matern52")


class Product(Protocol):
    def __call__(self, vectors: Tensor) -> Tensor:
        """k(x, y) @ vectors: (n, c) float64 to (m, c) float64."""


# (kernel name, x, y, dtype of the arithmetic), with x (m, r) and y (n, r) in float64.
Backend = Callable[[str, Tensor, Tensor, torch.dtype], Product]


class StoredProduct:
    """Keeps the matrix in float64, for small problems that multiply by it many times."""

    def __init__(self, name: str, x: Tensor, y: Tensor, dtype: torch.dtype) -> None:
        self.matrix = x.new_empty(len(x), len(y))
        for rows in spans(len(x), 256):
            self.matrix[rows] = kernel_matrix(name, x[rows], y)

    def __call__(self, vectors: Tensor) -> Tensor:
        return self.matrix @ vectors


BACKENDS: dict[str, Backend] = {"keops": KeOpsProduct, "torch": TiledProduct}


def choose_backend(
    asked: str, name: str, width: int, columns: int, dtype: torch.dtype, device: torch.device
) -> str:
    """The backend for products of this shape. One that the user named works or raises."""
    if asked == "torch" or (asked == "auto" and not _keops_is_faster(name, width, device)):
        return "torch"
    try:
        require_formula(name, width, columns, dtype, device)
    except KeOpsUnavailable as error:
        if asked == "keops":
            raise _refusal(error) from error
        report_fallback(f"Kernel products fell back to torch tiles. KeOps cannot run: {error}.")
        return "torch"
    return "keops"


def require_keops() -> None:
    """Refuse backend="keops" at once where it is plain that KeOps cannot run."""
    try:
        lazy_tensor()
    except KeOpsUnavailable as error:
        raise _refusal(error) from error


def _refusal(error: KeOpsUnavailable) -> InputError:
    return InputError(f"backend='keops' cannot run: {error}, or use backend='torch'.")


def _keops_is_faster(name: str, width: int, device: torch.device) -> bool:
    # On a CPU, torch tiles won at every width measured (bench/solvers.py).
    if device.type != "cuda" or name == "linear":
        return False
    return width <= _KEOPS_CHUNKS_ABOVE or name not in _UNCHUNKABLE
