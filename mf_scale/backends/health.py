"""Checking every backend on a device against torch on the CPU."""

import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch

from mf_scale.backends.products.choose import Shape, product_fault
from mf_scale.backends.sums.choose import sums_fault
from mf_scale.kernels.stationary import Matern32


class Finding(NamedTuple):
    """One backend's result. `fault` is None if it works, and otherwise the cause and the remedy."""

    device: str
    job: str
    backend: str
    fault: str | None


def devices() -> list[torch.device]:
    gpus = [torch.device("cuda", k) for k in range(torch.cuda.device_count())]
    return [torch.device("cpu"), *gpus]


def why_no_gpu() -> str | None:
    if torch.cuda.is_available():
        return None
    if torch.version.cuda is None:
        return "this torch was built without CUDA; to use a GPU, install a CUDA build of it"
    return (
        f"torch finds no GPU; check that nvidia-smi shows one, with a driver for CUDA "
        f"{torch.version.cuda}, and that CUDA_VISIBLE_DEVICES does not hide it"
    )


def examine(device: torch.device) -> Iterator[Finding]:
    is_gpu = device.type == "cuda"
    for backend in ("triton" if is_gpu else "numba", "torch"):
        fault = sums_fault(backend, device, 4, torch.float32, False)
        yield Finding(str(device), "embedding", backend, fault)
    dtypes = [torch.float64, torch.float32] if is_gpu else [torch.float64]
    backends = ["keops", "triton", "torch"] if is_gpu else ["keops", "torch"]
    if sys.platform == "win32":
        backends.remove("keops")  # It has no build for Windows.
    for backend in backends:
        faults = (product_fault(backend, Shape(Matern32(), 4, 3, each, device)) for each in dtypes)
        yield Finding(str(device), "products", backend, next(filter(None, faults), None))
