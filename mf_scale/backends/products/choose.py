"""Choosing and checking a backend for products with a kernel matrix."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from mf_scale.backends.products.products_keops import KeOpsProduct
from mf_scale.backends.products.products_torch import LinearProduct, torch_product
from mf_scale.backends.setup.checks import Unavailable, mismatch
from mf_scale.backends.setup.keops_setup import require_keops
from mf_scale.backends.setup.triton_setup import require_triton
from mf_scale.errors import InputError, report_fallback
from mf_scale.kernels.base import Kernel
from mf_scale.kernels.general import General
from mf_scale.kernels.stationary import Radial

BACKEND_NAMES = ("auto", "keops", "triton", "torch")

# A GPU computes the entries of narrower points faster than it writes and reads them.
_KEPT_FROM = 64
_WORTH_COMPILING = 2**27  # Entries. A GPU's tiles give so many in a few milliseconds.
_MOST_CHECKED_NUMBERS = 2**22
_TITLES = {"keops": "KeOps", "triton": "Triton", "numba": "numba", "torch": "torch tiles"}
_REQUIREMENTS = {"keops": require_keops, "triton": require_triton}


class Product(Protocol):
    def __call__(self, x: Tensor, vectors: Tensor) -> Tensor:
        """k(x, y) @ vectors, from (m, r) and (n, c) to (m, c), all in float64."""


@runtime_checkable
class RoundTrip(Protocol):
    """A `Product` that can also multiply by the transposed matrix, while it has the entries."""

    def round_trip(self, x: Tensor, vectors: Tensor, factors: Tensor) -> Tensor:
        """k(y, x) @ (factors * values), where the values are k(x, y) @ vectors and then ones."""


# Takes an unscaled kernel, the (n, r) float64 points y, and the dtype of the arithmetic.
Backend = Callable[[Kernel, Tensor, torch.dtype], Product]


def _triton_product(kernel: Kernel, y: Tensor, dtype: torch.dtype) -> Product:
    from mf_scale.backends.products.products_triton import TritonProduct

    return TritonProduct(kernel, y, dtype) if isinstance(kernel, Radial) else LinearProduct(y)


def _numba_product(kernel: Kernel, y: Tensor, dtype: torch.dtype) -> Product:
    from mf_scale.backends.products.products_numba import NumbaProduct

    assert isinstance(kernel, Radial)
    return NumbaProduct(kernel, y)


BACKENDS: dict[str, Backend] = {
    "numba": _numba_product,
    "keops": KeOpsProduct,
    "triton": _triton_product,
    "torch": torch_product,
}


class Shape(NamedTuple):
    """The properties of a product that can make a backend compile a new kernel."""

    kernel: Kernel
    width: int
    columns: int
    dtype: torch.dtype
    device: torch.device
    goes_back: bool = False


def choose_backend(asked: str, shape: Shape) -> str:
    """The fastest backend that works. If the user named one that fails, this raises instead."""
    kernel = shape.kernel
    if isinstance(kernel, General) and asked not in ("auto", *_able(kernel)):
        raise _refusal(asked, "it has no formula for this kernel; leave backend out")
    ranking = _ranking(kernel, shape.device) if asked == "auto" else [asked]
    return _first_working(ranking, shape, is_named=asked != "auto")


def can_fuse(kernel: Kernel) -> bool:
    """Whether numba's float32 product suits the kernel."""
    return isinstance(kernel, Radial) and not kernel.needs_float64


def checked(backend: str, is_named: bool = False) -> Backend:
    """A backend that compiles each new shape is checked against torch for each."""

    def product(kernel: Kernel, y: Tensor, dtype: torch.dtype) -> Product:
        keeps = backend == "triton" and isinstance(kernel, Radial) and y.shape[1] >= _KEPT_FROM
        kind = _CheckedRoundTrip if keeps else _CheckedProduct
        return kind([backend, "torch"], is_named, kernel, y, dtype)

    return product if backend in _REQUIREMENTS else BACKENDS[backend]


def for_predictions(kernel: Kernel, y: Tensor, dtype: torch.dtype) -> Product:
    """A `Backend` that follows each product's size, so a loaded model predicts as the fitted one."""
    tiles = torch_product(kernel, y, dtype)
    if not y.is_cuda:
        return tiles
    compiled = _CheckedProduct(_ranking(kernel, y.device), False, kernel, y, dtype)
    return lambda x, vectors: (tiles if len(x) * len(y) < _WORTH_COMPILING else compiled)(
        x, vectors
    )


