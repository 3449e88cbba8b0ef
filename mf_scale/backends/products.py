"""The second primitive: multiplying by a kernel matrix."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from mf_scale.backends.keops_setup import KeOpsUnavailable, lazy_tensor
from mf_scale.backends.products_keops import KeOpsProduct, require_formula
from mf_scale.backends.products_torch import TiledProduct
from mf_scale.errors import InputError, report_fallback

BACKEND_NAMES = ("auto", "keops", "torch")

# Past this width KeOps cuts its GPU loop into chunks, which it cannot do for these two formulas.
_KEOPS_CHUNKS_ABOVE = 146
_UNCHUNKABLE = ("matern32", "matern52")


class Product(Protocol):
    def __call__(self, x: Tensor, vectors: Tensor) -> Tensor:
        """k(x, y) @ vectors, from (m, r) and (n, c) to (m, c), all in float64."""


# (kernel name, y, dtype of the arithmetic), with y (n, r) in float64.
Backend = Callable[[str, Tensor, torch.dtype], Product]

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