def require_backend(backend: str, device: torch.device) -> None:
    """Raise early if the named backend is not installed or does not support `device`."""
    try:
        if backend in _REQUIREMENTS:
            _REQUIREMENTS[backend](device)
    except Unavailable as error:
        raise _refusal(backend, str(error)) from error


@cache
def product_fault(backend: str, shape: Shape) -> str | None:
    """Why a backend fails at products of that shape, or None if it matches torch on a CPU."""
    kernel, width, columns, dtype, device, goes_back = shape
    rng = np.random.default_rng(0)
    # Short and long sums take different code paths, so both are checked.
    count = max(min(2100 if device.type == "cuda" else 200, _MOST_CHECKED_NUMBERS // width), 8)
    y = torch.from_numpy(rng.normal(size=(count, width)) / width**0.5)
    x, vectors = y[:5] + 0.1 * y[-5:], torch.from_numpy(rng.normal(size=(count, columns)))

    def products(backend: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        if backend in _REQUIREMENTS:
            _REQUIREMENTS[backend](device)
        results = []
        for rows in (7, count):
            product = BACKENDS[backend](kernel, y[:rows].to(device), dtype)
            given = x.to(device), vectors[:rows].to(device)
            if goes_back and isinstance(product, RoundTrip):
                found = product.round_trip(*given, vectors[: len(x)].to(device) / len(x))
            else:
                found = product(*given)
            results.append(found / rows**0.5)
        return torch.cat(results)

    expected = products("torch", torch.float64, y.device)
    # Tensor cores truncate at each addition, so their error grows in proportion to the width.
    tolerance = 2e-5 * max(width / 256, 1) if dtype == torch.float32 else 1e-11
    tolerance *= max(float(kernel.diagonal(y).max()), 1) if isinstance(kernel, General) else 1
    return mismatch(partial(products, backend, dtype, device), expected, tolerance)


class _CheckedProduct:
    def __init__(
        self, ranking: list[str], is_named: bool, kernel: Kernel, y: Tensor, dtype: torch.dtype
    ) -> None:
        self._ranking, self._is_named = ranking, is_named
        self._shape = Shape(kernel, y.shape[1], 0, dtype, y.device)
        self._y = y
        self._products: dict[str, Product] = {}

    def __call__(self, x: Tensor, vectors: Tensor) -> Tensor:
        return self._working(self._shape._replace(columns=vectors.shape[1]))(x, vectors)

    def _working(self, shape: Shape) -> Product:
        backend = _first_working(self._ranking, shape, self._is_named)
        if backend not in self._products:
            self._products[backend] = BACKENDS[backend](shape.kernel, self._y, shape.dtype)
        return self._products[backend]


class _CheckedRoundTrip(_CheckedProduct):
    def round_trip(self, x: Tensor, vectors: Tensor, factors: Tensor) -> Tensor:
        shape = self._shape._replace(columns=max(vectors.shape[1], 1), goes_back=True)
        product = self._working(shape)
        assert isinstance(product, RoundTrip)
        return product.round_trip(x, vectors, factors)


def _ranking(kernel: Kernel, device: torch.device) -> list[str]:
    # On a CPU, torch was faster than KeOps at every width measured (bench/solvers.py).
    return _able(kernel) if device.type == "cuda" else ["torch"]


def _able(kernel: Kernel) -> list[str]:
    """The backends that have their own code for the kernel, the fastest on a GPU first."""
    if isinstance(kernel, Radial):
        return ["triton", "keops", "torch"]
    return ["keops", "torch"] if isinstance(kernel, General) and kernel.has_formula else ["torch"]


def _first_working(ranking: list[str], shape: Shape, is_named: bool) -> str:
    faults = []
    for backend in ranking:
        if backend == "torch" or not (fault := product_fault(backend, shape)):
            break
        if is_named:
            raise _refusal(backend, fault)
        faults.append(f"{_TITLES[backend]} cannot run: {fault}.")
    if faults:
        report_fallback(" ".join([f"Kernel products fell back to {_TITLES[backend]}.", *faults]))
    return backend


def _refusal(backend: str, fault: str) -> InputError:
    return InputError(f"backend={backend!r} cannot run: {fault}, or use backend='torch'.")
